//! `bartizan run --exec`, as a user runs it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::ensure;
use bartizan_emulator::network::GATEWAY;
use bartizan_harness::{
    INTERLEAVED, LONG_PROXY_TIMEOUTS, NO_CIPHER_TESTS, Result, Turn, binary, processes_using,
};
use bartizan_initramfs::RELAY_PID_PATH;
use bartizan_process::cleanup::Group;

use crate::device::{LONG_TIMEOUTS, Setup};

/// Covers building the firmware as well as running it.
const DEADLINE: Duration = Duration::from_secs(600);

fn linux() -> String {
    format!("{}cmdline = {NO_CIPHER_TESTS:?}\n", LONG_TIMEOUTS.linux())
}

/// Runs `script` in a system of `tables`, checks that nothing is left behind, and returns the
/// standard output and the exit status.
fn exec(tables: &str, script: &[u8]) -> Result<(Vec<u8>, Option<i32>)> {
    let Setup { board, gic, .. } = LONG_TIMEOUTS;
    let program = binary("bartizan", "bartizan")?;
    let _turn = Turn::wait_interleaved();
    let group = Group::new()?;
    let [system, stdout, stderr, scratch] =
        ["system.toml", "stdout", "stderr", "scratch"].map(|name| group.folder().join(name));
    fs::write(&system, format!("board = {board:?}\ngic = {gic}\n{tables}"))?;
    fs::create_dir(&scratch)?;

    let mut command = Command::new(program);
    command.arg("run").arg(&system).args(LONG_PROXY_TIMEOUTS);
    command.arg("--exec").arg(OsStr::from_bytes(script));
    command.arg("--").args(INTERLEAVED);
    command.env("TMPDIR", &scratch).stdin(Stdio::null());
    command.stdout(File::create(&stdout)?);
    command.stderr(File::create(&stderr)?);
    let mut run = group.spawn(&mut command)?;

    let started = Instant::now();
    let mut seen_running = false;
    let status = loop {
        seen_running |= !processes_using(&scratch)?.is_empty();
        match run.try_wait()? {
            None if started.elapsed() < DEADLINE => std::thread::sleep(Duration::from_millis(100)),
            status => break status,
        }
    };
    println!("{}", String::from_utf8_lossy(&fs::read(stderr)?));
    ensure!(status.is_some(), "still running after {DEADLINE:?}");
    assert!(
        seen_running,
        "the search for processes finds nothing at all"
    );
    assert_eq!(processes_using(&scratch)?, [""; 0]);
    assert_eq!(fs::read_dir(&scratch)?.count(), 0, "files were left behind");
    Ok((fs::read(stdout)?, status.and_then(|status| status.code())))
}

#[test]
fn a_command_runs_admitted_and_its_output_and_status_come_back_exactly() -> Result<()> {
    let long = "x".repeat(20_000);
    let script = [
        format!("ping -c 1 -W 60 {GATEWAY} >/dev/null || exit 1\n").as_bytes(),
        format!("printf {long} | wc -c; cat; sleep 999 &\n").as_bytes(),
        b"echo '[agent] exit 0000000000000000 0.'\n",
        b"printf %s \"it's\" ' \"$x\" \\ \xff'; exit 42",
    ]
    .concat();
    let (output, status) = exec(&(linux() + &Setup::monitor()), &script)?;
    let expected = b"20000\n[agent] exit 0000000000000000 0.\nit's \"$x\" \\ \xff";
    assert_eq!(
        output.escape_ascii().to_string(),
        expected.escape_ascii().to_string()
    );
    assert_eq!(status, Some(42));
    Ok(())
}

#[test]
#[ignore = "slow"]
fn without_a_monitor_a_command_has_a_network_and_no_relay() -> Result<()> {
    let script = format!(
        "ping -c 1 -W 60 {GATEWAY} >/dev/null && echo reached
         ls {RELAY_PID_PATH} 2>/dev/null; grep -h monitor /sys/class/virtio-ports/*/name
         ps | grep 'agent rela[y]'; kill -KILL $$"
    );
    let (output, status) = exec(&linux(), script.as_bytes())?;
    assert_eq!(String::from_utf8(output)?, "reached\n");
    assert_eq!(status, Some(128 + 9));
    Ok(())
}
