//! `cargo xtask toolchain`: gets a standard library for every target, with or without rustup.
//!
//! Where rustup cannot add a target, its library is compiled from the source of exactly this compiler's
//! version. That takes unstable Cargo flags, which no other module knows of: they reach later builds
//! as a [`Recipe`] in the cache.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use bartizan_fetch::{cache, debian};
use bartizan_process::{command, progress};
use bartizan_workspace::toolchain::{self, Recipe, Target};

/// Where the standard library's source lies in a sysroot.
const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub fn run() -> Result<()> {
    for target in Target::ALL {
        let Err(error) = target.standard_library() else {
            continue;
        };
        let cause = error.root_cause();
        progress(
            "Falling back",
            format_args!("to source for {}: {cause}", target.triple()),
        );
        let recipe = serde_json::to_vec_pretty(&recipe(target, &source()?)?)?;
        let path = target.recipe_path()?;
        fs::create_dir_all(bartizan_workspace::cache_dir()?)?;
        bartizan_files::replace(&path, recipe, bartizan_files::SHARED)
            .with_context(|| format!("cannot write {}", path.display()))?;
        progress("Wrote", path.display());
    }
    Ok(())
}

fn recipe(target: Target, source: &Path) -> Result<Recipe> {
    let folder = source.to_str().context("the source needs a UTF-8 path")?;
    let mut recipe = Recipe {
        environment: BTreeMap::from([
            ("RUSTC_BOOTSTRAP".into(), "1".into()),
            ("__CARGO_TESTS_ONLY_SRC_ROOT".into(), folder.into()),
        ]),
        arguments: Vec::new(),
        flags: vec![toolchain::renamed(source, "/rust-src")],
    };
    if target == Target::Linux {
        recipe.arguments.push("-Zbuild-std=std,panic_abort".into());
        recipe.arguments.push("-Zbuild-std-features=".into());
        recipe.flags.extend(musl_flags()?);
    } else {
        recipe.arguments.push("-Zbuild-std=core,alloc".into());
    }
    Ok(recipe)
}

/// The library's source: the toolchain's own, or else conda-forge's.
fn source() -> Result<PathBuf> {
    let installed = toolchain::sysroot()?.join(LIBRARY);
    if installed.is_dir() {
        return Ok(installed);
    }
    let version = toolchain::version()?;
    let prefix = cache::entry(&format!("rust-src_{version}"), |into| {
        fetch_source(&version, into)
    })
    .context("no source of the standard library: install your distribution's rust-src")?;
    Ok(prefix.join("env").join(LIBRARY))
}

fn fetch_source(version: &str, into: &Path) -> Result<()> {
    progress("Fetching", "rust-src from conda-forge");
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
