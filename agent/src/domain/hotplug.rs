//! Linux's CPUs: its own hotplug, and its accounts of their work.
//!
//! Linux numbers its CPUs as the device tree lists them, so CPU n is the domain's virtual core n.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};

fn switch_of(cpu: u32) -> String {
    format!("/sys/devices/system/cpu/cpu{cpu}/online")
}

/// Whether Linux runs on `cpu`.
pub fn is_online(cpu: u32) -> Result<bool> {
    match fs::read(switch_of(cpu)) {
        Ok(state) => Ok(state.starts_with(b"1")),
        // A CPU that cannot be plugged has no switch, and one that Linux leaves out has no folder.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(fs::exists(format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology"
        ))?),
        Err(error) => Err(error).with_context(|| switch_of(cpu)),
    }
}

/// Plugs or unplugs `cpu`, and returns when Linux has done so.
pub fn set_online(cpu: u32, online: bool) -> Result<()> {
    let (state, word) = if online {
        (b"1", "online")
    } else {
        (b"0", "offline")
    };
    let switch = File::options().write(true).open(switch_of(cpu));
    (switch.and_then(|mut switch| switch.write_all(state)))
        .with_context(|| format!("Linux cannot take CPU {cpu} {word}"))
}

/// A number that stands still while `cpu` is offline, and grows whenever it is online: its count
/// of software interrupts, which Linux shows for offline CPUs too.
pub fn activity(cpu: u32) -> Result<u64> {
    let table = fs::read_to_string("/proc/softirqs").context("/proc/softirqs")?;
    let count = |row: &str| row.split_whitespace().nth(1 + cpu as usize)?.parse().ok();
    Ok(table.lines().skip(1).filter_map::<u64, _>(count).sum())
}

/// For each online CPU, the ticks that it has spent busy and in all.
#[derive(Debug)]
pub struct Times(BTreeMap<u32, (u64, u64)>);

impl Times {
    /// The times as they are now.
    pub fn read() -> Result<Self> {
        Ok(Self::parse(
            &fs::read_to_string("/proc/stat").context("/proc/stat")?,
        ))
    }

    fn parse(stat: &str) -> Self {
        let row = |line: &str| {
            let (cpu, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
            // The columns after these count guests' time again.
            let ticks = ticks.split(' ').take(8).map(|count| count.parse().ok());
            let ticks: Vec<u64> = ticks.collect::<Option<_>>()?;
            let idle = ticks.get(3)?;
            let waiting = ticks.get(4)?;
            let all = ticks.iter().sum::<u64>();
            Some((cpu.parse().ok()?, (all - idle - waiting, all)))
        };
        Self(stat.lines().filter_map(row).collect())
    }

    /// The load since `earlier`, in percent of one CPU. `None` if CPUs have come or gone.
    pub fn load_since(&self, earlier: &Self) -> Option<u32> {
        let share = |(now, then): (&(u64, u64), &(u64, u64))| {
            let busy = now.0.saturating_sub(then.0);
            let all = now.1.saturating_sub(then.1);
            (100 * busy).checked_div(all).unwrap_or(0).min(100) as u32
        };
        let shares = self.0.values().zip(earlier.0.values()).map(share);
        self.0.keys().eq(earlier.0.keys()).then(|| shares.sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_is_the_sum_of_the_busy_shares_of_the_same_cpus() {
        let times = |rows| Times::parse(&format!("cpu  9 9 9 9 9 9 9 9 9 9\n{rows}intr 5 0\n"));
        let before = times("cpu0 10 0 0 10 0 0 0 0 0 0\ncpu2 0 0 0 0 0 0 0 0 0 0\n");
        let after = times("cpu0 30 0 20 10 0 0 0 0 0 0\ncpu2 0 0 0 20 10 4 6 0 0 0\n");
        assert_eq!(after.load_since(&before), Some(100 + 25));
        assert_eq!(after.load_since(&after), Some(0));
        assert_eq!(times("cpu0 40 0 20 10 0 0 0 0\n").load_since(&after), None);
    }
}
