//! Builds the packages of the checkout that this tool was built from.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::toolchain::Target;
use crate::{command, home};

/// The feature that bare-metal binaries require, so that builds for the host pass them by.
const BARE_METAL: &str = "bare-metal";

/// The root of the checkout.
pub fn root() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().unwrap_or(package)
}

/// Where Cargo puts what it builds.
pub fn target_dir() -> PathBuf {
    let chosen = std::env::var_os("CARGO_TARGET_DIR").map(PathBuf::from);
    (chosen.or_else(|| Some(home::user_cache()?.join("target"))))
        .unwrap_or_else(|| root().join("target"))
}

/// `cargo SUBCOMMAND`, in the checkout.
pub fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root()).arg(subcommand);
    if home::user_cache().is_some() {
        cargo.env("CARGO_TARGET_DIR", target_dir());
    }
    // What an outer Cargo told this process about itself would look like a change to an inner one.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// A member of the workspace.
#[derive(Clone, Debug)]
pub struct Package {
    /// Its name.
    pub name: String,
    /// Its `Cargo.toml`.
    pub manifest: PathBuf,
    /// What `package.metadata.bartizan.target` says that it runs on, if not the host.
    pub target: Option<Target>,
    /// The names of its binaries.
    pub binaries: Vec<String>,
    has_bare_metal_feature: bool,
}

/// Every member of the workspace. A process asks Cargo only once.
pub fn packages() -> Result<Vec<Package>> {
    static PACKAGES: OnceLock<Vec<Package>> = OnceLock::new();
    if let Some(packages) = PACKAGES.get() {
        return Ok(packages.clone());
    }
    ensure!(
        root().join("Cargo.toml").exists(),
        "the source that this tool was built from, {}, is gone; \
         install it again, or pass prebuilt firmware with --firmware",
        root().display()
    );
    let metadata = command::output(cargo("metadata").args(["--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = items(&metadata["packages"]).map(Package::parse);
    let packages = packages.collect::<Result<_>>()?;
    Ok(PACKAGES.get_or_init(|| packages).clone())
}

/// The member called `name`.
pub fn package(name: &str) -> Result<Package> {
    let mut packages = packages()?;
    match packages.iter().position(|package| package.name == name) {
        Some(index) => Ok(packages.swap_remove(index)),
        None => {
            packages.retain(|package| !package.binaries.is_empty());
            let names: Vec<_> = packages.into_iter().map(|package| package.name).collect();
            bail!("no package {name}; choose from {}", names.join(", "))
        }
    }
}

/// The arguments that make Cargo select every package for `target`, with its bare-metal binaries.
/// Selecting them together gives their dependencies one set of features, so each is compiled once.
pub fn selection(target: Target) -> Result<Vec<String>> {
    let mut arguments = Vec::new();
    for package in packages()? {
        if package.target == Some(target) {
            arguments.push(format!("--package={}", package.name));
            if package.has_bare_metal_feature {
                arguments.push(format!("--features={}/{BARE_METAL}", package.name));
            }
        }
    }
    Ok(arguments)
}

/// Builds every binary that does not run on the host, and returns their paths.
pub fn build_all() -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for target in Target::ALL {
        paths.extend(executables(build_command(Some(target))?.arg("--bins"))?);
    }
    Ok(paths)
}

/// Builds one binary for the target that its package names, and returns its path. A process asks
/// Cargo for each binary only once.
pub fn build(package: &str, binary: &str) -> Result<PathBuf> {
    static BUILT: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(match built.entry(format!("{package}/{binary}")) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => {
            let path = self::package(package)?.build(Some(binary))?.pop();
            entry.insert(path.context("cargo built nothing")?).clone()
        }
    })
}

impl Package {
    fn parse(package: &Value) -> Result<Self> {
        let name = |item: &Value| item["name"].as_str().unwrap_or_default().to_owned();
        let target = package["metadata"]["bartizan"]["target"].as_str();
        Ok(Self {
            name: name(package),
            manifest: package["manifest_path"].as_str().unwrap_or_default().into(),
            target: (target.map(str::parse).transpose())
                .with_context(|| format!("in the manifest of {}", name(package)))?,
            binaries: items(&package["targets"])
                .filter(|target| target["kind"][0] == "bin")
                .map(name)
                .collect(),
            has_bare_metal_feature: !package["features"][BARE_METAL].is_null(),
        })
    }

    /// Builds `binary`, or all of the package's binaries, and returns their paths.
    pub fn build(&self, binary: Option<&str>) -> Result<Vec<PathBuf>> {
        let (name, binaries) = (&self.name, &self.binaries);
        ensure!(!binaries.is_empty(), "{name} has no binaries");
        let wanted: Vec<_> = (binaries.iter())
            .filter(|&known| binary.is_none_or(|binary| binary == known))
            .collect();
        ensure!(
            !wanted.is_empty(),
            "{name} has no binary {}; choose from {}",
            binary.unwrap_or_default(),
            binaries.join(", ")
        );
        let mut cargo = build_command(self.target)?;
        for binary in wanted {
            cargo.args(["--bin", binary]);
        }
        executables(&mut cargo).with_context(|| format!("cannot build {name}"))
    }
}

/// `cargo build` for `target` or the host, ready to be told which binaries.
fn build_command(target: Option<Target>) -> Result<Command> {
    let Some(target) = target else {
        // This gives dependencies the features that they have under `cargo xtask` and
        // `cargo test`, so they are not compiled a second time.
        let mut cargo = cargo("build");
        cargo.arg("--workspace");
        return Ok(cargo);
    };
    let mut cargo = target.cargo("build")?;
    cargo.arg("--profile=firmware").args(selection(target)?);
    Ok(cargo)
}

/// Runs a build, and returns the paths of its binaries.
fn executables(cargo: &mut Command) -> Result<Vec<PathBuf>> {
    cargo.arg("--message-format=json-render-diagnostics");
    let messages = command::output(cargo.stderr(Stdio::inherit()))?;
    let executable = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    Ok(messages.lines().filter_map(executable).collect())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
