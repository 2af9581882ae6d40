//! `run --gdb`: gdb has the keyboard, and the console's lines appear between its own.

use std::io;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use bartizan_emulator::debug::{Filter, Target};
use bartizan_emulator::session::{Options, Session};
use bartizan_fetch::host;
use bartizan_pack::System;
use bartizan_process::progress;

use super::console::Console;
use super::{TICK, show};

/// Boots `system`, and stops at the first instruction of `domain` or else of the hypervisor. Returns
/// when gdb ends.
pub fn run(mut system: System, mut options: Options, domain: Option<&str>) -> Result<ExitCode> {
    let index = domain.map(|name| system.index(name)).transpose()?;
    let symbols = match index {
        Some(index) => prepare(&mut system, index, &options)?,
        None => Some(options.sources.hypervisor(system.board(), system.gic())?),
    };
    let mut gdb = host::tool("gdb-multiarch", "gdb-multiarch")
        .or_else(|error| host::installed("gdb").ok_or(error))?;
    options.qemu_arguments.push("-S".into());
    let mut session = Session::start(system, &options)?;
    let mut console = Console::new(io::stdout(), false);
    let mut show_next =
        |session: &mut Session| show(session.next_event(TICK)?, session, &mut console);
    let mut socket = session.debug_socket();
    while !socket.exists() {
        if let Some(status) = show_next(&mut session)? {
            bail!("QEMU failed ({status})");
        }
    }

    let mut filter = None;
    if let Some(index) = index {
        let (at_entry, has_arrived) = mpsc::channel();
        socket = session.folder().join("gdb-domain");
        let thread = start_filter(&session, index, UnixListener::bind(&socket)?, at_entry);
        while has_arrived.try_recv().is_err() {
            if show_next(&mut session)?.is_some() || thread.is_finished() {
                finish(thread).context("the domain never started")?;
                bail!("the system has stopped");
            }
        }
        filter = Some(thread);
    }

    // Ctrl-C is for gdb, but the terminal sends it to both.
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::default())?;
    gdb.arg("-quiet").args(symbols);
    gdb.arg("-directory").arg(bartizan_workspace::root());
    gdb.arg("-ex")
        .arg(format!("target remote {}", socket.display()));
    let mut gdb = gdb.spawn().context("cannot run gdb")?;
    let mut follow = || {
        while gdb.try_wait()?.is_none() && show_next(&mut session)?.is_none() {}
        anyhow::Ok(())
    };
    // gdb has the terminal, and only its user can have it put that back in order.
    let outcome = follow().inspect_err(|error| eprintln!("{error:#}\nQuit gdb to end the run."));
    let status = gdb.wait()?;
    console.finish()?;
    outcome?;
    filter
        .filter(JoinHandle::is_finished)
        .map(finish)
        .transpose()?;
    Ok(ExitCode::from(u8::from(!status.success())))
}

/// Readies the domain at `index` for gdb, and returns the file that has its symbols, if one does.
fn prepare(system: &mut System, index: usize, options: &Options) -> Result<Option<PathBuf>> {
    let domain = &system.domains()[index];
    let name = domain.name.clone();
    ensure!(
        domain.monitor().is_none(),
        "`{name}` is a monitor, whose payload has no address until it is loaded; use --gdb alone"
    );
    ensure!(
        domain.sandbox.is_none(),
        "`{name}` is a sandbox, and nothing can lend it a core while gdb has the keyboard; \
         give it `cores` to debug it"
    );
    if system.unpage(index)?.is_some() {
        let note =
            format!("`{name}` runs unpaged, since gdb cannot read a page that is in the store");
        progress("Note", note);
    }
    let file = options.sources.guest(system, index)?;
    let start = file
        .as_ref()
        .map(|path| bartizan_files::read_start(path, 4))
        .transpose()?;
    if start.is_some_and(|start| start == b"\x7FELF") {
        return Ok(file);
    }
    let note = format!(
        "`{name}` has no symbols, as its program is no plain ELF file; `symbol-file` loads some"
    );
    progress("Note", note);
    Ok(None)
}

/// Runs the machine to the domain's entry, says so on `at_entry`, and serves the gdb that comes to `listener`.
fn start_filter(
    session: &Session,
    index: usize,
    listener: UnixListener,
    at_entry: mpsc::Sender<()>,
) -> JoinHandle<Result<()>> {
    let domain = &session.system().domains()[index];
    let contents = session.image().contents(&domain.name);
    let target = Target {
        cores: domain.cores.clone(),
        tables: session.system().layout().domains[index].tables,
        entry: contents.expect("every domain is packed").entry,
    };
    let socket = session.debug_socket();
    thread::spawn(move || {
        let filter = Filter::at_entry(&socket, &target)?;
        at_entry.send(())?;
        filter.serve(listener.accept()?.0)
    })
}

fn finish(filter: JoinHandle<Result<()>>) -> Result<()> {
    filter
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
