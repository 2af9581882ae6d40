//! Where Debian's two archives are, and how one file is downloaded from them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bartizan_process::command;

const MAIN: &str = "BARTIZAN_DEBIAN_MIRROR";
const SECURITY: &str = "BARTIZAN_DEBIAN_SECURITY_MIRROR";
const KEYRING: &str = "BARTIZAN_DEBIAN_KEYRING";
const DEBIANS_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// A hundred times the size of a suite's `Release` file.
const MAX_RELEASE: u64 = 16 << 20;

/// The addresses of the archives, without a final slash.
#[derive(Debug, PartialEq, Eq)]
pub struct Mirror {
    pub main: String,
    /// Security updates are published apart, and reach the main archive months later or never.
    pub security: String,
}

impl Mirror {
    /// The mirror that the environment names, or else the one that this machine's apt uses.
    pub fn find() -> Result<Self> {
        let mut mirror = match setting(MAIN)? {
            Some(main) => Self::beside(&main),
            None => {
                let sources = apt_sources()?;
                let found = super::host_release().and_then(|name| Self::among(&sources, &name));
                found.with_context(|| {
                    format!("apt has no Debian mirror here: set {MAIN} to the address of one")
                })?
            }
        };
        if let Some(security) = setting(SECURITY)? {
            mirror.security = security;
        }
        Ok(mirror)
    }

    /// Mirrors keep `debian-security` beside `debian`. In a snapshot's address a date follows it.
    fn beside(main: &str) -> Self {
        let security = match format!("{main}/").rsplit_once("/debian/") {
            Some((before, after)) if !before.ends_with(":/") => {
                format!("{before}/debian-security/{after}")
            }
            _ => format!("{main}-security"),
        };
        Self {
            main: main.to_owned(),
            security: security.trim_end_matches('/').to_owned(),
        }
    }

    /// Picks Debian's own archives out of apt's sources. Other publishers also name suites after
    /// Debian's releases, but they do not carry its `-updates` or `-security`.
    fn among(sources: &str, release: &str) -> Option<Self> {
        let serving = |endings: &[&str]| {
            let suites = [release, "stable"].into_iter().flat_map(|name| {
                (endings.iter()).map(move |ending| format!(" {name}{ending} main"))
            });
            let mut addresses = suites
                .filter_map(|suite| sources.lines().find_map(|line| line.strip_suffix(&suite)));
            Some(addresses.next()?.trim_end_matches('/'))
        };
        let mut mirror = Self::beside(serving(&["-updates", ""])?);
        if let Some(security) = serving(&["-security"]) {
            mirror.security = security.to_owned();
        }
        Some(mirror)
    }

    /// What to do when the mirror does not answer as it should.
    pub fn remedy() -> String {
        format!("check the network, or name other mirrors in {MAIN} and {SECURITY}")
    }

    /// The code name of `suite`, such as `trixie` for `stable`, if the mirror has that suite.
    /// No signature is checked yet: the answer only says which lists to ask apt for.
    pub fn code_name(&self, suite: &str) -> Result<Option<String>> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("Release");
        if !download(&self.main, &format!("dists/{suite}/Release"), &path)? {
            return Ok(None);
        }
        let release =
            String::from_utf8_lossy(&bartizan_files::read(path, MAX_RELEASE)?).into_owned();
        let name = (release.lines()).find_map(|line| line.strip_prefix("Codename: "));
        let is_suite = |name: &&str| bartizan_pack::Series::parse(name).is_ok();
        let name = name
            .filter(is_suite)
            .with_context(|| format!("{} is not a Debian mirror: {}", self.main, Self::remedy()))?;
        Ok(Some(name.to_owned()))
    }
}

/// The keys that must have signed the mirror's lists.
pub fn keyring() -> Result<PathBuf> {
    let path = std::path::absolute(env::var_os(KEYRING).unwrap_or(DEBIANS_KEYRING.into()))?;
    ensure!(
        path.is_file(),
        "there are no signing keys in {}: install debian-archive-keyring, or name them in {KEYRING}",
        path.display()
    );
    Ok(path)
}

/// Downloads `file` with apt's own transports and proxies. False if the archive has no such file.
pub fn download(archive: &str, file: &str, to: &Path) -> Result<bool> {
    // Some servers read a bare plus sign as a space.
    let address = format!("{archive}/{}", file.replace('+', "%2b"));
    let mut helper = Command::new("/usr/lib/apt/apt-helper");
    helper.env("LC_ALL", "C");
    for option in [
        "APT::Sandbox::User=root",
        "Acquire::Retries=3",
        "Acquire::Source-Symlinks=false",
    ] {
        helper.args(["-o", option]);
    }
    let Err(error) = command::output(helper.arg("download-file").arg(address).arg(to)) else {
        return Ok(true);
    };
    // Every failure has the same exit status.
    let said = error.to_string();
    if said.contains(" 404 ") || said.contains("File not found") {
        Ok(false)
    } else {
        Err(error.context(format!("cannot download {file}: {}", Mirror::remedy())))
    }
}

fn setting(name: &str) -> Result<Option<String>> {
    let value = env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    let value = value.trim().trim_end_matches('/');
    ensure!(
        value.is_empty() || value.contains(":/") && !value.contains(char::is_whitespace),
        "{name} must be one address, such as http://mirror.example/debian"
    );
    Ok((!value.is_empty()).then(|| value.to_owned()))
}

fn apt_sources() -> Result<String> {
    // With this flag apt lists its sources even if it has never fetched from them.
    command::output(Command::new("apt-get").args([
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI) $(RELEASE) $(COMPONENT)",
    ]))
    .context("fetching needs apt")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mirror_is_debians_archives_and_no_other_source() {
        let sources = "http://vendor.example/apt/ bookworm main\n\
                       http://fixes.example/ bookworm-security main\n\
                       http://mirror.example/debian/ bookworm main\n\
                       http://mirror.example/debian/ bookworm-updates main\n";
        let mirror = Mirror::among(sources, "bookworm").unwrap();
        assert_eq!(mirror.main, "http://mirror.example/debian");
        assert_eq!(mirror.security, "http://fixes.example");
        assert_eq!(Mirror::among(sources, "trixie"), None);
    }

    #[test]
    fn a_security_archive_that_is_not_named_is_beside_the_main_one() {
        for (main, security) in [
            ("http://a/debian", "http://a/debian-security"),
            ("http://a/debian/2030", "http://a/debian-security/2030"),
            ("http://debian/proxy", "http://debian/proxy-security"),
        ] {
            let mirror = Mirror::among(&format!("{main}/ stable main"), "trixie").unwrap();
            assert_eq!(mirror.security, security);
        }
    }
}
