//! Decides which interfaces are guarded, and makes the host agree.
//!
//! An interface is guarded from when a device's entry first names it until an operator frees it.
//! Each round starts from what the kernel holds, so it mends whatever has been undone, and what it
//! reports is fact. Everything here may block.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bartizan_ebpf::has_tcx_program;
use bartizan_netlink::Netlink;

use super::ebpf::{Direction, Medium, Programs};
use super::host::links::{self, Link};
use super::host::nftables::{self, Contents, Listing};
use super::host::tc;
use super::peers::{Keeper, Tunnels};
use super::remembered;
use crate::config::Outline;

/// How the label of a proxy's filters starts. The name of its table follows.
const LABEL: &str = "bartizan:";

/// An interface whose filters are in place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Binding {
    pub index: u32,
    /// The source address of what its shut devices send.
    pub stand_in: [u8; 6],
}

/// What has become of a name in the file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortStatus {
    pub binding: Option<Binding>,
    /// Every frame of that port goes through the gate.
    pub is_guarded: bool,
    /// What an operator should know.
    pub problem: Option<String>,
}

impl PortStatus {
    fn unguarded(problem: String) -> Self {
        Self {
            problem: Some(problem),
            ..Self::default()
        }
    }
}

/// What one round found and did.
#[derive(Default)]
pub struct Survey {
    pub ports: BTreeMap<String, PortStatus>,
    /// The guarded ports that no entry names.
    pub vacant: BTreeSet<String>,
    /// What somebody had undone.
    pub repairs: Vec<String>,
    /// Failures that concern no one port of the file.
    pub errors: Vec<String>,
}

pub struct Guard {
    table: String,
    /// The file of [`Self::remembered`].
    file: Option<PathBuf>,
    /// The names in the proxy's file.
    pub configured: BTreeSet<String>,
    /// Those of them that are to be WireGuard's, with their peers.
    pub tunnels: Arc<Tunnels>,
    /// Each guarded tunnel, by its index.
    keepers: BTreeMap<u32, Keeper>,
    /// A name for each interface that has been guarded. A mistyped name never gets here.
    pub remembered: BTreeSet<String>,
    /// What the file holds, if that is known.
    written: Option<BTreeSet<String>>,
    /// The first names of guarded interfaces, which alone nftables can match. They are not stored,
    /// since `eth1` may be another interface after a reboot.
    first_names: BTreeSet<String>,
    /// The interface that each configured name last led to, to follow it through a rename.
    indexes: HashMap<String, u32>,
    /// The interfaces that have been given this proxy's programs.
    attached: BTreeSet<u32>,
    /// Whether each guarded interface had a tcx program in the last round.
    tcx: BTreeMap<u32, bool>,
    tables: Option<(Contents, Listing)>,
}

impl Guard {
    pub fn new(outline: &Outline) -> Self {
        Self {
            table: outline.table.clone(),
            file: outline.state.as_deref().map(remembered::path_beside),
            configured: outline.ports.clone(),
            tunnels: Arc::default(),
            keepers: BTreeMap::new(),
            remembered: BTreeSet::new(),
            written: None,
            first_names: BTreeSet::new(),
            indexes: HashMap::new(),
            attached: BTreeSet::new(),
            tcx: BTreeMap::new(),
            tables: None,
        }
    }

    /// Adds the ports that earlier proxies guarded.
    pub fn recall(&mut self) -> Result<()> {
        if let Some(file) = &self.file {
            let ports = remembered::read(file)?;
            self.remembered.extend(ports.iter().cloned());
            self.written = Some(ports);
        }
        Ok(())
    }

    /// Brings the file of guarded ports up to date. Only the holder of the database may.
    pub fn store(&mut self) -> Result<()> {
        if let Some(file) = &self.file
            && self.written.as_ref() != Some(&self.remembered)
        {
            remembered::write(file, &self.remembered)?;
            self.written = Some(self.remembered.clone());
        }
        Ok(())
    }

    /// Whether there is nothing to guard, and so no need of any privilege.
    fn is_idle(&self) -> bool {
        self.configured.is_empty() && self.remembered.is_empty() && self.tables.is_none()
    }

