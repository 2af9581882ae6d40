//! `bartizan run`: a system in the foreground, on this process's standard streams.

mod console;
mod crashes;
mod debugger;
mod exec;
mod keyboard;
mod profile;

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal, Stdout};
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bartizan_emulator::session::{self, Event, Session, Tags};
use bartizan_initramfs::Command;
use bartizan_keys::device_files::DeviceFiles;
use bartizan_pack::{Board, Domain, System};
use bartizan_parts::Sources;
use bartizan_process::progress;

use crate::{defaults, disk};
use console::Console;
use crashes::Crashes;
use exec::Exec;
use keyboard::Keyboard;
use profile::Profile;

/// How often held lines and the quit key get a look when nothing else happens.
const TICK: Duration = Duration::from_millis(100);

const NO_SHELL: &str =
    "--exec needs a domain with role = \"base\" that runs Linux with the generated initramfs";

/// What to run.
#[derive(clap::Args)]
pub struct Args {
    /// The system file [default: bartizan.toml, or without that a sample system]
    system: Option<PathBuf>,
    /// The board of the sample system. A system file must be for the same one [default: qemu-virt]
    #[arg(long)]
    board: Option<String>,
    #[command(flatten)]
    options: Options,
}

/// How to run a system.
#[derive(clap::Args)]
pub struct Options {
    /// Run one shell command in the base domain, and exit with its status
    #[arg(long, value_name = "COMMAND")]
    exec: Option<OsString>,
    /// Give the terminal to gdb, at the first instruction of the hypervisor or of one domain
    #[arg(
        long,
        value_name = "DOMAIN",
        require_equals = true,
        conflicts_with = "exec"
    )]
    gdb: Option<Option<String>>,
    /// Trace this domain, and at the end print what to pin and how large a pool to page it in
    #[arg(long, value_name = "DOMAIN", conflicts_with = "gdb")]
    profile: Option<String>,
    /// End the run after this long, such as 20s
    #[arg(long = "for", value_name = "TIME", value_parser = humantime::parse_duration, conflicts_with_all = ["exec", "gdb"])]
    time: Option<Duration>,
    /// Attach an image as a disk, which Linux can change: /dev/vda, or on a card /dev/mmcblk0
    #[arg(long, value_name = "FILE")]
    pub disk: Option<PathBuf>,
    /// Boot this card's image, which the device can change. A release's fuses are in FILE.fuses. Not with --exec
    #[arg(long, value_name = "FILE", requires = "device", conflicts_with_all = ["disk", "exec"])]
    card: Option<PathBuf>,
    /// Boot as this device, whose folder `bartizan key provision` wrote [default: a throw-away one]
    #[arg(long, value_name = "DIR")]
    device: Option<PathBuf>,
    /// Have the proxy know this release, and deliver it if it is the newest
    #[arg(long, value_name = "FILE")]
    bundle: Vec<PathBuf>,
    /// Let the device reach this machine's network, and whatever lies beyond
    #[arg(long)]
    open_uplink: bool,
    /// An argument for `bartizan-proxy serve`, such as --proxy=--timeout=30s
    #[arg(long, value_name = "ARGUMENT", allow_hyphen_values = true)]
    proxy: Vec<OsString>,
    /// Have the proxy send this signed payload to its monitor, whenever the file changes
    #[arg(long, value_name = "FILE")]
    payload: Vec<PathBuf>,
    /// Arguments for QEMU
    #[arg(last = true, value_name = "QEMU ARGUMENTS")]
    qemu_arguments: Vec<OsString>,
    #[command(flatten)]
    sources: Sources,
    /// The qemu-system-aarch64 to use
    #[arg(long, value_name = "FILE")]
    qemu: Option<PathBuf>,
}

/// Runs the command.
pub fn run(args: Args) -> Result<ExitCode> {
    let board = args.board.as_deref().map(Board::find).transpose()?;
    if let (Some(None), Some(name)) = (&args.options.gdb, &args.system)
        && !name.exists()
    {
        bail!(
            "there is no system file {0}. To debug a domain, write --gdb={0}",
            name.display()
        );
    }
    boot(choose_system(args.system.as_deref(), board)?, args.options)
}

