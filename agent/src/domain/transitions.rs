//! Separating a core, switching it and merging it back, such that no failure loses it.
//!
//! The hypervisor knows who owns each core, but not why one of Linux's is off. So before a step
//! that could leave a CPU offline and unlent, the agent leaves an [`IntentRecord`], and every command starts
//! by settling the records that it finds.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::control::{REHEARSE, Refusal, Request, Status, operation, state};
use bartizan_abi::image::role;

use super::list::{CoreStatus, Overview};
use super::platform::{IntentRecord, Platform};
use super::{cores_in, has_core, is_sandbox, sandbox};
use crate::control::{name_of, refusal, request};
use crate::wait::within;

/// Linux reports a CPU offline after a short wait for it to turn off, whether or not it has.
const TURN_OFF_WAIT: Duration = Duration::from_secs(10);

/// Carries out one command. Each returns a line that says what it did.
pub struct Manager<P> {
    platform: P,
    /// As they were before the command.
    domains: Vec<Status>,
    /// The domain that the agent runs in.
    own: Status,
}

impl<P: Platform> Manager<P> {
    /// Looks at the system, and finishes what an earlier agent left undone.
    pub fn new(mut platform: P) -> Result<Self> {
        let index = platform.own_domain()?;
        let domains = platform.domains()?;
        let own = domains.iter().find(|domain| domain.domain == index);
        let mut manager = Self {
            own: *own.context("the hypervisor does not list this domain")?,
            platform,
            domains,
        };
        for (cpu, core) in manager.cpus() {
            manager.settle(cpu, core);
        }
        Ok(manager)
    }

    /// Each of Linux's CPUs that has a physical core of its own, with that core.
    fn cpus(&self) -> impl DoubleEndedIterator<Item = (u32, u32)> + use<P> {
        let cpus = (0..self.own.own_cores.len() as u32).zip(self.own.own_cores);
        cpus.filter_map(|(cpu, core)| (core != u8::MAX).then_some((cpu, core.into())))
    }

    fn cpu_of(&self, core: u32) -> Option<u32> {
        self.cpus()
            .find_map(|(cpu, own)| (own == core).then_some(cpu))
    }

    /// Settles any record about `cpu`. If that fails, the record stays for the next command.
    fn settle(&mut self, cpu: u32, core: u32) {
        let news = match self.repair(cpu, core) {
            Ok(false) => return,
            Ok(true) => "is back online".to_owned(),
            Err(error) => format!("stays offline for now: {error:#}"),
        };
        self.platform
            .log(&format!("core {core} was stranded, and {news}"));
    }

    /// Returns whether `cpu` had to be brought online.
    fn repair(&mut self, cpu: u32, core: u32) -> Result<bool> {
        let Some(intent) = self.platform.intent(cpu)? else {
            return Ok(false);
        };
        let stranded = has_core(&self.own, core)
            && !self.platform.is_online(cpu)?
            && (intent == IntentRecord::GoingOffline
                || intent == IntentRecord::Offline(self.platform.activity(cpu)?));
        if stranded {
            self.record_offline(cpu)?;
            self.bring_online(cpu)?;
        } else {
            self.platform.set_intent(cpu, None)?;
        }
        Ok(stranded)
    }

    /// Records that `cpu`, which is offline, should not stay so.
    fn record_offline(&mut self, cpu: u32) -> Result<()> {
        let intent = IntentRecord::Offline(self.platform.activity(cpu)?);
        self.platform.set_intent(cpu, Some(intent))
    }

    /// Brings online a CPU that has such a record.
    fn bring_online(&mut self, cpu: u32) -> Result<()> {
        if let Err(error) = self.platform.set_online(cpu, true) {
            // It may have run for a moment.
            self.record_offline(cpu)?;
            return Err(error);
        }
        self.platform.set_intent(cpu, None)
    }

    fn request(&mut self, operation: u16, domain: &Status, core: u32, argument: u64) -> Result<()> {
        self.platform.request(Request {
            core,
            argument,
            ..request(operation, domain.domain)
        })
    }