    /// Gives each guarded interface `gate`'s programs. Without those, it only has one that lacks
    /// any filter drop everything, which cannot disturb a proxy that is running.
    pub fn enforce(&mut self, gate: Option<&Programs>) -> Result<Survey> {
        let mut survey = Survey::default();
        if self.is_idle() {
            return Ok(survey);
        }
        // A failure of nftables must not keep the filters off, so it waits.
        let listing = nftables::list(&self.table);
        if let (None, Ok(listing)) = (&self.tables, &listing) {
            let earlier = listing
                .guarded()
                .filter(|&name| !self.configured.contains(name));
            self.first_names.extend(earlier.map(str::to_owned));
        }

        let netlink = Netlink::open()?;
        let links = links::list(&netlink)?;
        let qdiscs = tc::qdiscs(&netlink)?;
        let by_name: HashMap<_, _> = links
            .iter()
            .flat_map(|link| link.names().map(move |name| (name, link)))
            .collect();
        let mut owners = self.resolve(&links, &by_name, &mut survey);
        self.tcx.clear();
        let mut in_use = BTreeSet::new();
        let mut filtered = BTreeSet::new();
        self.attached
            .retain(|&index| links.iter().any(|link| link.index == index));

        let mut keepers = std::mem::take(&mut self.keepers);

        for link in links.iter().filter(|link| unfitness(link).is_none()) {
            let qdisc = qdiscs.get(&link.index).map(String::as_str);
            let owner = owners.remove(&link.index);
            let is_named = link
                .names()
                .any(|name| self.remembered.contains(name) || self.first_names.contains(name));
            if owner.is_none() && !is_named && !self.has_filter(&netlink, link, qdisc)? {
                continue;
            }
            let outcome = self.attach(&netlink, link, qdisc, gate, &mut survey);
            filtered.extend(outcome.is_ok().then_some(link.index));
            self.remember(link, owner.as_ref());
            let mut problem = None;
            if link.is_tunnel && gate.is_some() {
                // A peer would get past a gate that is not in place.
                let peers = owner.as_ref().and_then(|name| self.tunnels.get(name));
                let peers = peers
                    .filter(|_| outcome.is_ok())
                    .cloned()
                    .unwrap_or_default();
                let mut keeper = keepers.remove(&link.index).unwrap_or_default();
                problem = keeper.enforce(&netlink, link, peers, &mut survey).err();
                self.keepers.insert(link.index, keeper);
            }
            match (owner, outcome) {
                (Some(name), outcome) => {
                    in_use.extend(link.names());
                    let mut status = status(&name, link, outcome);
                    let problem =
                        problem.map(|error| format!("the tunnel {name} fails: {error:#}"));
                    status.problem = status.problem.or(problem);
                    survey.ports.insert(name, status);
                }
                (None, Err(error)) => survey
                    .errors
                    .push(format!("cannot guard {}: {error:#}", link.name)),
                (None, Ok(())) => {}
            }
        }
        let is_vacant = |name: &&String| !self.configured.contains(*name) && !in_use.contains(name);
        survey.vacant = self.remembered.iter().filter(is_vacant).cloned().collect();

        // A tunnel needs no guard before its first filters, since it has no peer until then.
        let is_port = |name: &&String| {
            !self.tunnels.contains_key(*name) && by_name.get(name).is_none_or(|it| !it.is_tunnel)
        };
        let names = (self.configured.iter().filter(is_port))
            .chain(&self.remembered)
            .chain(&self.first_names);
        let names = names.filter(|name| {
            by_name
                .get(name)
                .is_none_or(|link| unfitness(link).is_none())
        });
        let contents = Contents {
            guarded: names.cloned().collect(),
            filtered,
        };
        if let Err(error) =
            listing.and_then(|listing| self.install(contents, &listing, &mut survey))
        {
            survey
                .errors
                .push(format!("cannot guard the ports by name: {error:#}"));
        }
        Ok(survey)
    }

    /// Whether anything has changed of which the kernel gives no word: a tcx program, or a tunnel's
    /// peers. A failure counts, so that a round reports it.
    pub fn needs_round(&mut self) -> bool {
        let mut ports = self.tcx.iter();
        ports.any(|(&index, &had)| has_tcx_program(index).ok() != Some(had))
            || self.keepers.values_mut().any(Keeper::has_work)
            // Giving an interface its key is no change to the link.
            || self.tunnels.keys().any(|name| !self.remembered.contains(name))
    }

