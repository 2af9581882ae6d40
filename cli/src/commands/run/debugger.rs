//! `run --gdb`: gdb has the keyboard, and the console's lines appear between its own.

use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bartizan_emulator::session::{Options, Session};
use bartizan_fetch::host;
use bartizan_pack::System;

use super::console::Console;
use super::{TICK, show};

/// Boots `system`, stopped, and returns when gdb ends.
pub fn run(system: System, mut options: Options) -> Result<ExitCode> {
    let mut gdb = host::tool("gdb-multiarch", "gdb-multiarch")
        .or_else(|error| host::installed("gdb").ok_or(error))?;
    let symbols = options.sources.hypervisor(system.board(), system.gic())?;
    options.qemu_arguments.push("-S".into());
    let mut session = Session::start(system, &options)?;
    let socket = session.debug_socket();
    let mut console = Console::new(io::stdout(), false);
    let mut show_next = || show(session.next_event(TICK)?, &session, &mut console);
    while !socket.exists() {
        if let Some(status) = show_next()? {
            bail!("QEMU failed ({status})");
        }
    }

    // Ctrl-C is for gdb, but the terminal sends it to both.
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::default())?;
    gdb.arg("-quiet").arg(symbols);
    gdb.arg("-directory").arg(bartizan_workspace::root());
    gdb.arg("-ex")
        .arg(format!("target remote {}", socket.display()));
    let mut gdb = gdb.spawn().context("cannot run gdb")?;
    let mut follow = || {
        while gdb.try_wait()?.is_none() && show_next()?.is_none() {}
        anyhow::Ok(())
    };
    // gdb has the terminal, and only its user can have it put that back in order.
    let outcome = follow().inspect_err(|error| eprintln!("{error:#}\nQuit gdb to end the run."));
    let status = gdb.wait()?;
    console.finish()?;
    outcome?;
    Ok(ExitCode::from(u8::from(!status.success())))
}
