//! Runs other programs to completion, with errors that say which one failed and why.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs `command` and returns its standard output. Its standard error appears only in a failure.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    let complaint = format!("\n{}", String::from_utf8_lossy(&output.stderr));
    ensure!(
        output.status.success(),
        "{program} failed ({}){}",
        output.status,
        complaint.trim_end()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs `command` with everything that it prints shown on standard error, as progress.
pub fn shown(command: &mut Command) -> Result<()> {
    output(command.stdout(std::io::stderr()).stderr(Stdio::inherit())).map(drop)
}
