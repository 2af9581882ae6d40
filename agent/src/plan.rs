//! The boot plan: the file that tells the agent, as `/init`, what this system needs.
//!
//! It is text, one `KEY VALUE` to a line, and its first line is the version. Keys may repeat, and
//! their order is kept.

use std::fmt;
use std::str::FromStr;

/// Where the plan lies in the initramfs.
pub const PATH: &str = "/etc/bartizan/plan";
/// The shell command that runs in place of the console shell, if [`Plan::command_tag`] is set.
pub const COMMAND_PATH: &str = "/etc/bartizan/command";

const VERSION_LINE: &str = "version 1";

/// What init does at boot, in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Module files that the ports need. They are all that loads before the baseline.
    pub mailbox_modules: Vec<String>,
    /// Whether programs are measured.
    pub measures: bool,
    /// Expressions for the paths that no allow-list binds.
    pub excludes: Vec<String>,
    /// The monitors that watch this domain.
    pub monitors: Vec<String>,
    /// Module files for the board's devices.
    pub modules: Vec<String>,
    /// A disk's device node, which is awaited before any command runs.
    pub disk: Option<String>,
    /// Set when [`COMMAND_PATH`] is to be run: the tag of its [status line](crate::status).
    pub command_tag: Option<String>,
}

/// Why a plan was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The first line does not name a version that this agent reads.
    Version,
    /// The line with this number is not a known key followed by a value.
    Line(usize),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version => write!(f, "the first line must be `{VERSION_LINE}`"),
            Self::Line(number) => write!(f, "line {number} is not a known key and a value"),
        }
    }
}

impl std::error::Error for Error {}

impl FromStr for Plan {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut lines = text.lines().map(str::trim);
        if lines.next() != Some(VERSION_LINE) {
            return Err(Error::Version);
        }
        let mut plan = Self::default();
        for (number, line) in (2..).zip(lines).filter(|(_, line)| !line.is_empty()) {
            let (key, value) = line.split_once(' ').ok_or(Error::Line(number))?;
            let value = value.trim_start().to_owned();
            match key {
                "mailbox-module" => plan.mailbox_modules.push(value),
                "measure" => plan.measures = value == "programs",
                "exclude" => plan.excludes.push(value),
                "monitor" => plan.monitors.push(value),
                "module" => plan.modules.push(value),
                "disk" => plan.disk = Some(value),
                "command-tag" => plan.command_tag = Some(value),
                _ => return Err(Error::Line(number)),
            }
        }
        Ok(plan)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{VERSION_LINE}")?;
        if self.measures {
            writeln!(f, "measure programs")?;
        }
        for (key, values) in [
            ("mailbox-module", self.mailbox_modules.as_slice()),
            ("exclude", &self.excludes),
            ("monitor", &self.monitors),
            ("module", &self.modules),
            ("disk", self.disk.as_slice()),
            ("command-tag", self.command_tag.as_slice()),
        ] {
            for value in values {
                writeln!(f, "{key} {value}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_reads_back_in_the_order_written() {
        let plan = Plan {
            mailbox_modules: vec!["/z.ko".into(), "/a.ko".into()],
            measures: true,
            excludes: vec!["/tmp/.* x".into()],
            monitors: vec!["kernel".into()],
            modules: vec!["/with space.ko".into()],
            disk: Some("/dev/mmcblk0".into()),
            command_tag: Some("00ff".into()),
        };
        assert_eq!(plan.to_string().parse(), Ok(plan));
    }

    #[test]
    fn another_version_is_refused() {
        assert_eq!("".parse::<Plan>(), Err(Error::Version));
        assert_eq!("version 2\n".parse::<Plan>(), Err(Error::Version));
    }

    #[test]
    fn a_bad_line_is_named() {
        let misspelt = "version 1\r\n\r\nmoniter kernel\r\n";
        assert_eq!(misspelt.parse::<Plan>(), Err(Error::Line(3)));
        assert_eq!("version 1\nmonitor \n".parse::<Plan>(), Err(Error::Line(2)));
    }
}
