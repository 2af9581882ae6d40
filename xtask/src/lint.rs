//! `cargo xtask lint`: the direction between crates, rustfmt, clippy for every target, and the usual
//! checker of each other kind of file.

mod layers;
mod npm;

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use bartizan_fetch::host;
use bartizan_process::{command, progress};
use bartizan_workspace as workspace;
use bartizan_workspace::toolchain::Target;

/// Runs every check, even after one has failed, so that one run shows all that is wrong.
pub fn run() -> Result<()> {
    let mut format = workspace::cargo("fmt");
    format.args(["--all", "--check"]);
    let mut host = workspace::cargo("clippy");
    host.args(["--workspace", "--all-targets", crate::fuzz::ENGINE]);

    let mut clippy = vec![("the host", host)];
    for target in Target::ALL {
        // In the host's profile, so that macros and build scripts are not compiled again.
        let mut cargo = target.cargo("clippy")?;
        cargo.args(workspace::selection(target)?);
        clippy.push((target.triple(), cargo));
    }
    for (_, cargo) in &mut clippy {
        cargo.args(["--keep-going", "--", "--deny=warnings"]);
    }

    let mut failed = Vec::new();
    progress("Linting", "the direction between crates");
    if let Err(error) = layers::check() {
        failed.push(format!("layers: {error:#}"));
    }
    for (name, check) in [
        ("formatting", Ok(format)),
        ("C", cppcheck()),
        ("shell", shellcheck()),
        ("JavaScript", npm::eslint()),
        ("JavaScript's types", npm::typescript()),
        ("OpenAPI", npm::openapi()),
        (
            "alert rules",
            promtool("check rules --lint-fatal alerts.yml"),
        ),
        ("what the alerts do", promtool("test rules alerts.test.yml")),
    ]
    .into_iter()
    .chain(clippy.into_iter().map(|(name, cargo)| (name, Ok(cargo))))
    {
        progress("Linting", name);
        if let Err(error) = check.and_then(|mut check| command::shown(&mut check)) {
            failed.push(format!("{name}: {error:#}"));
        }
    }
    ensure!(failed.is_empty(), "lint failed\n{}", failed.join("\n"));
    Ok(())
}

fn shellcheck() -> Result<Command> {
    let mut shellcheck = host::tool("shellcheck", "shellcheck")?;
    shellcheck.current_dir(workspace::root());
    shellcheck.args([
        ".ci/run",
        "agent/system/hook.sh",
        "agent/system/init-top.sh",
        "proxy/debian/postinst",
        "proxy/debian/postrm",
        "proxy/debian/prerm",
    ]);
    Ok(shellcheck)
}

fn promtool(words: &str) -> Result<Command> {
    let mut promtool = host::tool("promtool", "prometheus")?;
    promtool.current_dir(workspace::root().join("proxy/prometheus"));
    promtool.args(words.split(' '));
    Ok(promtool)
}

fn cppcheck() -> Result<Command> {
    let mut cppcheck = host::tool("cppcheck", "cppcheck")?;
    // One that is not installed finds its description of the C library only in the current folder.
    let libraries = format!("../lib/{}-linux-gnu/cppcheck/cfg", std::env::consts::ARCH);
    let libraries = Path::new(cppcheck.get_program()).with_file_name(libraries);
    if libraries.is_dir() {
        cppcheck.current_dir(libraries);
    }
    let client = workspace::root().join("guests/client");
    cppcheck.args([
        "--enable=warning,style,performance,portability",
        "--std=c99",
    ]);
    cppcheck.args(["--error-exitcode=1", "--quiet", "-I"]);
    cppcheck.args(["include", "examples/c", "kit"].map(|folder| client.join(folder)));
    cppcheck.arg(workspace::root().join("tests/suites/tool/kit"));
    // `bartizan kit` writes the header that has this.
    cppcheck.args(["-DBARTIZAN_FOR_EACH_CHANNEL(X)=X(\"a\",1,0,64)", "--force"]);
    Ok(cppcheck)
}
