//! `cargo xtask fuzz`: libFuzzer, guided by coverage, on the targets of `tests/fuzz`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use bartizan_fuzz::TARGETS;
use bartizan_process::{command, progress};
use bartizan_workspace as workspace;
use clap::builder::PossibleValuesParser;

/// Has Cargo build the fuzzer's program, short of linking libFuzzer itself.
pub const ENGINE: &str = "--features=bartizan-fuzz/engine";

/// Coverage needs no sanitizer, and so no nightly compiler.
const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions";

#[derive(clap::Args)]
pub struct Args {
    /// The targets [default: all]
    #[arg(value_parser = PossibleValuesParser::new(TARGETS.map(|target| target.name)))]
    names: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

/// Stops at the first input that fails, which libFuzzer leaves among the findings.
pub fn run(args: &Args) -> Result<()> {
    let program = build()?;
    let is_chosen = |name| args.names.is_empty() || args.names.iter().any(|it| it == name);
    for target in TARGETS.iter().filter(|target| is_chosen(target.name)) {
        let corpus = workspace::target_dir()
            .join("fuzz/corpus")
            .join(target.name);
        let findings = workspace::root()
            .join("tests/fuzz/findings")
            .join(target.name);
        [&corpus, &findings]
            .into_iter()
            .try_for_each(fs::create_dir_all)?;
        for (number, seed) in (target.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed)?;
        }
        progress("Fuzzing", target.name);
        let mut fuzzer = Command::new(&program);
        fuzzer.env("BARTIZAN_FUZZ_TARGET", target.name).arg(corpus);
        fuzzer.args([
            "-timeout=30",
            "-verbosity=0",
            "-print_funcs=0",
            "-print_final_stats=1",
        ]);
        fuzzer.arg(format!("-max_total_time={}", args.seconds));
        fuzzer.arg(format!("-artifact_prefix={}/", findings.display()));
        command::shown(&mut fuzzer).with_context(|| format!("{} has a finding", target.name))?;
    }
    Ok(())
}

fn build() -> Result<PathBuf> {
    let host = command::output(Command::new("rustc").arg("--print=host-tuple"))?;
    let host = host.trim();
    let folder = workspace::target_dir().join("fuzz");
    let mut cargo = workspace::cargo("build");
    // With a target named, the flags stay out of build scripts and macros.
    cargo.args(["--release", "--package=bartizan-fuzz", "--target", host]);
    cargo.args([ENGINE, "--features=libfuzzer-sys/link_libfuzzer"]);
    command::shown(
        cargo
            .env("RUSTFLAGS", FLAGS)
            .arg("--target-dir")
            .arg(&folder),
    )?;
    Ok(folder.join(host).join("release/fuzz"))
}
