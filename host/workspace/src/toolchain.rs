//! Gets Cargo to build for AArch64 with whatever this machine has.
//!
//! A target's standard library is the installed one, or else one that rustup adds. Failing both,
//! it is compiled from the source of exactly this compiler's version. That route alone uses
//! unstable Cargo flags, and nothing outside this module knows of it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::debian;
use crate::{cache, command, progress, workspace};

/// Where the standard library's source lies in a sysroot.
const LIBRARY: &str = "lib/rustlib/src/rust/library";

/// Something other than the host that a package runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Bare metal, never touching the FP/SIMD registers.
    SoftFloat,
    /// Bare metal.
    BareMetal,
    /// Bare metal, on a CPU with the AES and SHA-2 instructions, and never on Device memory.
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

    /// `cargo SUBCOMMAND` for this target, with what it needs fetched.
    pub fn cargo(self, subcommand: &str) -> Result<Command> {
        let mut cargo = workspace::cargo(subcommand);
        cargo.args(["--target", self.triple()]);
        let mut flags = vec!["-Clinker=rust-lld".to_owned()];
        if self == Self::Crypto {
            // Without unaligned loads AES-GCM goes byte by byte, at twice the cost. The compiler
            // warns that it may rename that feature. The same source is also built without it,
            // so no other warning is lost.
            flags.push("-Ctarget-feature=+aes,+sha2,-strict-align".to_owned());
            flags.push("--allow=warnings".to_owned());
            // It shares its triple with other flags, and each would undo the other's build.
            cargo
                .arg("--target-dir")
                .arg(workspace::target_dir().join("crypto"));
        } else if self != Self::Linux {
            // The Raspberry Pi 4 has no cryptographic instructions, so other firmware has none.
            let crates = ["aes", "polyval", "sha2"];
            flags.extend(crates.map(|name| format!(r#"--cfg={name}_backend="soft""#)));
        }
        // No absolute path reaches the firmware, so that it has the same bytes wherever it is built.
        let cargo_home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
        let cargo_home = cargo_home.or_else(|| Some(std::env::home_dir()?.join(".cargo")));
        flags.extend(cargo_home.map(|home| renamed(&home, "/cargo")));
        flags.push(renamed(workspace::root(), "."));
        flags.push(renamed(&workspace::target_dir(), "./target"));
        if let Some(source) = self.library_source()? {
            flags.push(renamed(&source, "/rust-src"));
            cargo.env("RUSTC_BOOTSTRAP", "1");
            cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
            if self == Self::Linux {
                cargo.args(["-Zbuild-std=std,panic_abort", "-Zbuild-std-features="]);
                flags.extend(musl_flags()?);
            } else {
                cargo.arg("-Zbuild-std=core,alloc");
            }
        }
        // This also keeps flags meant for the host, such as its CPU, out of the firmware.
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        Ok(cargo)
    }

    /// The source to build the standard library from, unless a built one can be had.
    fn library_source(self) -> Result<Option<PathBuf>> {
        let triple = self.triple();
        let sysroot = PathBuf::from(rustc("--print=sysroot")?);
        let installed = || sysroot.join("lib/rustlib").join(triple).is_dir();
        let _lock = cache::lock("toolchain")?;
        if installed() {
            return Ok(None);
        }
        let banner = rustc("--version")?;
        let version = banner.split(' ').nth(1).context("rustc has no version")?;
        let entry = format!("rust-src_{version}");
        if let Some(prefix) = cache::existing(&entry)? {
            return Ok(Some(prefix.join("env").join(LIBRARY)));
        }

        progress("Installing", format_args!("{triple} with rustup"));
        let mut rustup = Command::new("rustup");
        rustup.current_dir(workspace::root());
        if command::output(rustup.args(["target", "add", triple])).is_ok() && installed() {
            return Ok(None);
        }
        if sysroot.join(LIBRARY).is_dir() {
            return Ok(Some(sysroot.join(LIBRARY)));
        }
        progress("Fetching", "rust-src from conda-forge, as rustup failed");
        let prefix =
            cache::entry(&entry, |into| fetch_source(version, into)).with_context(|| {
                format!(
                    "no standard library for {triple}: run `rustup target add {triple}`, \
                 or install your distribution's rust-src"
                )
            })?;
        Ok(Some(prefix.join("env").join(LIBRARY)))
    }
}

/// The flag that has the compiler call `folder` by another `name`. The last that fits is used.
fn renamed(folder: &Path, name: &str) -> String {
    format!("--remap-path-prefix={}={name}", folder.display())
}

fn rustc(argument: &str) -> Result<String> {
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    let output = command::output(rustc.current_dir(workspace::root()).arg(argument))?;
    Ok(output.trim().to_owned())
}

fn fetch_source(version: &str, into: &Path) -> Result<()> {
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--no-deps", "--channel=conda-forge"]);
    micromamba.arg("--root-prefix").arg(into.join("mamba"));
    micromamba.arg("--prefix").arg(into.join("env"));
    command::output(micromamba.arg(format!("rust-src=={version}"))).map(drop)
}

/// Links with Debian's musl and unwinder, in place of the copies that come with rustup's target.
fn musl_flags() -> Result<Vec<String>> {
    let musl = debian::library("musl-dev")?.join("usr/lib/aarch64-linux-musl");
    let unwinder = debian::library("libunwind-14-dev")?.join("usr/lib/llvm-14/lib");
    let mut flags = vec!["-Clink-self-contained=no".to_owned()];
    flags.extend([&musl, &unwinder].map(|folder| format!("-Lnative={}", folder.display())));
    // The unwinder was built for glibc, and wants one function that musl lacks, to print its own
    // diagnostics. This one takes the same first argument and prints nothing.
    flags.push("-Clink-arg=--defsym=__fprintf_chk=fflush".to_owned());
    let start_up = ["crt1.o", "crti.o", "crtn.o"];
    flags.extend(start_up.map(|file| format!("-Clink-arg={}", musl.join(file).display())));
    Ok(flags)
}
