//! `shut`: puts the gates in place at the host's boot, whether or not a proxy will start.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use bartizan_proxy::config::Outline;

pub fn run(path: &Path) -> Result<()> {
    let (outline, read) = Outline::salvage(path);
    let (lines, recalled) = bartizan_proxy::shut(&outline)?;
    for line in lines {
        writeln!(io::stdout(), "{line}")?;
    }
    let read = read.with_context(|| format!("cannot read all of {}", path.display()));
    read.and(recalled).context("some ports may not be guarded")
}
