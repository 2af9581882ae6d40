//! Runs the host's own tools.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Where a tool is, if it is not on the path.
const SYSTEM_FOLDERS: [&str; 2] = ["/usr/sbin", "/sbin"];

/// Where to look for a tool. An empty entry would stand for the working folder, and this runs as root.
fn search_path(inherited: &OsStr) -> Result<OsString> {
    let folders = env::split_paths(inherited).filter(|folder| folder.is_absolute());
    Ok(env::join_paths(
        folders.chain(SYSTEM_FOLDERS.map(Into::into)),
    )?)
}

/// Gives `program`, which comes with `package`, its `input`, and returns what it prints.
pub fn run(
    program: &str,
    package: &str,
    arguments: &[impl AsRef<OsStr>],
    input: &str,
) -> Result<Vec<u8>> {
    let path = search_path(&env::var_os("PATH").unwrap_or_default())?;
    let mut tool = Command::new(program);
    tool.env("PATH", path).args(arguments);
    tool.stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut tool = tool
        .spawn()
        .with_context(|| format!("cannot run `{program}`: is {package} installed?"))?;
    if let Some(mut pipe) = tool.stdin.take() {
        // If it has gone, it says why.
        let _ = pipe.write_all(input.as_bytes());
    }
    let output = tool.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint = complaint.lines().next().unwrap_or_default();
    ensure!(output.status.success(), "`{program}` failed: {complaint}");
    Ok(output.stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_is_never_looked_for_in_the_working_folder() -> Result<()> {
        assert_eq!(search_path("".as_ref())?, "/usr/sbin:/sbin");
        assert_eq!(
            search_path("/opt/bin::.".as_ref())?,
            "/opt/bin:/usr/sbin:/sbin"
        );
        Ok(())
    }
}
