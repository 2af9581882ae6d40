//! Test guests that take commands through memory, one of which plays the monitor and loads policies.

use anyhow::{Context, ensure};
use bartizan_abi::image::{PAGE, Span, flag, role};
use bartizan_abi::machine::RAM;
use bartizan_abi::policy::{self, Outcome};
use bartizan_harness::{Boot, Machine, Result, binary, promotion};
use bartizan_pack::Policy;

/// The sandboxes' indices. The monitor watches `A`.
pub const A: u32 = 3;
pub const B: u32 = 4;
/// The base's core that is off.
pub const SPARE_CORE: u32 = 1;
/// Where the monitor keeps a policy, clear of its own image.
const TABLE: u64 = RAM + (3 << 20);

/// What the derived policy lacks: the monitor's rules, and a class for guests.
const RULES: &str = "
allow monitor_t a_t:memory { read protect };
allow monitor_t a_t:domain { status message };
allow monitor_t a_t:core inspect;
allow monitor_t hypervisor_t:payload load;
allow a_t monitor_t:domain notify;
allow monitor_t hypervisor_t:security { load_policy read_audit };
allow monitor_t hypervisor_t:measurement quote;
allow monitor_t a_t:console use;
allow monitor_t a_t:domain restart;
class door class door { open decide shut }
class vault class vault { decide open }
type guard_t; type gate_t;
allow peer_t hypervisor_t:door decide;
allow guard_t gate_t:door open;
";

pub struct Rig {
    pub machine: Machine,
    /// The text of the first policy, which allows every action.
    pub generous: String,
    pub version: u64,
}

impl Rig {
    /// Boots with the generous policy, less the permissions in `withheld`.
    pub fn start(gic: u32, withheld: &[&str]) -> Result<Self> {
        let kernel = binary("bartizan-test-guests", "test-guest")?;
        let domains = [
            (
                "base",
                "cores = [0, 1]\nrole = 'base'\ndevices = []\nrestart_delay = '0ms'",
            ),
            ("monitor", "cores = [2]"),
            (
                "peer",
                "cores = [3]\ndevices = ['rtc']\non_fault = 'restart'\nmax_restarts = 'unlimited'\nrestart_delay = '0ms'",
            ),
            ("a", ""),
            ("b", ""),
        ];
        let domains = domains.map(|(name, keys)| {
            format!("[domain.{name}]\nkernel = {kernel:?}\nmemory = '4MiB'\ncmdline = 'policy obey'\n{keys}\n")
        });
        let text = domains.concat() + "[channel.link]\nbetween = ['base', 'peer']\n[measurement]\n";
        let machine = Boot::new(&text).gic(gic).qemu(["-S"]).start()?;
        let mut rig = Self {
            generous: [machine.system().policy().text(), RULES].concat(),
            machine,
            version: 0,
        };
        rig.promote_monitor(&rig.without(withheld))?;
        Ok(rig)
    }

    fn promote_monitor(&mut self, policy: &str) -> Result<()> {
        let unused = self.machine.image().span().end().next_multiple_of(PAGE);
        promotion::rewrite(&mut self.machine, policy, |domains| {
            (domains[1].role, domains[1].watch, domains[1].relay) = (role::MONITOR, A, A);
            domains[1].flags |= flag::READS_MEMORY | flag::READS_REGISTERS | flag::ENFORCES;
            let size = domains[1].table_bytes(Some(&domains[A as usize]));
            domains[1].tables = Span::new(unused, size);
        })
    }

    /// The generous policy, less each `SOURCE TARGET:CLASS PERMISSION`.
    pub fn without(&self, withheld: &[&str]) -> String {
        let mut text = String::new();
        let mut removed = 0;
        for line in self.generous.lines() {
            let Some(rule) = line.strip_prefix("allow ") else {
                text += &format!("{line}\n");
                continue;
            };
            let words = Vec::from_iter(rule.split([' ', '{', '}', ';']).filter(|w| !w.is_empty()));
            for permission in &words[2..] {
                match format!("{} {} {permission}", words[0], words[1]) {
                    rule if withheld.contains(&&*rule) => removed += 1,
                    rule => text += &format!("allow {rule};\n"),
                }
            }
        }
        assert_eq!(removed, withheld.len(), "{withheld:?}");
        text
    }

