//! Asks apt what a suite has. apt keeps its state in the cache, and checks the lists' signatures.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bartizan_process::{command, progress};

use super::Package;
use super::mirror::{self, Mirror};
use crate::cache;

/// What packages are fetched for.
#[derive(Clone, Copy)]
pub enum Destination {
    /// An arm64 system with nothing installed.
    Guest,
    /// Likewise, but only from `non-free-firmware`, whose lists are a thousandth of the size.
    BootLoader,
    /// This system, with what it has installed.
    Host { backports: bool },
}

/// A package as a suite lists it.
#[derive(Clone)]
pub struct Listed {
    pub package: Package,
    /// The names of the packages that it depends on. Of alternatives, only the first.
    pub depends: Vec<String>,
}

/// A private apt state with fresh lists, locked for as long as this lives.
pub struct Apt {
    suite: String,
    folder: PathBuf,
    _lock: File,
}

impl Apt {
    /// Brings the lists of `suite` up to date, with those of its updates and security fixes.
    pub fn open(suite: &str, destination: Destination) -> Result<Self> {
        let mirror = Mirror::find()?;
        let keyring = mirror::keyring()?;
        let mut sources = vec![(&mirror.main, suite.to_owned())];
        // Backports and unstable take their fixes directly.
        if suite != "sid" && !suite.ends_with("-backports") {
            sources.push((&mirror.main, format!("{suite}-updates")));
            sources.push((&mirror.security, format!("{suite}-security")));
        }
        // No default release is named otherwise, since it would outrank its own security fixes.
        let mut preferred = String::new();
        if let Destination::Host { backports: true } = destination {
            preferred = format!("{suite}-backports");
            sources.push((&mirror.main, preferred.clone()));
        }
        let arm64 = r#"APT::Architecture "arm64";
                       #clear APT::Architectures;
                       APT::Architectures { "arm64"; }; Dir::State::status "/dev/null";"#;
        let (name, architecture, main) = match destination {
            Destination::Guest => (format!("apt-{suite}-arm64"), arm64, "main "),
            Destination::BootLoader => (format!("apt-{suite}-firmware"), arm64, ""),
            Destination::Host { .. } => (format!("apt-{suite}-host"), "", "main "),
        };
        let apt = Self {
            suite: suite.to_owned(),
            _lock: cache::lock(&name)?,
            folder: bartizan_workspace::cache_dir()?.join(name),
        };
        for part in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(apt.folder.join(part))?;
        }
        let keyring = keyring.display();
        let sources = sources.iter().map(|(archive, suite)| {
            format!("deb [signed-by={keyring}] {archive} {suite} {main}non-free-firmware\n")
        });
        fs::write(apt.folder.join("sources.list"), String::from_iter(sources))?;
        let folder = apt.folder.display();
        // This is read after the system's configuration, so it keeps proxies and drops hooks.
        let configuration = format!(
            r#"{architecture}
            Dir::Etc::SourceList "{folder}/sources.list"; Dir::Etc::SourceParts "{folder}/empty";
            Dir::Etc::Preferences "/dev/null"; Dir::Etc::PreferencesParts "{folder}/empty";
            Dir::State::Lists "{folder}/lists"; Dir::State::extended_states "{folder}/states";
            Dir::Cache "{folder}"; Dir::Cache::archives "{folder}/archives"; Dir::Log "{folder}";
            Dir::Cache::pkgcache "pkgcache.bin"; Dir::Cache::srcpkgcache "";
            APT::Default-Release "{preferred}"; APT::Install-Recommends "false";
            APT::Sandbox::User "root"; Debug::NoLocking "true";
            Acquire::AllowInsecureRepositories "false"; Acquire::AllowReleaseInfoChange "true";
            Acquire::Languages "none"; Acquire::Retries "3";
            #clear Acquire::IndexTargets::deb::DEP-11;
            #clear APT::Update;
            #clear DPkg;
            "#
        );
        fs::write(apt.folder.join("apt.conf"), configuration)?;
        progress("Updating", format_args!("the lists of Debian {suite}"));
        command::output(apt.tool("apt-get").args(["update", "--error-on=any"])).with_context(
            || {
                format!(
                    "cannot get the lists of Debian {suite}: {}",
                    Mirror::remedy()
                )
            },
        )?;
        Ok(apt)
    }

    fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C");
        command.arg("-c").arg(self.folder.join("apt.conf"));
        command
    }

    /// Every version of each package whose name starts with `prefix`.
    pub fn starting_with(&self, prefix: &str) -> Result<Vec<Listed>> {
        let names = command::output(self.tool("apt-cache").args(["pkgnames", prefix]))?;
        self.show(&Vec::from_iter(names.lines()))
    }

    /// The version of `name` that apt would install.
    pub fn candidate(&self, name: &str) -> Result<Package> {
        let found = self.show(&["--no-all-versions", name])?.pop();
        let found = found.with_context(|| format!("Debian {} has no {name}", self.suite))?;
        Ok(found.package)
    }

    /// What apt would download to install `names`. The first of them comes first.
    pub fn with_dependencies(&self, names: &[&str]) -> Result<Vec<Package>> {
        let mut install = self.tool("apt-get");
        install.args(["install", "--simulate", "--reinstall", "--yes"]);
        let plan = install.args(names).output().context("cannot run apt-get")?;
        let said = String::from_utf8_lossy(&plan.stdout);
        // apt explains a conflict on its standard output.
        ensure!(
            plan.status.success(),
            "apt cannot resolve {} in Debian {}; if the mirror is behind what this machine has \
             installed, name another in BARTIZAN_DEBIAN_MIRROR\n{said}{}",
            names.join(", "),
            self.suite,
            String::from_utf8_lossy(&plan.stderr).trim_end()
        );
        // A step reads `Inst NAME [OLD] (VERSION ORIGIN [ARCHITECTURE])`.
        let steps = said.lines().filter_map(|line| {
            let (name, rest) = line.strip_prefix("Inst ")?.split_once(' ')?;
            let (version, _) = rest.split_once('(')?.1.split_once(' ')?;
            Some(format!("{name}={version}"))
        });
        let listed = self.show(&Vec::from_iter(steps))?;
        let mut packages = Vec::from_iter(listed.into_iter().map(|listed| listed.package));
        packages.sort_by_key(|package| (package.name != names[0], package.name.clone()));
        packages.dedup();
        Ok(packages)
    }

    fn show(&self, names: &[impl AsRef<OsStr>]) -> Result<Vec<Listed>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let records = command::output(self.tool("apt-cache").arg("show").args(names))?;
        let records = records.split("\n\n").filter(|text| !text.trim().is_empty());
        records.map(listed).collect()
    }
}

fn listed(record: &str) -> Result<Listed> {
    let optional = |name: &str| {
        let mut lines = record.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    };
    let field = |name| {
        let value = optional(name).map(str::to_owned);
        value.with_context(|| format!("apt lists a package without its {name}:\n{record}"))
    };
    let package = Package {
        name: field("Package")?,
        version: field("Version")?,
        file: field("Filename")?,
        sha256: field("SHA256")?,
    };
    package.check()?;
    let depends = optional("Depends").unwrap_or_default().split(',');
    let depends = depends.filter_map(|clause| clause.split_whitespace().next());
    Ok(Listed {
        package,
        depends: depends.map(str::to_owned).collect(),
    })
}
