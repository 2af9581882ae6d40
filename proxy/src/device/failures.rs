//! The news that a domain has faulted, or that its watchdog has expired.
//!
//! It changes no state, since a crash is not tampering. A watched domain's fault is a finding as well,
//! which comes by another way.

use std::time::Instant;

use bartizan_abi::control::reset;
use bartizan_abi::image::MAX_DOMAINS;
use bartizan_abi::supervision::{Failure, SPECIAL_REGISTERS};
use bartizan_proxy_api::{self as api, Kind, Moment};

use super::{Device, decode};

impl Device {
    /// Logs a failure, and keeps each domain's last one for the report.
    pub fn domain_failed(&mut self, failure: &Failure, now: Instant) {
        let failure = describe(failure);
        let places = ["address", "pc"].iter().filter_map(|name| {
            let found = failure.registers.iter().find(|it| it.name == *name)?;
            Some(format!(", {name} {}", found.value))
        });
        let place = String::from_iter(places);
        let api::Failure {
            domain,
            cause,
            count,
            ..
        } = &failure;
        let then = if failure.restarts {
            "it restarts"
        } else {
            "it has stopped"
        };
        let line = format_args!(
            "{domain} failed: {cause}{place}; {then} (failure {count} since the board started)"
        );
        self.note(Kind::Failure, line, now);
        self.failures_heard += 1;
        self.failures
            .retain(|earlier| earlier.domain != failure.domain);
        self.failures.truncate(MAX_DOMAINS - 1);
        self.failures.insert(0, failure);
    }
}

fn describe(failure: &Failure) -> api::Failure {
    let names = (0..31)
        .map(|number| format!("x{number}"))
        .chain(SPECIAL_REGISTERS.map(String::from));
    let registers = names
        .zip(failure.registers)
        .chain((failure.cause == reset::FAULT).then(|| ("address".into(), failure.address)))
        .map(|(name, value)| api::Register {
            name,
            value: format!("{value:#x}"),
        });
    let written = failure.console.iter().rposition(|&byte| byte != 0);
    api::Failure {
        time: Moment::now(),
        domain: decode::padded(&failure.name),
        cause: reset::name(failure.cause).into(),
        count: failure.count,
        restarts: failure.restarts == 1,
        core: failure.core,
        registers: registers.filter(|_| failure.has_details == 1).collect(),
        console: written.map_or(Vec::new(), |last| decode::lines(&failure.console[..=last])),
    }
}
