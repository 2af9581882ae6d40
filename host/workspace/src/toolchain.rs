//! Gets Cargo to build for AArch64, with the flags that the firmware needs.
//!
//! A target's standard library is the installed one, or else one that rustup adds. On a machine that
//! can have neither, `cargo xtask toolchain` leaves a [`Recipe`] in the cache.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use bartizan_process::{command, progress};
use serde::{Deserialize, Serialize};

use crate::places;

/// Far more than a recipe takes.
const MAX_RECIPE: u64 = 1 << 20;

/// What a build needs besides, for a target whose standard library is not installed.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// Variables for Cargo.
    pub environment: BTreeMap<String, String>,
    /// Arguments for Cargo.
    pub arguments: Vec<String>,
    /// Flags for the compiler.
    pub flags: Vec<String>,
}

/// Something other than the host that a package runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Bare metal, never touching the FP/SIMD registers.
    SoftFloat,
    /// Bare metal, and never on Device memory.
    BareMetal,
    /// Likewise, on a CPU with the AES and SHA-2 instructions.
    Crypto,
    /// A statically linked program in a Linux guest.
    Linux,
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "aarch64-unknown-none-softfloat" => Ok(Self::SoftFloat),
            "aarch64-unknown-none" => Ok(Self::BareMetal),
            "aarch64-unknown-none+crypto" => Ok(Self::Crypto),
            "linux" => Ok(Self::Linux),
            _ => bail!("unknown target {name}"),
        }
    }
}

impl Target {
    /// Every target.
    pub const ALL: [Self; 4] = [Self::SoftFloat, Self::BareMetal, Self::Crypto, Self::Linux];

    /// The compiler's name for it.
    pub fn triple(self) -> &'static str {
        match self {
            Self::SoftFloat => "aarch64-unknown-none-softfloat",
            Self::BareMetal | Self::Crypto => "aarch64-unknown-none",
            Self::Linux => "aarch64-unknown-linux-musl",
        }
    }

    /// `cargo SUBCOMMAND` for this target, whose standard library is installed if need be.
    pub fn cargo(self, subcommand: &str) -> Result<Command> {
        let mut cargo = places::cargo(subcommand);
        cargo.args(["--target", self.triple()]);
        let mut flags = vec!["-Clinker=rust-lld".to_owned()];
        if matches!(self, Self::BareMetal | Self::Crypto) && subcommand != "clippy" {
            // Without unaligned loads the ciphers go byte by byte, at twice the cost. The compiler
            // warns that it may rename that feature. Clippy goes without, so no other warning is lost.
            flags.push("-Ctarget-feature=-strict-align".to_owned());
            flags.push("--allow=warnings".to_owned());
        }
        if self == Self::Crypto {
            flags.push("-Ctarget-feature=+aes,+sha2".to_owned());
            // It shares its triple with other flags, and each would undo the other's build.
            cargo
                .arg("--target-dir")
                .arg(places::target_dir().join("crypto"));
        } else if self != Self::Linux {
            // The Raspberry Pi 4 has no cryptographic instructions, so other firmware has none.
            let crates = ["aes", "polyval", "sha2"];
            flags.extend(crates.map(|name| format!(r#"--cfg={name}_backend="soft""#)));
        }
        // No absolute path reaches the firmware, so that it has the same bytes wherever it is built.
        let cargo_home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
        let cargo_home = cargo_home.or_else(|| Some(std::env::home_dir()?.join(".cargo")));
        flags.extend(cargo_home.map(|home| renamed(&home, "/cargo")));
        flags.push(renamed(places::root(), "."));
        flags.push(renamed(&places::target_dir(), "./target"));
        let recipe = self.standard_library()?;
        cargo.envs(recipe.environment).args(recipe.arguments);
        flags.extend(recipe.flags);
        // This also keeps flags meant for the host, such as its CPU, out of the firmware.
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        Ok(cargo)
    }

    /// Where its recipe is kept. A standard library suits only one version of the compiler.
    pub fn recipe_path(self) -> Result<PathBuf> {
        let name = format!("std_{}_{}.json", version()?, self.triple());
        Ok(places::cache_dir()?.join(name))
    }

    /// Makes sure that a build will find a standard library, and returns what it needs for that.
    pub fn standard_library(self) -> Result<Recipe> {
        let triple = self.triple();
        let libraries = sysroot()?.join("lib/rustlib");
        // Another process may be half way through installing it.
        let lock = File::open(&libraries).and_then(|folder| folder.lock().map(|()| folder));
        let _lock = lock.with_context(|| format!("cannot lock {}", libraries.display()))?;
        if libraries.join(triple).is_dir() {
            return Ok(Recipe::default());
        }
        let path = self.recipe_path()?;
        if path.exists() {
            let read = || {
                anyhow::Ok(serde_json::from_slice(&bartizan_files::read(
                    &path, MAX_RECIPE,
                )?)?)
            };
            return read().with_context(|| format!("cannot use {}", path.display()));
        }

        progress("Installing", format_args!("{triple} with rustup"));
        let install = || {
            let mut rustup = Command::new("rustup");
            rustup.current_dir(places::root());
            command::output(rustup.args(["target", "add", triple]))?;
            ensure!(
                libraries.join(triple).is_dir(),
                "this compiler is not rustup's"
            );
            Ok(Recipe::default())
        };
        install().with_context(|| {
            format!(
                "no standard library for {triple}: run `rustup target add {triple}`, \
                 or `cargo xtask toolchain` in {} to build one from source",
                places::root().display()
            )
        })
    }
}

/// The folder of the compiler's own libraries.
pub fn sysroot() -> Result<PathBuf> {
    rustc("--print=sysroot").map(PathBuf::from)
}

/// The compiler's version, such as `1.95.0`.
pub fn version() -> Result<String> {
    let banner = rustc("--version")?;
    let version = banner.split(' ').nth(1).context("rustc has no version")?;
    Ok(version.to_owned())
}

/// The flag that has the compiler call `folder` by another `name`. The last that fits is used.
pub fn renamed(folder: &Path, name: &str) -> String {
    format!("--remap-path-prefix={}={name}", folder.display())
}

fn rustc(argument: &str) -> Result<String> {
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    let output = command::output(rustc.current_dir(places::root()).arg(argument))?;
    Ok(output.trim().to_owned())
}