    fn physical(&self, domain: &str, address: u64) -> Result<u64> {
        let placement = self.machine.system().layout().domain(domain);
        placement
            .and_then(|at| at.physical(address))
            .context("not in its RAM")
    }

    /// Has `domain` run a command, and returns what the console showed until it was done or faulted.
    pub fn run(&mut self, domain: &str, command: &str) -> Result<String> {
        let tag = format!("[{domain}] ");
        let fault = format!("[hv] fault in {domain} ");
        let own = |line: &str| match domain {
            "base" => (!line.starts_with('[')).then(|| line.to_owned()),
            _ => line.strip_prefix(&tag).map(str::to_owned),
        };
        let said = |console: &str| String::from_iter(console.lines().filter_map(own));
        let address = self
            .machine
            .wait_until("a guest that obeys", |transcript| {
                let console = transcript.console();
                let boot = &console[console.rfind(&fault).unwrap_or(0)..console.rfind('\n')?];
                u64::from_str_radix(said(boot).split_once("obeying at 0x")?.1.get(..8)?, 16).ok()
            })?;
        let from = self.machine.console().rfind('\n').map_or(0, |end| end + 1);
        let address = self.physical(domain, address)?;
        self.machine.write_memory(address, command.as_bytes())?;
        self.machine.wait_until(command, |transcript| {
            let fresh = &transcript.console()[from..];
            let fresh = &fresh[..fresh.rfind('\n')?];
            let faulted = fresh.lines().find(|line| line.starts_with(&fault));
            (faulted.map(str::to_owned))
                .or_else(|| Some(said(fresh).strip_suffix("done")?.to_owned()))
        })
    }

    /// Makes a call, and returns its `x0`.
    pub fn call(&mut self, domain: &str, function: u32, [x1, x2, x3]: [u64; 3]) -> Result<i64> {
        let said = self.run(domain, &format!("policy call {function} {x1} {x2} {x3}"))?;
        Ok(said
            .strip_prefix("returned ")
            .context(said.clone())?
            .parse()?)
    }

    /// Has `domain` offer a table to the hypervisor.
    pub fn offer(&mut self, domain: &str, table: &[u8], version: u64) -> Result<i64> {
        // Its RAM is scrubbed as it boots.
        self.run(domain, "echo")?;
        let address = self.physical(domain, TABLE)?;
        self.machine.write_memory(address, table)?;
        self.call(domain, policy::LOAD, [TABLE, table.len() as u64, version])
    }

    /// Puts a policy in force.
    pub fn load(&mut self, text: &str) -> Result<()> {
        self.version += 1;
        let outcome = self.offer("monitor", Policy::parse(text, "new")?.bytes(), self.version)?;
        ensure!(
            outcome == i64::from(Outcome::LOADED.0),
            "the load returned {outcome}"
        );
        Ok(())
    }

    /// Puts the generous policy in force, less `withheld`.
    pub fn withhold(&mut self, withheld: &[&str]) -> Result<()> {
        self.load(&self.without(withheld))
    }

    /// Waits for the denial of `SOURCE TARGET:CLASS PERMISSION` to be logged.
    pub fn wait_for_denial(&mut self, rule: &str) -> Result<()> {
        self.machine.wait_for(&denial(rule)).map(drop)
    }

    /// Empties the log that waits for the proxy.
    pub fn take_audit(&mut self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        let buffer = self.physical("monitor", TABLE)?;
        while let length @ 0.. = self.call("monitor", policy::TAKE_AUDIT, [TABLE, 0, 0])? {
            lines.push(String::from_utf8(
                self.machine.read_memory(buffer, length as usize)?,
            )?);
        }
        Ok(lines)
    }
}

/// The line that logs the denial of `SOURCE TARGET:CLASS PERMISSION`.
pub fn denial(rule: &str) -> String {
    let words = Vec::from_iter(rule.split([' ', ':']));
    let [source, target, class, permission] = words[..].try_into().expect("it is a rule");
    format!(
        "avc:  denied  {{ {permission} }} for  scontext=u:r:{source} tcontext=u:r:{target} \
         tclass={class} permissive=0"
    )
}
