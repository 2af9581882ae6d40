//! Fetches and unpacks Debian packages, without root and without changing the system.
//!
//! `apt-get` does the downloading, and so the checking of signatures, with its state in the cache.
//! The mirror is the one that this machine already uses.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cache, command, progress};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The release that guests' packages come from, whatever the host runs.
const GUEST_RELEASE: &str = "bookworm";

/// Where a guest's package comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    /// Debian 12, with its `non-free-firmware`.
    Stable,
    /// Debian 12's backports.
    Backports,
}

impl Suite {
    fn name(self, release: &str) -> String {
        match self {
            Self::Stable => release.to_owned(),
            Self::Backports => format!("{release}-backports"),
        }
    }
}

/// The folder that holds the files of the arm64 package `name`, without its dependencies.
pub fn package(suite: Suite, name: &str) -> Result<PathBuf> {
    guest_files(suite, name, |apt, into| apt.unpack(name, into))
}

/// As [`package`], with everything that it depends on: a root from which its programs can run.
pub fn package_with_dependencies(suite: Suite, name: &str) -> Result<PathBuf> {
    guest_files(suite, &format!("{name}+dependencies"), |apt, into| {
        apt.unpack_with_dependencies(&[name], into)
    })
}

/// Unpacks a whole arm64 system in `into`: Debian's essential packages, `names`, and what they depend
/// on. No package's own scripts are run.
pub fn system(names: &[&str], into: &Path) -> Result<()> {
    let apt = Apt::open(GUEST_RELEASE, Suite::Stable, Machine::Guest)?;
    apt.unpack_with_dependencies(&[&["?essential"], names].concat(), into)
}

/// As [`package`], for the package that the metapackage `name` stands for at present.
pub fn metapackage(suite: Suite, name: &str) -> Result<PathBuf> {
    guest_files(suite, name, |apt, into| {
        apt.unpack(&apt.first_dependency(name)?, into)
    })
}

fn guest_files(
    suite: Suite,
    name: &str,
    fill: impl FnOnce(&Apt, &Path) -> Result<()>,
) -> Result<PathBuf> {
    let origin = suite.name(GUEST_RELEASE);
    cache::entry(&format!("{name}_{origin}_arm64"), |into| {
        progress("Fetching", format_args!("{name} (Debian {origin}, arm64)"));
        fill(&Apt::open(GUEST_RELEASE, suite, Machine::Guest)?, into)
    })
    .with_context(|| format!("cannot fetch Debian's {name}"))
}

/// The folder that holds `name` for this machine, with the dependencies that the machine lacks.
/// It comes from backports on Debian 12, and from the machine's own release after that.
pub fn host_package(name: &str) -> Result<PathBuf> {
    let release = host_release().context("this machine does not run Debian")?;
    let suite = match release.as_str() {
        GUEST_RELEASE => Suite::Backports,
        _ => Suite::Stable,
    };
    let origin = suite.name(&release);
    cache::entry(&format!("{name}_{origin}_host"), |into| {
        progress("Fetching", format_args!("{name} (Debian {origin})"));
        Apt::open(&release, suite, Machine::Host)?.unpack_with_dependencies(&[name], into)
    })
}

/// What packages are fetched for.
#[derive(Clone, Copy)]
enum Machine {
    /// An arm64 system with nothing installed.
    Guest,
    /// This system, with what it has installed.
    Host,
}

/// A private apt state with fresh lists, locked for as long as this lives.
struct Apt {
    folder: PathBuf,
    _lock: File,
}

