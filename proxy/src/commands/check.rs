//! `check`: what a proxy would make of a file.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use bartizan_proxy::config::Config;

pub fn run(path: &Path) -> Result<()> {
    let config = Config::load(path)?;
    let mut out = io::stdout().lock();
    for device in &config.devices {
        let releases = device
            .expected
            .iter()
            .flat_map(|expected| &expected.releases);
        let releases = Vec::from_iter(releases.map(|(name, _)| name.as_str())).join(", ");
        let attested = if releases.is_empty() {
            "not attested".into()
        } else {
            format!("attested against {releases}")
        };
        writeln!(out, "{}: {}; {attested}", device.name, device.port)?;
    }
    for entry in config.rejected.iter().filter(|entry| entry.is_revoked) {
        writeln!(out, "{}: disabled, since its key is revoked", entry.name)?;
    }
    // That is no error: the file may be meant for another host, or the interface come later.
    let ports = config.interfaces();
    if !ports.is_empty() {
        let present = bartizan_proxy::interface_names()?;
        for port in ports.iter().filter(|&port| !present.contains(port)) {
            writeln!(
                io::stderr(),
                "warning: no interface of this host is called {port}"
            )?;
        }
    }
    let entries = config.require_sound_entries();
    entries.with_context(|| format!("cannot use all of {}", path.display()))
}
