//! The steps that come before any disk or network, for our init and for a user's own initramfs.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use bartizan_abi::measure;
use bartizan_agent::AGENT_PATH;

use super::start_service;
use crate::mailbox::PORT_PREFIX;
use crate::{baseline, port, say};

/// Exists if this Linux carries a monitor's heartbeats. The systemd units look for it.
const WATCHED_PATH: &str = "/run/bartizan-watched";
/// An expression on each line, for the paths that no allow-list binds.
const EXCLUDES_PATH: &str = "/etc/bartizan/excludes";

/// The `early` command. The ports tell it what the system file asks for.
pub fn run() -> Result<()> {
    let ports = port::all()?;
    // The baseline has to hold the measurer's hooks.
    if ports.contains_key(measure::PORT) {
        let excludes = match fs::read_to_string(EXCLUDES_PATH) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            read => read.context(EXCLUDES_PATH)?,
        };
        let excludes = excludes
            .trim_start_matches('\u{FEFF}')
            .lines()
            .map(str::trim);
        start_measurer(excludes.filter(|line| !line.is_empty()))?;
    }
    let monitors = ports
        .keys()
        .filter_map(|port| port.strip_prefix(PORT_PREFIX));
    let monitors = Vec::from_iter(monitors.map(str::to_owned));
    if !monitors.is_empty() {
        take_baseline(&monitors)?;
        fs::write(WATCHED_PATH, "").context(WATCHED_PATH)?;
    }
    Ok(())
}

/// Fails only if a monitor has not answered. One that has latches its verdict, for the relay to carry.
pub fn take_baseline(monitors: &[String]) -> Result<()> {
    for problem in baseline::request(monitors)? {
        say!("{problem}");
    }
    Ok(())
}

/// Returns once the measurer's hooks are in the kernel.
pub fn start_measurer<'a>(excludes: impl Iterator<Item = &'a str>) -> Result<()> {
    let excludes = excludes.map(|pattern| format!("--exclude={pattern}"));
    let mut command = Command::new(AGENT_PATH);
    // As systemd leaves an initramfs or shuts down, it kills each process whose name lacks this `@`.
    // That would be a finding, in a boot that ends before any unit is there to announce it.
    command.arg0("@bartizan-agent");
    start_service(command.arg("measurer").args(excludes)).context("the measurer")?;
    Ok(())
}
