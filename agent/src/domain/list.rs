//! `domain list`: the domains and the cores, as tables or as JSON.

use bartizan_abi::control::{Status, reset, state};
use bartizan_abi::image::role;

use super::{cores_in, is_sandbox};
use crate::control::name_of;

/// Later versions of the agent only add keys, or else change this.
const JSON_VERSION: u32 = 1;

/// What there is to show.
pub struct Overview {
    pub domains: Vec<Status>,
    pub cores: Vec<CoreStatus>,
}

/// A physical core.
pub struct CoreStatus {
    pub core: u32,
    /// `None` if the policy hides the owner.
    pub owner: Option<String>,
    /// Linux's number for it, if it is one of Linux's own.
    pub cpu: Option<u32>,
    pub state: &'static str,
}

fn role_of(domain: &Status) -> &'static str {
    match domain.role {
        role::BASE => "base",
        role::MONITOR => "monitor",
        _ if is_sandbox(domain) => "sandbox",
        _ => "guest",
    }
}

fn seconds(domain: &Status) -> String {
    let millis = u128::from(domain.ticks) * 1000 / u128::from(domain.frequency.max(1));
    format!("{}.{:03}", millis / 1000, millis % 1000)
}

fn cores(domain: &Status) -> String {
    Vec::from_iter(cores_in(domain.cores).map(|core| core.to_string())).join(",")
}

/// A table of domains, and one of cores.
pub fn tables(overview: &Overview) -> String {
    let or_dash = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or("-".into());
    let domains = overview.domains.iter().map(|domain| {
        [
            name_of(domain).into(),
            role_of(domain).into(),
            state::name(domain.state).into(),
            or_dash(Some(cores(domain))),
            domain.vcpus.to_string(),
            seconds(domain),
            domain.boots.to_string(),
        ]
    });
    let cores = overview.cores.iter().map(|status| {
        [
            status.core.to_string(),
            or_dash(status.owner.clone()),
            or_dash(status.cpu.map(|cpu| cpu.to_string())),
            status.state.into(),
        ]
    });
    let headings = [
        "DOMAIN", "ROLE", "STATE", "CORES", "MAX", "SECONDS", "BOOTS",
    ];
    let cores = table(["CORE", "OWNER", "CPU", "STATE"], cores);
    format!("{}\n\n{cores}", table(headings, domains))
}

fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter([headings.map(String::from)].into_iter().chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let lines = rows.iter().map(|row| {
        let cells = (0..N).map(|column| format!("{:1$}", row[column], width(column) + 2));
        String::from_iter(cells).trim_end().to_owned()
    });
    Vec::from_iter(lines).join("\n")
}

/// One JSON object, with a line for each domain and core. Names hold nothing that needs escaping.
pub fn json(overview: &Overview) -> String {
    let domains = overview.domains.iter().map(|domain| {
        object(&[
            ("name", format!("{:?}", name_of(domain))),
            ("role", format!("{:?}", role_of(domain))),
            ("state", format!("{:?}", state::name(domain.state))),
            ("cores", format!("[{}]", cores(domain))),
            ("max_cores", domain.vcpus.to_string()),
            ("virtual_cores_on", domain.vcpus_on.count_ones().to_string()),
            ("seconds", seconds(domain)),
            ("boots", domain.boots.to_string()),
            (
                "last_reset",
                format!("{:?}", reset::name(domain.last_reset as u8)),
            ),
            ("program_version", domain.version.to_string()),
        ])
    });
    let cores = overview.cores.iter().map(|status| {
        let owner = status.owner.as_ref().map(|owner| format!("{owner:?}"));
        object(&[
            ("core", status.core.to_string()),
            ("owner", owner.unwrap_or("null".into())),
            (
                "cpu",
                status.cpu.map_or("null".into(), |cpu| cpu.to_string()),
            ),
            ("state", format!("{:?}", status.state)),
        ])
    });
    let domains = Vec::from_iter(domains);
    let cores = Vec::from_iter(cores);
    object(&[
        ("version", JSON_VERSION.to_string()),
        ("domains", format!("[\n{}\n]", domains.join(",\n"))),
        ("cores", format!("[\n{}\n]", cores.join(",\n"))),
    ])
}

fn object(members: &[(&str, String)]) -> String {
    let members = members
        .iter()
        .map(|(key, value)| format!("\"{key}\":{value}"));
    format!("{{{}}}", Vec::from_iter(members).join(","))
}
