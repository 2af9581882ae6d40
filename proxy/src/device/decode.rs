//! Turns what a device says of itself into the API's types. All of its text is made printable.

use bartizan_abi::control::{reset, state};
use bartizan_abi::image::role;
use bartizan_abi::management;
use bartizan_attestation::printable;
use bartizan_proxy_api::{Domain, Moment, Overview};
use zerocopy::FromBytes;

/// The most console lines in an overview.
const CONSOLE_LINES: usize = 40;

/// A name from a device, which is padded with zeros.
pub fn padded(name: &[u8]) -> String {
    printable(name.split(|&byte| byte == 0).next().unwrap_or_default()).to_string()
}

/// The last lines of a console.
pub fn lines(console: &[u8]) -> Vec<String> {
    let last = console
        .trim_ascii_end()
        .rsplit(|&byte| byte == b'\n')
        .take(CONSOLE_LINES);
    let mut lines = Vec::from_iter(last.map(|line| printable(line.trim_ascii_end()).to_string()));
    lines.reverse();
    lines
}

pub fn overview(overview: management::Overview<'_>) -> Overview {
    let domains = overview
        .domains
        .chunks_exact(size_of::<management::Domain>());
    let domains = domains.filter_map(|bytes| management::Domain::read_from_bytes(bytes).ok());
    Overview {
        time: Moment::now(),
        firmware: padded(overview.firmware),
        policy_version: overview.policy_version,
        domains: domains.map(domain).collect(),
        console: lines(overview.console),
    }
}

fn domain(domain: management::Domain) -> Domain {
    let role = match domain.role.into() {
        role::BASE => "base",
        role::MONITOR => "monitor",
        _ => "guest",
    };
    let state = state::name(domain.state.into());
    let reset_cause = match domain.last_reset {
        reset::BOARD => "the board's start",
        reset::REQUESTED => "its own request",
        reset::FAULT => "a fault",
        reset::BASE => "the base's request",
        reset::RELEASE => "an operator's release",
        reset::WATCHDOG => "its watchdog",
        reset::UPDATE => "a signed update",
        _ => "unknown",
    };
    Domain {
        name: padded(&domain.name),
        role: role.into(),
        state: state.into(),
        cores: (0..8)
            .filter(|core| domain.cores & 1 << core != 0)
            .collect(),
        boots: domain.boots.get(),
        reset_cause: reset_cause.into(),
    }
}