fn choose_system(named: Option<&Path>, board: Option<&'static Board>) -> Result<System> {
    let usual = Path::new(defaults::SYSTEM_FILE);
    if named.is_some() || usual.symlink_metadata().is_ok() {
        let path = named.unwrap_or(usual);
        let system = System::load(path)?;
        let own = system.board().name;
        let wanted = board.map_or(own, |board| board.name);
        ensure!(
            own == wanted,
            "{} is for {own}, not {wanted}",
            path.display()
        );
        return Ok(system);
    }
    progress(
        "Using",
        format_args!("the sample system, as there is no {}", usual.display()),
    );
    let board = board.map_or_else(|| Board::find(defaults::BOARD), Ok)?;
    Ok(System::default_for(board)?)
}

/// Boots `system` and returns when QEMU ends.
pub fn boot(mut system: System, args: Options) -> Result<ExitCode> {
    let is_list = |argument: &OsString| argument.as_encoded_bytes().starts_with(b"--allow");
    let enforces = system.measurement().is_some_and(|it| it.enforces);
    warn_of_stand_ins(&system);
    if let Some(path) = &args.disk
        && (enforces || !args.proxy.iter().any(is_list))
    {
        disk::warn_if_unlisted(&system, path, |list| format!("pass --proxy=--allow={list}"));
    }
    let mut options = session::Options {
        sources: args.sources,
        disk: args.disk,
        // The card's release is one of the bundles, whatever the system file says today.
        unattested: args.card.is_some() && !args.bundle.is_empty(),
        card: args.card,
        device: args.device.as_deref().map(DeviceFiles::in_dir),
        qemu: args.qemu,
        qemu_arguments: args.qemu_arguments,
        proxy_arguments: args.proxy,
        admin: args.exec.is_none(),
        keep_cursor_queries: args.exec.is_some() || io::stdin().is_terminal() && args.gdb.is_none(),
        ..session::Options::default()
    };
    options.network.open = args.open_uplink;
    for path in args.payload {
        ensure!(
            system.monitors().next().is_some() && system.qemu_network_device().is_some(),
            "--payload needs a proxy, and so a system with a monitor and a network device"
        );
        let path = std::path::absolute(path)?;
        (options.proxy_arguments).extend(["--payload".into(), path.into()]);
    }
    for path in args.bundle {
        ensure!(
            system.release().is_some(),
            "--bundle needs a system that has a [release]"
        );
        let path = std::path::absolute(path)?;
        (options.proxy_arguments).extend(["--bundle".into(), path.into()]);
    }
    if options.has_own_proxy()? {
        const ELSEWHERE: &str =
            "this device was provisioned for a proxy elsewhere, so none is started";
        ensure!(
            options.proxy_arguments.is_empty(),
            "{ELSEWHERE}; leave out --proxy, --payload and --bundle"
        );
        ensure!(
            options.network.open,
            "{ELSEWHERE}; pass --open-uplink to let it reach its own"
        );
    }
    let profile = args
        .profile
        .map(|name| Profile::prepare(&mut system, &name, &mut options));
    let profile = profile.transpose()?;
    let code = match (args.exec, args.gdb) {
        (Some(command), _) => execute(system, options, &command)?,
        (None, Some(domain)) => debugger::run(system, options, domain.as_deref())?,
        (None, None) => interact(system, options, args.time)?,
    };
    profile.map(Profile::report).transpose()?;
    Ok(code)
}