    /// Why `link` is not what the file takes `name` for. A mistyped name must not shut the tunnel that
    /// the operator has logged in through.
    fn mismatch(&self, name: &str, link: &Link) -> Option<String> {
        let cause = match (unfitness(link), self.tunnels.get(name)) {
            (Some(cause), _) => cause,
            (None, None) if link.is_tunnel => "is no Ethernet interface",
            (None, Some(_)) if !link.is_tunnel => "is no WireGuard interface",
            (None, Some(peers)) if !self.remembered.contains(name) => {
                return peers
                    .check_host(link)
                    .err()
                    .map(|error| format!("{name} is left alone: {error:#}"));
            }
            (None, _) => return None,
        };
        Some(format!("{name} {cause}"))
    }

    /// Returns the configured name of each interface, and tells `survey` of those that have none.
    fn resolve(
        &mut self,
        links: &[Link],
        by_name: &HashMap<&String, &Link>,
        survey: &mut Survey,
    ) -> HashMap<u32, String> {
        // If two names lead to one interface, the one that was in use keeps it.
        let mut names = Vec::from_iter(&self.configured);
        names.sort_by_key(|&name| (!by_name.contains_key(name), !self.remembered.contains(name)));
        let mut owners = HashMap::new();
        for name in names {
            let renamed = || {
                links
                    .iter()
                    .find(|link| self.indexes.get(name) == Some(&link.index))
            };
            let problem = match by_name.get(name).copied().or_else(renamed) {
                None => format!("no interface is called {name}"),
                Some(link) => match (self.mismatch(name, link), owners.get(&link.index)) {
                    (Some(problem), _) => problem,
                    (None, Some(other)) => format!("{name} is the same interface as {other}"),
                    (None, None) => {
                        owners.insert(link.index, name.clone());
                        continue;
                    }
                },
            };
            survey
                .ports
                .insert(name.clone(), PortStatus::unguarded(problem));
        }
        self.indexes = owners
            .iter()
            .map(|(&index, name)| (name.clone(), index))
            .collect();
        owners
    }

    fn remember(&mut self, link: &Link, owner: Option<&String>) {
        self.first_names.insert(link.name.clone());
        self.remembered
            .extend(owner.filter(|name| link.is_called(name)).cloned());
        if !link.names().any(|name| self.remembered.contains(name)) {
            self.remembered.insert(link.name.clone());
        }
    }

    fn label(&self) -> String {
        format!("{LABEL}{}", self.table)
    }

    /// Whether a proxy of this table has guarded `link`, under whatever name.
    fn has_filter(&self, netlink: &Netlink, link: &Link, qdisc: Option<&str>) -> Result<bool> {
        if self.attached.contains(&link.index) {
            return Ok(true);
        }
        if qdisc != Some("clsact") {
            return Ok(false);
        }
        let program =
            tc::find(netlink, link.index, Direction::Ingress)?.and_then(|filter| filter.program);
        Ok(program.is_some_and(|(_, label)| label == self.label()))
    }

    fn attach(
        &mut self,
        netlink: &Netlink,
        link: &Link,
        qdisc: Option<&str>,
        gate: Option<&Programs>,
        survey: &mut Survey,
    ) -> Result<()> {
        match qdisc {
            Some("clsact") => {}
            Some(other) => bail!("it has an `{other}` qdisc, and the gate needs `clsact` there"),
            None => tc::add_qdisc(netlink, link.index)?,
        }
        let was_attached = self.attached.contains(&link.index);
        let medium = if link.is_tunnel {
            Medium::Tunnel
        } else {
            Medium::Ethernet
        };
        let mut has_changed = false;
        for direction in Direction::BOTH {
            let filter = tc::find(netlink, link.index, direction)?;
            match (
                filter.map(|filter| filter.program),
                gate.map(|gate| gate.program(medium, direction)),
            ) {
                (None, None) => tc::attach_drop(netlink, link.index, direction)?,
                (Some(_), None) => {}
                (Some(Some((id, _))), Some(program)) if id == program.id => {}
                // Taking it back would start a tug of war.
                (Some(Some((_, label))), Some(_)) if was_attached && label.starts_with(LABEL) => {
                    bail!("another proxy has taken it, as {label}")
                }
                (_, Some(program)) => {
                    tc::attach(netlink, link.index, direction, program, &self.label())?;
                    has_changed = true;
                }
            }
        }
        self.attached.extend(gate.map(|_| link.index));
        if was_attached && has_changed {
            survey.repairs.push(format!(
                "the tc filters of {} had been removed, and are back",
                link.name
            ));
        }
        for direction in Direction::BOTH {
            let filter = tc::find(netlink, link.index, direction)?;
            ensure!(
                filter.is_some_and(|filter| filter.is_first),
                "another tc filter comes before the gate; give it a priority above 1"
            );
        }
        let has_tcx = has_tcx_program(link.index).context("cannot look for tcx programs")?;
        self.tcx.insert(link.index, has_tcx);
        ensure!(
            !has_tcx,
            "a tcx program comes before the gate; attach it as a tc filter with a priority above 1"
        );
        Ok(())
    }