    /// Every domain, and every core that one of them has.
    pub fn overview(&mut self) -> Result<Overview> {
        // A repair may have changed them.
        let domains = self.platform.domains()?;
        let mut cores = Vec::new();
        for core in cores_in(u32::MAX) {
            let owner = domains.iter().position(|domain| has_core(domain, core));
            let cpu = self.cpu_of(core);
            let state = match cpu {
                None => "fixed",
                Some(_) if !has_core(&self.own, core) => "lent",
                Some(cpu) if self.platform.is_online(cpu)? => "online",
                Some(cpu) if self.platform.intent(cpu)?.is_some() => "stranded",
                Some(_) => "offline",
            };
            let owner = owner.map(|owner| name_of(&domains[owner]).to_owned());
            if owner.is_some() || cpu.is_some() {
                let state = if is_sandbox(&self.own) { "lent" } else { state };
                cores.push(CoreStatus {
                    core,
                    owner,
                    cpu,
                    state,
                });
            }
        }
        Ok(Overview { domains, cores })
    }

    /// The domains as they were before the command.
    pub fn domains(&self) -> &[Status] {
        &self.domains
    }

    /// The cores that Linux runs on, from its first.
    pub fn online_cores(&mut self) -> Result<Vec<u32>> {
        let mut cores = Vec::new();
        for (cpu, core) in self.cpus() {
            if self.platform.is_online(cpu)? {
                cores.push(core);
            }
        }
        Ok(cores)
    }

    /// How many cores Linux has when it lends none. It fails unless this is the base.
    pub fn own_cores(&self) -> Result<u32> {
        ensure!(
            self.own.role == role::BASE,
            "only the base domain lends cores"
        );
        Ok(self.own.vcpus)
    }

    /// Gives `name` one of Linux's cores: the last that is online, unless one is chosen.
    pub fn start(&mut self, name: &str, core: Option<u32>) -> Result<String> {
        self.own_cores()?;
        let to = sandbox(&self.domains, name)?;
        check_room(&to)?;
        let online = self.online_cores()?;
        let spare = online.last().filter(|_| online.len() > 1);
        let core = core.or(spare.copied()).with_context(|| {
            format!(
                "Linux has no core to spare: it keeps its last. `switch {name}` moves a lent one"
            )
        })?;
        let cannot = || format!("cannot lend core {core} to `{name}`");
        (self.request(operation::LEND, &to, core, REHEARSE)).with_context(cannot)?;
        let cpu = self.cpu_of(core).with_context(cannot)?;

        if online.contains(&core) {
            ensure!(online.len() > 1, "{}: it is the last one online", cannot());
            self.separate(cpu, core, &to).with_context(cannot)?;
        } else {
            // Someone else took it offline, and so it stays if this fails.
            self.request(operation::LEND, &to, core, 0)
                .with_context(cannot)?;
        }
        Ok(format!("core {core}: {} -> {name}", name_of(&self.own)))
    }

    fn separate(&mut self, cpu: u32, core: u32, to: &Status) -> Result<()> {
        self.platform
            .set_intent(cpu, Some(IntentRecord::GoingOffline))?;
        let lent = self.platform.set_online(cpu, false).and_then(|()| {
            let attempt = || match self.request(operation::LEND, to, core, 0) {
                Err(error) if refusal(&error) == Some(Refusal::CoreIsOn) => None,
                outcome => Some(outcome),
            };
            within(TURN_OFF_WAIT, attempt).unwrap_or(Err(Refusal::CoreIsOn.into()))
        });
        if lent.is_ok() {
            return self.platform.set_intent(cpu, None);
        }
        self.settle(cpu, core);
        lent
    }

