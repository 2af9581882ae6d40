//! The latencies that lmbench and `cyclictest` measure. Prints `latency NAME NANOSECONDS`, the mean of
//! many rounds unless the name has a percentile.
//!
//! As process 1 it only notes how long the boot took, and hands over to the real init.

#![allow(unsafe_code)]

use std::error::Error;
use std::fs::{self, File};
use std::io::{Read, Write, pipe};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, raise, signal};
use nix::sys::wait::waitpid;
use nix::time::ClockId;
use nix::unistd::{ForkResult, Pid, execv, fork, getppid};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const BOOT: &str = "/boot-times";
/// Each test runs for this long, and so through many of Linux's ticks.
const LENGTH: Duration = Duration::from_millis(400);
/// How many rounds there are between two looks at the clock.
const BATCH: u32 = 50;
const WAKE_UPS: usize = 40_000;

fn main() -> Result {
    if std::process::id() == 1 {
        let linux = Duration::from(ClockId::CLOCK_MONOTONIC.now()?).as_nanos();
        let text = format!(
            "latency boot {linux}\nlatency from-reset {}\n",
            16 * counter()
        );
        fs::write(BOOT, text)?;
        return Err(Command::new("/init").exec().into());
    }
    if std::env::args().len() > 1 {
        return Ok(());
    }
    // Linux goes on with its boot in the background for a while.
    std::thread::sleep(Duration::from_secs(30));
    let report = [
        time("null-call", || Ok(_ = getppid()))?,
        time("stat", || Ok(_ = fs::metadata(BOOT)?))?,
        time("open-close", || Ok(_ = File::open(BOOT)?))?,
        time("signal-install", install_handler)?,
        time("signal-catch", || Ok(raise(Signal::SIGUSR1)?))?,
        time("fork", || reap(child(|| ())?))?,
        time("exec", || {
            reap(child(|| _ = execv(c"/bin/latencies", &[c"", c"exit"]))?)
        })?,
        ring("pipe", 2)?,
        ring("context-switches", 8)?,
        wake_ups()?,
    ];
    print!("{}{}", fs::read_to_string(BOOT)?, report.concat());
    Ok(())
}

/// The virtual counter, which a hypervisor may have started afresh.
fn counter() -> u64 {
    #[cfg(target_arch = "aarch64")]
    {
        let ticks;
        // SAFETY: Linux lets programs read it, and that touches no memory.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks) };
        ticks
    }
    #[cfg(not(target_arch = "aarch64"))]
    panic!("this runs on arm64")
}

fn time(name: &str, mut round: impl FnMut() -> Result) -> Result<String> {
    round()?;
    let start = Instant::now();
    let mut rounds = 0;
    while start.elapsed() < LENGTH {
        (0..BATCH).try_for_each(|_| round())?;
        rounds += BATCH;
    }
    Ok(format!(
        "latency {name} {}\n",
        (start.elapsed() / rounds).as_nanos()
    ))
}

fn install_handler() -> Result {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing.
    Ok(_ = unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(ignore)) }?)
}

fn child(work: impl FnOnce()) -> Result<Pid> {
    // SAFETY: this program has one thread.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            work();
            // SAFETY: it ends the process, and has no conditions.
            unsafe { libc::_exit(0) }
        }
    }
}

fn reap(child: Pid) -> Result {
    Ok(_ = waitpid(child, None)?)
}

/// Times one byte's trip round a ring of pipes between `processes`.
fn ring(name: &str, processes: usize) -> Result<String> {
    let (mut from, mut first) = pipe()?;
    let mut others = Vec::new();
    for _ in 1..processes {
        let (next, mut to) = pipe()?;
        others.push(child(|| {
            while from
                .read_exact(&mut [0])
                .and_then(|()| to.write_all(&[0]))
                .is_ok()
            {}
        })?);
        from = next;
    }
    let line = time(name, || {
        Ok(first
            .write_all(&[0])
            .and_then(|()| from.read_exact(&mut [0]))?)
    });
    for other in others {
        nix::sys::signal::kill(other, Signal::SIGKILL)?;
        reap(other)?;
    }
    line
}

/// The mean and the 99.9th percentile of `cyclictest`'s samples.
fn wake_ups() -> Result<String> {
    const SAMPLES: &str = "/tmp/wake-ups";
    fs::create_dir_all("/dev/shm")?;
    let mut cyclictest = Command::new("cyclictest");
    cyclictest.args(["--verbose", "--nsecs", "--mlockall", "--priority=90"]);
    // An interval that divided Linux's tick would meet it at one phase, which differs from boot to boot
    // and decides the slowest wake-ups. This one passes through every phase.
    cyclictest.args(["--interval=1001", &format!("--loops={WAKE_UPS}")]);
    let status = cyclictest.stdout(File::create(SAMPLES)?).status()?;

    // A sample is `THREAD: ROUND: NANOSECONDS`.
    let sample = |line: &str| {
        line.trim()
            .strip_prefix("0:")?
            .split_once(':')?
            .1
            .trim()
            .parse()
            .ok()
    };
    let mut samples: Vec<usize> = fs::read_to_string(SAMPLES)?
        .lines()
        .filter_map(sample)
        .collect();
    if !status.success() || samples.len() != WAKE_UPS {
        return Err(format!("cyclictest gave {} samples, and {status}", samples.len()).into());
    }
    samples.sort_unstable();
    let mean = samples.iter().sum::<usize>() / WAKE_UPS;
    let slow = samples[WAKE_UPS * 999 / 1000 - 1];
    Ok(format!(
        "latency wake-up {mean}\nlatency wake-up-99.9 {slow}\n"
    ))
}
