//! The agent as `/init`: brings Linux up in an order that the monitor can vouch for, then looks
//! after its processes.
//!
//! Until the monitors have their baseline, nothing runs but this program, and no driver loads
//! but the mailbox's.

pub mod early;
mod lease;
mod network;
mod process;
mod services;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bartizan_agent::plan::{self, Plan};
use bartizan_agent::{AGENT_PATH, RELAY_PID_PATH, status};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::mount::{MsFlags, mount};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::termios::tcdrain;
use nix::unistd::{Pid, sync};

use crate::{port, say, shutdown, wait};
use process::{Event, Supervisor};
use services::RESTART_PERIOD;

pub use lease::apply_lease;
pub use network::{LEASE_HOOK, ip, link, modprobe};

/// Runs the system from boot to power-off.
pub fn run() -> ! {
    let mode = boot().unwrap_or_else(|error| {
        say!("cannot go on: {error:#}");
        RebootMode::RB_POWER_OFF
    });
    sync();
    // The last lines are lost unless the console has sent them. With no console, there are none.
    let _ = tcdrain(io::stdout());
    let Err(error) = reboot(mode);
    panic!("cannot shut down: {error}");
}

fn boot() -> Result<RebootMode> {
    let mut supervisor = Supervisor::new()?;
    mount_pseudo_file_systems()?;
    let plan: Plan = (fs::read_to_string(plan::PATH).context(plan::PATH)?)
        .parse()
        .context(plan::PATH)?;

    let watched = !plan.monitors.is_empty();
    match plan.mailbox_modules.iter().try_for_each(|path| load(path)) {
        // Going on would leave the one request for a baseline to whatever runs later.
        Err(error) if watched => return Err(error),
        loaded => loaded.unwrap_or_else(warn),
    }
    if plan.measures {
        // Going on would run programs that are not measured.
        early::start_measurer(plan.excludes.iter().map(String::as_str))?;
    }
    if watched {
        early::take_baseline(&plan.monitors)?;
    }
    if port::has_device() {
        let serve = || start_service(Command::new(AGENT_PATH).arg("serve"));
        supervisor
            .services
            .keep("the server", serve)
            .unwrap_or_else(warn);
    }
    for module in &plan.modules {
        load(module).unwrap_or_else(warn);
    }
    let has_card = plan.modules.iter().any(|path| !path.contains("/watchdog/"));
    let networked = network::bring_up(has_card, watched, &mut supervisor.services);
    let networked = networked.unwrap_or_else(|error| {
        warn(error);
        false
    });
    if watched {
        let monitors = plan.monitors.clone();
        let relay = move || start_relay(&monitors);
        supervisor
            .services
            .keep("the relay", relay)
            .unwrap_or_else(warn);
    }

    if let Some(disk) = &plan.disk {
        await_disk(disk).unwrap_or_else(warn);
    }

    match &plan.command_tag {
        Some(tag) => {
            if networked {
                network::wait_until_usable(watched);
            }
            run_command(&mut supervisor, tag, &plan.monitors)
        }
        None => run_shell(&mut supervisor, &plan.monitors),
    }
}

fn await_disk(node: &str) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(20);
    let found = wait::within(TIMEOUT, || fs::metadata(node).ok().map(drop));
    found.with_context(|| format!("{node} has not appeared"))
}

fn warn(error: anyhow::Error) {
    say!("{error:#}");
}

fn mount_pseudo_file_systems() -> Result<()> {
    let plain = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    for (kind, path) in [
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("devtmpfs", "/dev"),
        ("devpts", "/dev/pts"),
    ] {
        fs::create_dir_all(path).with_context(|| format!("cannot create {path}"))?;
        mount(Some(kind), path, Some(kind), plain, None::<&str>)
            .with_context(|| format!("cannot mount {path}"))?;
    }
    for (name, target) in [
        ("fd", "fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ] {
        std::os::unix::fs::symlink(format!("/proc/self/{target}"), format!("/dev/{name}"))
            .with_context(|| format!("cannot create /dev/{name}"))?;
    }
    Ok(())
}

fn load(module: &str) -> Result<()> {
    let file = File::open(module).with_context(|| format!("cannot open {module}"))?;
    match finit_module(&file, c"", ModuleInitFlags::empty()) {
        Ok(()) | Err(Errno::EEXIST) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot load {module}")),
    }
}

/// Starts `command`, and waits until it says that it is ready or has failed.
fn start_service(command: &mut Command) -> Result<Pid> {
    let (ready, writer) = io::pipe()?;
    let service = process::spawn(command.stdout(writer))?;
    // The command would keep the pipe open.
    command.stdout(Stdio::null());
    ensure!(
        BufReader::new(ready).skip_until(b'\n')? > 0,
        "it did not start"
    );
    Ok(service)
}

fn start_relay(monitors: &[String]) -> Result<Pid> {
    let relay = process::spawn(Command::new(AGENT_PATH).arg("relay").args(monitors))?;
    fs::write(RELAY_PID_PATH, format!("{relay}\n"))
        .context(RELAY_PID_PATH)
        .unwrap_or_else(warn);
    Ok(relay)
}

/// Runs the plan's command, and reports its status once nothing else can write to the console.
fn run_command(supervisor: &mut Supervisor, tag: &str, monitors: &[String]) -> Result<RebootMode> {
    let command = process::spawn(&mut busybox("sh", [plan::COMMAND_PATH]))?;
    let status = match supervisor.wait_for(command)? {
        Event::Exited(status) => status,
        Event::Shutdown(mode) => return Ok(shut_down(mode, monitors)),
    };
    let mode = shut_down(RebootMode::RB_POWER_OFF, monitors);
    io::stdout().write_all(status::report(tag, status).as_bytes())?;
    Ok(mode)
}

/// Keeps a shell on the console until someone asks for a shutdown.
fn run_shell(supervisor: &mut Supervisor, monitors: &[String]) -> Result<RebootMode> {
    loop {
        let started = Instant::now();
        match process::spawn_on_console(&mut busybox("sh", ["-i"])) {
            Ok(shell) => {
                if let Event::Shutdown(mode) = supervisor.wait_for(shell)? {
                    return Ok(shut_down(mode, monitors));
                }
            }
            Err(error) if is_shortage(&error) => warn(error),
            Err(error) => return Err(error),
        }
        std::thread::sleep(RESTART_PERIOD.saturating_sub(started.elapsed()));
    }
}

/// Whether Linux lacked the memory or the processes for something, which passes.
fn is_shortage(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::OutOfMemory | ErrorKind::WouldBlock))
}

fn shut_down(mode: RebootMode, monitors: &[String]) -> RebootMode {
    if !monitors.is_empty() {
        // The proxy's log has the consequence, and this console may be a command's output.
        let _ = shutdown::run(monitors);
    }
    process::end_all();
    mode
}

fn busybox<'a>(applet: &str, arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new(format!("/bin/{applet}"));
    command.args(arguments);
    command
}
