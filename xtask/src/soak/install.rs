//! Each way to install the tool runs the sample system, from an empty folder and with a new cache.
//!
//! `cargo install --git` takes the last commit, and builds its firmware in another place.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bartizan_harness::LONG_PROXY_TIMEOUTS;
use bartizan_process::{command, progress};
use bartizan_workspace as workspace;

use crate::dist;

pub fn run(rounds: u32) -> Result<()> {
    (0..rounds).try_for_each(|_| round())
}

fn round() -> Result<()> {
    let home = tempfile::tempdir()?;
    let [archive, cargo] = ["archive", "cargo"].map(|name| home.path().join(name));
    fs::create_dir(&archive)?;
    let mut tar = Command::new("tar");
    tar.arg("-xf")
        .arg(dist::build()?)
        .arg("--strip-components=1");
    command::output(tar.arg("-C").arg(&archive))?;
    let from_archive = try_out(&archive, home.path(), false).context("from the archive")?;

    let mut kits = workspace::cargo("test");
    kits.args(["--test", "tool", "kit::", "--", "--include-ignored"]);
    command::shown(kits.env("BARTIZAN_TEST_ARCHIVE", &archive))?;

    let url = format!("file://{}", workspace::root().display());
    let mut install = workspace::cargo("install");
    install
        .args(["--locked", "--debug", "--git", &url, "bartizan", "--root"])
        .arg(&cargo);
    command::shown(
        install
            .arg("--target-dir")
            .arg(home.path().join("cache/bartizan/target")),
    )?;
    let from_cargo = try_out(&cargo, home.path(), true).context("after `cargo install`")?;
    ensure!(
        from_archive == from_cargo,
        "the two builds pack different images"
    );
    Ok(())
}

/// Runs the sample system with the tool in `prefix`, and returns the image that it packs of it.
fn try_out(prefix: &Path, home: &Path, may_build: bool) -> Result<Vec<u8>> {
    progress("Trying", prefix.display());
    let folder = tempfile::tempdir_in(home)?;
    let tool = || {
        let mut tool = Command::new(prefix.join("bin/bartizan"));
        tool.current_dir(&folder)
            .env("XDG_CACHE_HOME", home.join("cache"));
        tool.env_remove("BARTIZAN_CACHE")
            .env_remove("CARGO_TARGET_DIR");
        tool.envs((!may_build).then_some(("CARGO", "/bin/false")));
        tool
    };
    let script = "ping -c 1 -w 60 10.0.2.2 >/dev/null && nproc";
    let said = command::output(
        tool()
            .args(["run", "--exec", script])
            .args(LONG_PROXY_TIMEOUTS),
    )?;
    ensure!(said == "2\n", "Linux said {said:?}");
    ensure!(fs::read_dir(&folder)?.count() == 0, "it left files behind");

    let sample = workspace::root().join("boards/qemu-virt/system.toml");
    // Both builds share this copy, and so its lock file.
    let copy = home.join("sample.toml");
    fs::copy(sample, &copy)?;
    command::output(tool().arg("pack").arg(copy).args(["-o", "sample.img"]))?;
    Ok(fs::read(folder.path().join("sample.img"))?)
}
