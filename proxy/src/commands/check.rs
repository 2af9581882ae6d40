//! `check`: what a proxy would make of a file.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use bartizan_attestation::{Omission, Omissions};
use bartizan_proxy::config::{Config, Settings};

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
        let omitted = omitted_by_any_release(device);
        writeln!(
            out,
            "{}: {}; {attested}; checks omitted: {omitted}",
            device.name, device.port
        )?;
    }
    for entry in config.rejected.iter().filter(|entry| entry.is_revoked) {
        writeln!(out, "{}: disabled, since its key is revoked", entry.name)?;
    }
    if let Some(warning) = &config.warning {
        writeln!(io::stderr(), "warning: {warning}")?;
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
    // A running proxy reads each chunk only when it has to send it.
    let mut seen = HashSet::new();
    for device in &config.devices {
        for bundle in device
            .bundles
            .iter()
            .filter(|it| seen.insert(Arc::as_ptr(it)))
        {
            let [name, version] = [device.name.clone(), bundle.signed.version.to_string()];
            bundle
                .verify()
                .with_context(|| format!("cannot use release {version} of {name:?}"))?;
        }
    }
    let entries = config.require_sound_entries();
    entries.with_context(|| format!("cannot use all of {}", path.display()))
}

/// The checks that `device` may do without and still be admitted.
fn omitted_by_any_release(device: &Settings) -> Omissions {
    let Some(expected) = &device.expected else {
        return device.omitted() | Omission::OthersUnknown.into();
    };
    let releases = expected.releases.iter();
    releases.fold(device.omitted(), |all, (_, release)| {
        all | expected.omitted(release)
    })
}
