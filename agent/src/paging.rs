//! `bartizan-agent paging NAME`: what paging has cost a domain since it last booted.

use anyhow::{Context, Result, anyhow};
use bartizan_abi::control::operation;
use bartizan_abi::pager::Statistics;
use zerocopy::FromBytes;

use crate::control::{self, Control};

pub fn run(name: &str) -> Result<()> {
    let mut control = Control::open()?;
    let domain = control::named(&control.domains()?, name)?.domain;
    let data = control.request(control::request(operation::PAGING, domain), &[]);
    drop(control);
    let data = data.with_context(|| format!("cannot read the counters of `{name}`"))?;
    let (statistics, _) = Statistics::read_from_prefix(&data)
        .map_err(|_| anyhow!("the hypervisor's counters are cut short"))?;
    crate::print(&table(&statistics))
}

fn table(statistics: &Statistics) -> String {
    let worst = statistics.worst_ticks as f64 * 1e6 / statistics.frequency as f64;
    let rows = [
        ("faults", statistics.faults.to_string()),
        ("minor faults", statistics.minor_faults.to_string()),
        ("evictions", statistics.evictions.to_string()),
        ("write-backs", statistics.write_backs.to_string()),
        ("worst fault", format!("{worst:.1} us")),
    ];
    let rows = rows.map(|(label, value)| format!("{label:<14}{value}"));
    rows.join("\n")
}
