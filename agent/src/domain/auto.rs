//! `domain auto`: measures Linux's load, and makes the moves that the [`Balancer`] asks for.
//!
//! It remembers nothing about who has which core, so other commands can be used while it runs.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bartizan_abi::control::{Status, state};
use bartizan_abi::image::MAX_CORES;
use lexopt::prelude::*;

use super::balance::{Balancer, Bounds, Sandbox, Transfer};
use super::hotplug::Times;
use super::{is_sandbox, manager, sandbox};
use crate::control::name_of;
use crate::say;

/// The least distance between the marks, in percent, which covers the noise in a steady load.
const MIN_GAP: u32 = 10;

/// What the command line says.
#[derive(Debug, PartialEq, Eq)]
pub struct Settings {
    bounds: Bounds,
    period: Duration,
    /// Every sandbox, if empty.
    names: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            bounds: Bounds {
                min: 0,
                max: MAX_CORES as u32,
                keep: 1,
                low: 50,
                high: 85,
            },
            period: Duration::from_secs(1),
            names: Vec::new(),
        }
    }
}

impl Settings {
    /// Takes the value of the long `option` from `parser`.
    pub fn set(&mut self, option: String, parser: &mut lexopt::Parser) -> Result<()> {
        let field = match option.as_str() {
            "min" => &mut self.bounds.min,
            "max" => &mut self.bounds.max,
            "keep" => &mut self.bounds.keep,
            "low" => &mut self.bounds.low,
            "high" => &mut self.bounds.high,
            "period" => {
                // Linux counts time in hundredths of a second.
                let seconds = parser.value()?.parse()?;
                ensure!(
                    (0.1..=3600.0).contains(&seconds),
                    "--period is 0.1 to 3600 seconds"
                );
                self.period = Duration::from_secs_f64(seconds);
                return Ok(());
            }
            _ => bail!(Long(&option).unexpected()),
        };
        *field = parser.value()?.parse::<u8>()?.into();
        Ok(())
    }

    /// Adds the sandboxes' names, and checks that the options agree.
    pub fn finish(self, mut names: Vec<String>) -> Result<Self> {
        let Bounds {
            min,
            max,
            keep,
            low,
            high,
        } = self.bounds;
        ensure!(min <= max, "--min is above --max");
        ensure!(keep > 0, "Linux keeps at least one core");
        ensure!(high < 100, "--high must be below 100");
        ensure!(
            low + MIN_GAP <= high,
            "--low must be at least {MIN_GAP} below --high"
        );
        names.sort();
        names.dedup();
        Ok(Self { names, ..self })
    }

    fn sandboxes(&self, domains: &[Status]) -> Result<Vec<Status>> {
        if self.names.is_empty() {
            return Ok(domains.iter().copied().filter(is_sandbox).collect());
        }
        self.names
            .iter()
            .map(|name| sandbox(domains, name))
            .collect()
    }
}

/// Balances until it is killed.
pub fn run(settings: &Settings) -> Result<()> {
    check(settings)?;
    let mut balancer = Balancer::new(settings.bounds);
    let mut last_complaint = None;
    loop {
        let before = Times::read()?;
        sleep(settings.period);
        let Some(load) = Times::read()?.load_since(&before) else {
            continue;
        };
        match step(settings, &mut balancer, load) {
            Ok(None) => {}
            Ok(Some(report)) => {
                say!("{report}, at a load of {load}%");
                last_complaint = None;
            }
            Err(error) => {
                let complaint = format!("{error:#}");
                if last_complaint.replace(complaint.clone()).as_ref() != Some(&complaint) {
                    say!("{complaint}");
                }
            }
        }
    }
}

/// Refuses bounds that this system cannot meet.
fn check(settings: &Settings) -> Result<()> {
    let Bounds { min, keep, .. } = settings.bounds;
    let manager = manager()?;
    let cores = manager.own_cores()?;
    let sandboxes = settings.sandboxes(manager.domains())?;
    ensure!(!sandboxes.is_empty(), "this system has no sandbox");
    for sandbox in &sandboxes {
        let name = name_of(sandbox);
        let most = sandbox.vcpus;
        ensure!(
            min <= most,
            "--min is more than `{name}` can use (max_cores = {most})"
        );
    }
    let needed = keep + min * sandboxes.len() as u32;
    ensure!(
        needed <= cores,
        "--keep and --min need {needed} cores, and Linux has {cores}"
    );
    Ok(())
}

fn step(settings: &Settings, balancer: &mut Balancer, load: u32) -> Result<Option<String>> {
    let mut manager = manager()?;
    let domains = settings.sandboxes(manager.domains())?;
    let sandboxes = Vec::from_iter(domains.iter().map(|domain| Sandbox {
        cores: domain.cores.count_ones(),
        // A loan would boot it again, only for it to end again.
        capacity: match domain.state {
            state::OFF | state::FAULTED => 0,
            _ => domain.vcpus,
        },
        ticks: domain.ticks,
    }));
    let online = manager.online_cores()?.len() as u32;
    let chosen = balancer.step(load, online, &sandboxes);
    let report = chosen.map(|chosen| match chosen {
        Transfer::Lend(at) => manager.start(name_of(&domains[at]), None),
        Transfer::Reclaim(at) => {
            manager.stop(name_of(&domains[at]), Some(domains[at].cores.ilog2()))
        }
    });
    report.transpose()
}
