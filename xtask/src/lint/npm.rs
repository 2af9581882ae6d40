//! The checks that come from npm, at the versions that `xtask/npm` pins. They are kept in the cache.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use bartizan_fetch::{cache, debian, host};
use bartizan_process::command;
use bartizan_workspace as workspace;
use sha2::{Digest, Sha256};

const FOLDER: &str = "xtask/npm";
/// ESLint's configuration imports packages, so it has to be beside them.
const ESLINT_CONFIG: &str = "eslint.config.mjs";
const FILES: [&str; 3] = ["package.json", "package-lock.json", ESLINT_CONFIG];

pub fn eslint() -> Result<Command> {
    let mut eslint = tool("eslint")?;
    eslint.arg("--config").arg(packages()?.join(ESLINT_CONFIG));
    eslint.args(["--max-warnings=0", "proxy/src/admin/page/page.js"]);
    Ok(eslint)
}

pub fn typescript() -> Result<Command> {
    let mut tsc = tool("tsc")?;
    tsc.args(["--project", FOLDER]);
    Ok(tsc)
}

pub fn openapi() -> Result<Command> {
    let mut validator = tool("validate-api")?;
    validator.arg("proxy/openapi.json");
    Ok(validator)
}

fn tool(name: &str) -> Result<Command> {
    let mut tool = with_node(packages()?.join("node_modules/.bin").join(name))?;
    tool.current_dir(workspace::root());
    Ok(tool)
}

/// The folder in which the packages are installed. A change to any of the [`FILES`] makes another.
fn packages() -> Result<PathBuf> {
    let source = workspace::root().join(FOLDER);
    let mut digest = Sha256::new();
    for file in FILES {
        digest.update(
            fs::read(source.join(file)).with_context(|| format!("cannot read {FOLDER}/{file}"))?,
        );
    }
    let name = format!("npm_{}", hex::encode(&digest.finalize()[..8]));
    cache::entry(&name, |folder| {
        for file in FILES {
            fs::copy(source.join(file), folder.join(file))?;
        }
        let mut npm = with_node("npm")?;
        npm.current_dir(folder);
        npm.args(["ci", "--ignore-scripts", "--no-audit", "--no-fund"]);
        command::output(&mut npm).map(drop)
    })
}

/// A command that starts `program` with Node.js and npm on its path: this machine's, or Debian's.
fn with_node(program: impl AsRef<OsStr>) -> Result<Command> {
    if host::installed("node").is_some() && host::installed("npm").is_some() {
        return Ok(Command::new(program));
    }
    let root = debian::host_package("npm");
    let root = root.context("npm is not installed, and cannot be fetched")?;
    // Debian's Node.js aborts unless parts of itself are in /usr/share, so `host::tool` will not do.
    // The program gets a view of its own, in which they are.
    let script = r#"mount -t overlay -o "lowerdir=$0/usr/share:/usr/share" overlay /usr/share &&
        PATH=$0/usr/bin:$PATH exec "$@""#;
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", script]);
    unshare.arg(&root).arg(program);
    host::use_libraries(&mut unshare, &root);
    Ok(unshare)
}
