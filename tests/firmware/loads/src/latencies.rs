//! The latencies that lmbench measures. Prints `latency NAME NANOSECONDS`, the mean of many rounds.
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