impl Apt {
    fn open(release: &str, suite: Suite, machine: Machine) -> Result<Self> {
        let mirror = mirror()?;
        ensure!(
            Path::new(KEYRING).exists(),
            "Debian's signing keys are missing: install debian-archive-keyring"
        );
        let (name, machine) = match machine {
            Machine::Guest => (
                "apt-arm64",
                r#"APT::Architecture "arm64";
                   #clear APT::Architectures;
                   APT::Architectures { "arm64"; }; Dir::State::status "/dev/null";"#,
            ),
            Machine::Host => ("apt-host", ""),
        };
        let apt = Self {
            _lock: cache::lock(name)?,
            folder: cache::root()?.join(name),
        };
        for part in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(apt.folder.join(part))?;
        }
        let sources = [Suite::Stable, suite].map(|suite| {
            let suite = suite.name(release);
            format!("deb [signed-by={KEYRING}] {mirror} {suite} main non-free-firmware\n")
        });
        let count = if suite == Suite::Stable { 1 } else { 2 };
        fs::write(apt.folder.join("sources.list"), sources[..count].concat())?;
        let (folder, suite) = (apt.folder.display(), suite.name(release));
        // This is read after the system's configuration, so it keeps proxies and drops hooks.
        let configuration = format!(
            r#"{machine}
            Dir::Etc::SourceList "{folder}/sources.list"; Dir::Etc::SourceParts "{folder}/empty";
            Dir::Etc::Preferences "/dev/null"; Dir::Etc::PreferencesParts "{folder}/empty";
            Dir::State::Lists "{folder}/lists"; Dir::State::extended_states "{folder}/states";
            Dir::Cache "{folder}"; Dir::Cache::archives "{folder}/archives"; Dir::Log "{folder}";
            APT::Default-Release "{suite}"; APT::Install-Recommends "false";
            APT::Get::List-Cleanup "false"; APT::Sandbox::User "root"; Debug::NoLocking "true";
            Acquire::Languages "none"; Acquire::Retries "3";
            #clear Acquire::IndexTargets::deb::DEP-11;
            #clear APT::Update;
            #clear DPkg;
            "#
        );
        fs::write(apt.folder.join("apt.conf"), configuration)?;
        command::output(apt.tool("apt-get").args(["update", "--error-on=any"]))?;
        Ok(apt)
    }

    fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C");
        command.current_dir(self.folder.join("archives"));
        command.arg("-c").arg(self.folder.join("apt.conf"));
        command
    }

    fn first_dependency(&self, name: &str) -> Result<String> {
        let listing = command::output(self.tool("apt-cache").args(["depends", name]))?;
        let mut lines = listing.lines();
        let found = lines.find_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(found
            .with_context(|| format!("{name} depends on nothing"))?
            .to_owned())
    }

    fn unpack(&self, name: &str, into: &Path) -> Result<()> {
        self.download(&["download", name], into)
    }

    fn unpack_with_dependencies(&self, names: &[&str], into: &Path) -> Result<()> {
        let install = ["install", "--download-only", "--reinstall", "--yes"];
        self.download(&[&install, names].concat(), into)
    }

    fn download(&self, arguments: &[&str], into: &Path) -> Result<()> {
        for stale in self.archives()? {
            fs::remove_file(stale)?;
        }
        command::shown(self.tool("apt-get").args(arguments))?;
        for archive in self.archives()? {
            command::output(Command::new("dpkg-deb").arg("-x").arg(&archive).arg(into))?;
            fs::remove_file(archive)?;
        }
        Ok(())
    }

    fn archives(&self) -> Result<Vec<PathBuf>> {
        let mut archives = Vec::new();
        for entry in fs::read_dir(self.folder.join("archives"))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "deb") {
                archives.push(path);
            }
        }
        Ok(archives)
    }
}

/// The code name of the Debian release that this machine runs.
fn host_release() -> Option<String> {
    let description = fs::read_to_string("/etc/os-release").ok()?;
    let field = |key| description.lines().find_map(|line| line.strip_prefix(key));
    field("ID=").filter(|&id| id == "debian")?;
    field("VERSION_CODENAME=").map(str::to_owned)
}

fn mirror() -> Result<String> {
    // With this flag apt lists its sources even if it has never fetched from them.
    let sources = command::output(Command::new("apt-get").args([
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI) $(RELEASE) $(COMPONENT)",
    ]))
    .context("fetching needs apt")?;
    std::env::var("BARTIZAN_DEBIAN_MIRROR")
        .ok()
        .or_else(|| pick_mirror(&sources, &host_release()?).map(str::to_owned))
        .context("apt has no Debian mirror here: set BARTIZAN_DEBIAN_MIRROR to the address of one")
}

/// Picks Debian's own archive out of apt's sources. Other publishers also name suites after
/// Debian's releases, but they do not carry its `-updates`.
fn pick_mirror<'a>(sources: &'a str, release: &str) -> Option<&'a str> {
    let serving = |suite: &str| {
        let ending = format!(" {suite} main");
        sources.lines().find_map(|line| line.strip_suffix(&ending))
    };
    [release, "stable"]
        .into_iter()
        .find_map(|suite| serving(&format!("{suite}-updates")).or_else(|| serving(suite)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mirror_is_debians_archive_and_no_other_source() {
        let sources = "http://vendor.example/apt/ bookworm main\n\
                       http://mirror.example/security/ bookworm-security main\n\
                       http://mirror.example/debian/ bookworm main\n\
                       http://mirror.example/debian/ bookworm-updates main\n";
        let mirror = pick_mirror(sources, "bookworm");
        assert_eq!(mirror, Some("http://mirror.example/debian/"));
        assert_eq!(pick_mirror(sources, "trixie"), None);
    }
}
