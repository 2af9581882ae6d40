//! Finds a QEMU that is new enough, fetching one if it must.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bartizan_fetch::{debian, host};
use bartizan_process::command;

const PROGRAM: &str = "qemu-system-aarch64";

/// The first version whose SMMU translates at stage 2 by default. It also has the Raspberry Pi 4.
const OLDEST: (u32, u32) = (9, 2);

/// A QEMU that can run Bartizan.
#[derive(Clone, Debug)]
pub struct Qemu {
    program: PathBuf,
    /// Where its packages are unpacked, if it is not installed.
    root: Option<PathBuf>,
}

impl Qemu {
    /// The QEMU at `chosen` or `$BARTIZAN_QEMU`; or else one on the `PATH`; or else Debian's.
    pub fn find(chosen: Option<&Path>) -> Result<Self> {
        let named = std::env::var_os("BARTIZAN_QEMU").map(PathBuf::from);
        if let Some(program) = chosen.or(named.as_deref()) {
            return Self::checked(program.to_owned(), None);
        }
        Self::checked(PROGRAM.into(), None)
            .or_else(|_| {
                let root = debian::host_package("qemu-system-arm")?;
                Self::checked(root.join("usr/bin").join(PROGRAM), Some(root))
            })
            .with_context(|| {
                format!(
                    "no QEMU {}.{} or later: install one (`brew install qemu`, \
                     `dnf install qemu-system-aarch64`, `apt install qemu-system-arm`), \
                     or pass its path with --qemu",
                    OLDEST.0, OLDEST.1
                )
            })
    }

    fn checked(program: PathBuf, root: Option<PathBuf>) -> Result<Self> {
        let qemu = Self { program, root };
        let banner = command::output(qemu.command().arg("--version"))?;
        let name = qemu.program.display();
        let (major, minor) = version(&banner).with_context(|| format!("{name} is not QEMU"))?;
        ensure!(
            (major, minor) >= OLDEST,
            "{name} is QEMU {major}.{minor}; Bartizan needs {}.{} or later",
            OLDEST.0,
            OLDEST.1
        );
        Ok(qemu)
    }

    /// A command that starts this QEMU, ready for a machine's arguments.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        if let Some(root) = &self.root {
            host::use_libraries(&mut command, root);
            command.arg("-L").arg(root.join("usr/share/qemu"));
        }
        command
    }
}

/// The shell command that starts this QEMU.
impl std::fmt::Display for Qemu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let command = self.command();
        for (name, value) in command.get_envs() {
            let value = value.unwrap_or_default();
            write!(f, "env {}={} ", name.display(), value.display())?;
        }
        write!(f, "{}", self.program.display())?;
        command
            .get_args()
            .try_for_each(|argument| write!(f, " {}", argument.display()))
    }
}

fn version(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.strip_prefix("QEMU emulator version ")?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let recent = |number| version(&format!("QEMU emulator version {number}")) >= Some(OLDEST);
        assert!(recent("10.0.2 (Debian 1:10.0.2+ds-2)") && recent("9.2.0"));
        assert!(!recent("9.1.3") && !recent("7.2.19"));
    }
}
