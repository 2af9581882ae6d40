//! Cleaning up that happens even if this process is killed.
//!
//! A cleanup guard is a shell that waits on a pipe from this process. The pipe closes when the guard
//! is dropped or when this process dies, by whatever means, and the shell then runs one command.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// Runs a command when dropped, or when this process dies.
#[derive(Debug)]
pub struct CleanupGuard(Child);

impl CleanupGuard {
    /// Arranges to run `script`, with `argument` as its `$1` and `file` as its standard output.
    pub fn new(script: &str, argument: &OsStr, file: Stdio) -> Result<Self> {
        let script = format!("trap '' HUP INT QUIT TERM TTOU; read -r _; {script}");
        let shell = Command::new("/bin/sh")
            .args(["-c", &script, "bartizan-cleanup"])
            .arg(argument)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(file)
            .stderr(Stdio::null())
            .spawn()
            .context("cannot run /bin/sh")?;
        Ok(Self(shell))
    }
}

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        // Waiting closes the pipe first. It fails only if the shell has been reaped already.
        let _ = self.0.wait();
    }
}

/// Processes and a private folder that last no longer than this value, or this process.
#[derive(Debug)]
pub struct Group {
    leader: CleanupGuard,
    folder: PathBuf,
}

impl Group {
    /// A group with no processes and an empty folder.
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("bartizan-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .context("cannot make a temporary folder")?;
        // The guard leads the process group, so the group's number cannot have been reused.
        let leader = CleanupGuard::new(
            r#"rm -rf "$1"; kill -KILL 0"#,
            folder.path().as_ref(),
            Stdio::null(),
        )?;
        let folder = folder.keep();
        Ok(Self { leader, folder })
    }

    /// A folder that only this user can enter.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Starts `command` in the group. It must not read from a terminal.
    pub fn spawn(&self, command: &mut Command) -> Result<Child> {
        command
            .process_group(self.leader.0.id().cast_signed())
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_group_takes_its_processes_and_its_folder_with_it() {
        let group = Group::new().unwrap();
        let folder = group.folder().to_owned();
        std::fs::write(folder.join("key"), "secret").unwrap();
        let mut sleeper = group.spawn(Command::new("sleep").arg("60")).unwrap();
        drop(group);
        assert_eq!(sleeper.wait().unwrap().signal(), Some(9));
        assert!(!folder.exists());
    }
}
