//! The workspace's packages as Cargo describes them, and the building of their binaries.
//!
//! A package that does not run on the host names its [`Target`] in its manifest, under
//! `package.metadata.bartizan.target`. A process asks Cargo for each thing only once.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use bartizan_process::command;
use cargo_metadata::{Message, Metadata, MetadataCommand};

use crate::places::{cargo, root};
use crate::toolchain::Target;

/// The feature that bare-metal binaries require, so that builds for the host pass them by.
const BARE_METAL: &str = "bare-metal";

/// A member of the workspace.
#[derive(Clone, Debug)]
pub struct Package {
    /// Its name.
    pub name: String,
    /// Its `Cargo.toml`.
    pub manifest: PathBuf,
    /// What it runs on, if not the host.
    pub target: Option<Target>,
    /// The names of its binaries.
    pub binaries: Vec<String>,
    has_bare_metal_feature: bool,
}

/// Cargo's description of the workspace's members.
pub fn metadata() -> Result<&'static Metadata> {
    static METADATA: OnceLock<Metadata> = OnceLock::new();
    if let Some(metadata) = METADATA.get() {
        return Ok(metadata);
    }
    ensure!(
        root().join("Cargo.toml").exists(),
        "the source that this tool was built from, {}, is gone; \
         install it again, or pass prebuilt firmware with --firmware",
        root().display()
    );
    let json = command::output(cargo("metadata").args(["--no-deps", "--format-version=1"]))?;
    let metadata = MetadataCommand::parse(json)?;
    Ok(METADATA.get_or_init(|| metadata))
}

/// Every member of the workspace.
pub fn packages() -> Result<Vec<Package>> {
    metadata()?.packages.iter().map(Package::new).collect()
}

/// The member called `name`.
pub fn package(name: &str) -> Result<Package> {
    let mut choices = Vec::new();
    for package in packages()? {
        if package.name == name {
            return Ok(package);
        }
        if !package.binaries.is_empty() {
            choices.push(package.name);
        }
    }
    bail!("no package {name}; choose from {}", choices.join(", "))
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

/// Builds one binary for the target that its package names, and returns its path.
pub fn build(package: &str, binary: &str) -> Result<PathBuf> {
    static BUILT: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    let key = format!("{package}/{binary}");
    if let Some(path) = built.get(&key) {
        return Ok(path.clone());
    }
    let path = self::package(package)?.build(Some(binary))?.pop();
    let path = path.context("cargo built nothing")?;
    built.insert(key, path.clone());
    Ok(path)
}

/// Builds QEMU's plugin for paging profiles, and returns its path.
pub fn build_tracer(is_optimised: bool) -> Result<PathBuf> {
    let mut cargo = cargo("build");
    cargo.args([
        "--package=bartizan-tracer",
        "--message-format=json-render-diagnostics",
    ]);
    cargo.args(is_optimised.then_some("--release"));
    let messages = command::output(cargo.stderr(Stdio::inherit()))?;
    let mut files = Vec::new();
    for message in Message::parse_stream(messages.as_bytes()) {
        if let Message::CompilerArtifact(artifact) = message? {
            files = artifact.filenames;
        }
    }
    Ok(files.first().context("cargo built no plugin")?.into())
}

impl Package {
    fn new(package: &cargo_metadata::Package) -> Result<Self> {
        let target = package.metadata["bartizan"]["target"].as_str();
        let target = target.map(str::parse).transpose();
        let binaries = package.targets.iter().filter(|target| target.is_bin());
        Ok(Self {
            name: package.name.to_string(),
            manifest: package.manifest_path.clone().into(),
            target: target.with_context(|| format!("in the manifest of {}", package.name))?,
            binaries: binaries.map(|binary| binary.name.clone()).collect(),
            has_bare_metal_feature: package.features.contains_key(BARE_METAL),
        })
    }

    /// Builds `binary`, or all of the package's binaries, and returns their paths.
    pub fn build(&self, binary: Option<&str>) -> Result<Vec<PathBuf>> {
        let Self { name, binaries, .. } = self;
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
    let mut paths = Vec::new();
    for message in Message::parse_stream(messages.as_bytes()) {
        if let Message::CompilerArtifact(artifact) = message? {
            paths.extend(artifact.executable.map(PathBuf::from));
        }
    }
    Ok(paths)
}