    fn install(&mut self, contents: Contents, found: &Listing, survey: &mut Survey) -> Result<()> {
        let is_intact = self
            .tables
            .as_ref()
            .map(|(_, installed)| installed == found);
        if is_intact == Some(true)
            && self
                .tables
                .as_ref()
                .is_some_and(|(installed, _)| *installed == contents)
        {
            return Ok(());
        }
        let listing = nftables::install(&self.table, &contents, found)?;
        self.tables = Some((contents, listing));
        if is_intact == Some(false) {
            survey
                .repairs
                .push("the gate's nftables rules had been changed or removed, and are back".into());
        }
        Ok(())
    }

    /// Stops guarding the port that is called `name`. The next round takes it out of nftables.
    pub fn free(&mut self, name: &str) -> Result<()> {
        let netlink = Netlink::open()?;
        let link = links::list(&netlink)?
            .into_iter()
            .find(|link| link.is_called(name));
        let mut names = BTreeSet::from([name.to_owned()]);
        names.extend(link.iter().flat_map(Link::names).cloned());
        let is_followed = link
            .as_ref()
            .is_some_and(|link| self.indexes.values().any(|&index| index == link.index));
        ensure!(
            names.is_disjoint(&self.configured) && !is_followed,
            "{name} is a device's port: take the device out of the file, and reload"
        );
        ensure!(
            !(names.is_disjoint(&self.remembered) && names.is_disjoint(&self.first_names)),
            "{name} is not guarded"
        );

        let kept = &self.remembered - &names;
        let before = std::mem::replace(&mut self.remembered, kept);
        self.store().inspect_err(|_| self.remembered = before)?;
        self.first_names = &self.first_names - &names;
        let Some(Link { index, .. }) = link else {
            return Ok(());
        };
        for direction in Direction::BOTH {
            if tc::find(&netlink, index, direction)?.is_some() {
                tc::detach(&netlink, index, direction)?;
            }
        }
        self.attached.remove(&index);
        Ok(())
    }
}

/// Why `link` is never guarded. Shutting it would cut off the host, or every device.
fn unfitness(link: &Link) -> Option<&'static str> {
    if link.is_bridge {
        Some("is a bridge, not one of its ports")
    } else if link.address.is_none() && !link.is_tunnel {
        Some("is no Ethernet interface")
    } else {
        None
    }
}

/// The status of `name`, which leads to `link`, after an attempt to attach the filters.
fn status(name: &str, link: &Link, attached: Result<()>) -> PortStatus {
    if let Err(error) = attached {
        return PortStatus::unguarded(format!("cannot guard {name}: {error:#}"));
    }
    let problem = if link.is_switched {
        Some(format!(
            "{name} belongs to a switch chip, which forwards past the gate"
        ))
    } else if !link.is_called(name) {
        Some(format!("{name} is now called {}", link.name))
    } else if !link.is_in_bridge && !link.is_tunnel {
        Some(format!("{name} is in no bridge"))
    } else {
        None
    };
    // It is as rare as the port's own address, differs from that, and is locally administered.
    let mut stand_in = link.address.unwrap_or_default();
    stand_in[0] = (stand_in[0] ^ 0x80) | 0x02;
    PortStatus {
        binding: Some(Binding {
            index: link.index,
            stand_in,
        }),
        is_guarded: !link.is_switched,
        problem,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_of_a_switch_chip_is_not_called_guarded() {
        let link = Link {
            index: 7,
            name: "lan1".into(),
            alternative_names: Vec::new(),
            address: Some([0; 6]),
            is_tunnel: false,
            is_bridge: false,
            is_in_bridge: true,
            is_switched: true,
        };
        let status = status("lan1", &link, Ok(()));
        assert!(!status.is_guarded && status.problem.unwrap().contains("switch chip"));
    }
}