    /// Moves a lent core to `name`. Which one must be plain, or be said.
    pub fn switch(&mut self, name: &str, from: Option<&str>, core: Option<u32>) -> Result<String> {
        self.own_cores()?;
        let to = sandbox(&self.domains, name)?;
        ensure!(
            from != Some(name),
            "`{name}` cannot take a core from itself"
        );
        check_room(&to)?;
        let mut holders = match from {
            Some(from) => vec![sandbox(&self.domains, from)?],
            None => self.domains.clone(),
        };
        holders.retain(|holder| {
            let has_it = core.map_or(holder.cores != 0, |core| has_core(holder, core));
            is_sandbox(holder) && holder.domain != to.domain && has_it
        });
        let which = core.map_or("a core".into(), |core| format!("core {core}"));
        let holder = match (holders.as_slice(), from) {
            ([holder], _) => holder,
            ([], Some(from)) => bail!("`{from}` does not have {which}"),
            ([], None) => {
                bail!("no other sandbox has {which}: `start {name}` lends one of Linux's")
            }
            (several, _) => {
                let names = Vec::from_iter(several.iter().map(name_of)).join("`, `");
                bail!("`{names}` all have cores: choose with --from")
            }
        };
        let core = core.unwrap_or(holder.cores.ilog2());
        (self.request(operation::SWITCH, &to, core, 0))
            .with_context(|| format!("cannot switch core {core} to `{name}`"))?;
        Ok(format!("core {core}: {} -> {name}", name_of(holder)))
    }

    /// Takes back one of `name`'s cores, or all.
    pub fn stop(&mut self, name: &str, core: Option<u32>) -> Result<String> {
        self.own_cores()?;
        let from = sandbox(&self.domains, name)?;
        match core {
            Some(core) => ensure!(has_core(&from, core), "`{name}` does not have core {core}"),
            None => ensure!(
                from.cores != 0,
                "`{name}` has no core: it is stopped already"
            ),
        }
        let chosen = cores_in(from.cores).filter(|&own| core.is_none_or(|core| core == own));
        let mut report = Vec::new();
        let mut cpus = Vec::new();
        // All leave before any is plugged, so the sandbox stops even if Linux fails to take one.
        let reclaimed = chosen.rev().try_for_each(|core| {
            cpus.push(self.reclaim(&from, core)?);
            report.push(format!("core {core}: {name} -> {}", name_of(&self.own)));
            Ok(())
        });
        let plugged = cpus.into_iter().map(|cpu| {
            (self.bring_online(cpu))
                .context("the core is Linux's again, and each later command retries")
        });
        // Collected first, so that one failure does not keep the others offline.
        Vec::from_iter(plugged)
            .into_iter()
            .fold(reclaimed, Result::and)?;
        Ok(report.join("\n"))
    }

    /// Takes `core` from a sandbox, and returns the CPU that now has to be brought online.
    fn reclaim(&mut self, from: &Status, core: u32) -> Result<u32> {
        let cannot = || format!("cannot take core {core} from `{}`", name_of(from));
        let cpu = self.cpu_of(core).with_context(cannot)?;
        self.record_offline(cpu)?;
        self.request(operation::RECLAIM, from, core, 0)
            .with_context(cannot)?;
        Ok(cpu)
    }

    /// Has `name` scrubbed and booted afresh.
    pub fn restart(&mut self, name: &str) -> Result<String> {
        let domain = *crate::control::named(&self.domains, name)?;
        match self.request(operation::RESTART, &domain, 0, 0) {
            Err(error) if crate::control::refusal(&error) == Some(Refusal::NotASandbox) => {
                bail!(
                    "`{name}` is not a sandbox, and the system file does not make it `restartable`"
                )
            }
            other => other.with_context(|| format!("cannot restart `{name}`"))?,
        };
        Ok(match domain.cores {
            0 => format!("{name} boots afresh when it next has a core"),
            _ => format!("{name} boots afresh"),
        })
    }
}

fn check_room(domain: &Status) -> Result<()> {
    let name = name_of(domain);
    let most = domain.vcpus;
    if domain.cores.count_ones() < most {
        return Ok(());
    }
    if matches!(domain.state, state::OFF | state::FAULTED) {
        bail!("`{name}` has ended but still has its cores: `restart {name}` boots it again");
    }
    bail!("`{name}` already has as many cores as it can use (max_cores = {most})")
}

#[cfg(test)]
mod tests;
