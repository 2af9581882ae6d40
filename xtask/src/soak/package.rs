//! The proxy's Debian package passes lintian, and its units and udev rule start a program that it has.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bartizan_fetch::host;
use bartizan_process::command;

use crate::dist::deb;

pub fn run(rounds: u32) -> Result<()> {
    let proxy = crate::optimised(deb::NAME)?;
    (0..rounds).try_for_each(|_| check(&deb::build(&proxy)?))
}

fn check(package: &Path) -> Result<()> {
    // It finds its Perl modules only where Debian installs them.
    let mut lintian = host::installed("lintian").context("lintian is not installed")?;
    command::shown(lintian.arg("--fail-on=error,warning").arg(package))?;

    let root = tempfile::tempdir()?;
    let mut extract = Command::new("dpkg-deb");
    command::output(extract.arg("--extract").arg(package).arg(root.path()))?;
    for (_, path) in deb::STARTERS {
        let text = fs::read_to_string(root.path().join(path))?;
        let words = text.split(['=', '"', ' ', '\n']);
        let programs = Vec::from_iter(words.filter(|word| word.ends_with("/bartizan-proxy")));
        ensure!(!programs.is_empty(), "{path} does not start the proxy");
        for program in programs {
            let program = root.path().join(program.trim_start_matches('/'));
            command::output(Command::new(program).arg("--version"))
                .with_context(|| format!("{path} starts a program that does not work"))?;
        }
    }
    Ok(())
}
