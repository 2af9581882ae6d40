//! What no system file can ask for, such as the test guest as a monitor. These edit the loaded image
//! before the first instruction runs.

use anyhow::{Context, Result};
use bartizan_abi::image::{Domain, Domains, Header, PAGE, System, flag, role};
use bartizan_pack::Policy;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::Machine;

/// The rule that lets a [`scheduled_monitor`] onto the base's cores.
pub const MAY_BORROW: &str = "allow scheduled_t subject_t:core borrow;";
/// Arguments for a QEMU that waits to be edited, and then counts once for each instruction.
pub const QEMU: [&str; 3] = ["-S", "-icount", "shift=4,sleep=off"];

/// Replaces the policy, and has `edit` change the domains.
pub fn rewrite(
    machine: &mut Machine,
    policy: &str,
    edit: impl FnOnce(&mut [Domain]),
) -> Result<()> {
    let bytes = machine.image().bytes();
    let span = machine.image().span();
    let (header, _) = Header::read_from_prefix(bytes).ok().context("no header")?;
    let system = System::read_from_prefix(&bytes[header.footprint as usize..]);
    let (mut system, _) = system.ok().context("no system")?;

    let mut domains = system.domains.to_vec();
    edit(&mut domains);
    system.domains = Domains::new_zeroed();
    for domain in domains {
        system.domains.push(domain).context("too many domains")?;
    }
    let policy = Policy::parse(policy, "boot")?;
    let table = &mut system.policy.table;
    table.size = policy.bytes().len() as u64;
    assert!(table.end() <= span.size.next_multiple_of(PAGE));
    // The board starts when the first pause ends, so both writes share it.
    let mut paused = machine.pause()?;
    paused.write_memory(span.start + table.start, policy.bytes())?;
    paused.write_memory(span.start + header.footprint, system.as_bytes())
}

/// Makes the domain `name` a monitor of the first, `subject`. The policy gets these further
/// `rules`, and the domains this further `edit`.
pub fn monitor(
    machine: &mut Machine,
    name: &str,
    rules: &str,
    edit: impl FnOnce(&mut [Domain]),
) -> Result<()> {
    let policy = format!(
        "{}{rules} allow {name}_t subject_t:domain {{ status message }};
         allow subject_t {name}_t:domain notify;",
        machine.system().policy().text()
    );
    rewrite(machine, &policy, |domains| {
        for monitor in domains.iter_mut().filter(|domain| domain.name() == name) {
            (monitor.role, monitor.watch, monitor.relay) = (role::MONITOR, 0, 0);
        }
        edit(domains);
    })
}

/// Makes the second domain, the sandbox `scheduled`, a scheduled [`monitor`] that may sample registers.
pub fn scheduled_monitor(machine: &mut Machine, rules: &str) -> Result<()> {
    let rules = format!("{rules} allow scheduled_t subject_t:core inspect;");
    monitor(machine, "scheduled", &rules, |domains| {
        domains[1].flags |= flag::READS_REGISTERS;
    })
}