fn execute(system: System, options: session::Options, script: &OsStr) -> Result<ExitCode> {
    ensure!(system.base().is_some_and(Domain::is_linux), NO_SHELL);
    let mut exec = Exec::new(script, Tags::of(&system), io::stdout(), io::stderr());
    // The next boot would run the command again, so one crash is enough.
    let mut crashes = Crashes::new(&system, 1);
    let (mut session, has_shell) = start(system, options, Some(exec.command().clone()))?;
    ensure!(has_shell, NO_SHELL);
    let mut follow = || loop {
        for notice in crashes.judge(Instant::now())? {
            exec.aside("run", &notice)?;
        }
        match session.next_event(TICK)? {
            Event::Console(bytes) => {
                crashes.console(&bytes);
                exec.console(&bytes)?;
            }
            Event::Proxy(line) => exec.aside("proxy", &line)?,
            Event::Qemu(line) => exec.aside("qemu", &line)?,
            Event::Quiet => {}
            Event::Ended(status) => return succeeded(status),
        }
    };
    let outcome = follow();
    let status = exec.finish()?;
    outcome?;
    let status = status.context("the system stopped before the command ended")?;
    Ok(status.into())
}

fn interact(system: System, options: session::Options, time: Option<Duration>) -> Result<ExitCode> {
    let mut crashes = Crashes::new(&system, crashes::LOOP);
    let (mut session, mut awaiting_shell) = start(system, options, None)?;
    let began = Instant::now();
    let keyboard = Keyboard::attach(session.take_keyboard()?)?;
    let mut console = Console::new(io::stdout(), io::stdout().is_terminal());
    let mut follow = || loop {
        awaiting_shell &= !console.has_prompted();
        if !awaiting_shell {
            keyboard.release();
        }
        if keyboard.wants_to_quit() || time.is_some_and(|time| began.elapsed() >= time) {
            return Ok(());
        }
        for notice in crashes.judge(Instant::now())? {
            console.aside("run", &notice)?;
        }
        let event = session.next_event(TICK)?;
        if keyboard.take_typing() {
            crashes.attend();
        }
        if let Event::Console(bytes) = &event {
            crashes.console(bytes);
        }
        if let Some(status) = show(event, &session, &mut console)? {
            succeeded(status)?;
            ensure!(!console.saw_panic(), "the hypervisor panicked");
            ensure!(!console.saw_refusal(), "the hypervisor could not start");
            ensure!(
                !console.saw_release_refused(),
                "the release's monitor refused to start"
            );
            return crashes.judge_end();
        }
    };
    let outcome = follow();
    console.finish()?;
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Shows `event`. If that is the end of QEMU, returns its status.
fn show(
    event: Event,
    session: &Session,
    console: &mut Console<Stdout>,
) -> Result<Option<ExitStatus>> {
    match event {
        Event::Console(bytes) => console.write(&bytes)?,
        Event::Proxy(line) => {
            console.aside("proxy", &line)?;
            if let Some(link) = session.page_link(&line)? {
                console.aside("run", &format!("to see it, open {link}"))?;
            }
        }
        Event::Qemu(line) => eprintln!("[qemu] {line}"),
        Event::Quiet => console.interrupt()?,
        Event::Ended(status) => return Ok(Some(status)),
    }
    Ok(None)
}

/// Also returns whether the base domain has the generated initramfs, and so a known shell.
fn start(
    system: System,
    mut options: session::Options,
    command: Option<Command>,
) -> Result<(Session, bool)> {
    let generated = Arc::new(AtomicBool::new(false));
    let seen = generated.clone();
    options.sources.edits.push(Arc::new(move |initramfs| {
        initramfs.command = command.clone();
        seen.store(true, Ordering::Relaxed);
    }));
    let session = Session::start(system, &options)?;
    Ok((session, generated.load(Ordering::Relaxed)))
}

fn succeeded(qemu: ExitStatus) -> Result<()> {
    ensure!(qemu.success(), "QEMU failed ({qemu})");
    Ok(())
}

/// A filter's promise does not extend to what replaces its device under QEMU.
fn warn_of_stand_ins(system: &System) {
    let devices = system.domains().iter().flat_map(|domain| &domain.devices);
    for device in devices.filter(|device| device.filtered) {
        if let Some(stand_in) = &device.qemu.stand_in {
            let name = &device.name;
            let what = &stand_in.description;
            progress(
                "Warning",
                format!("QEMU lacks `{name}`; in its place is {what}, whose DMA is not filtered"),
            );
        }
    }
}
