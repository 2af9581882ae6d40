//! The exits that Linux takes while it computes or makes system calls, counted by QEMU.
//!
//! With `-d int`, QEMU logs each exception with its kind and levels. Every entry to EL2 counts
//! against the hypervisor, except one for each interrupt that Linux then takes itself.

use std::fs::File;
use std::io::{BufReader, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;
use bartizan_emulator::session::{Options, Session};
use bartizan_harness::Machine;
use bartizan_pack::System;
use bartizan_process::cleanup::Group;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::exceptions::{self, Log, Tally};

/// Shell commands that run for ever and print nothing.
const WORKLOADS: [(&str, &str); 2] = [
    ("computing", "while :; do :; done"),
    ("system-calls", "dd if=/dev/zero of=/dev/null bs=1"),
];
/// How many of Linux's interrupts pass while the console falls quiet, and then while exits count.
const SETTLING: u64 = 50;
const COUNTED: u64 = 250;

/// As in the default system no core is free, so Linux's also serves the console.
fn system(gic: u32) -> Result<System> {
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let text = format!(
        "board = 'qemu-virt'\ngic = {gic}\ncores = 2\n\
         [domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\ncores = [0]\n\
         devices = []\ncmdline = 'cryptomgr.notests'\n\
         [domain.sleeper]\nkernel = {guest:?}\nmemory = '4MiB'\ncores = [1]\ncmdline = 'sleep'"
    );
    Ok(System::parse(&text, Path::new("bench.toml"))?)
}

pub fn measure() -> Result<Vec<Figure>> {
    let mut figures = measure_with(2)?;
    figures.extend(measure_with(3)?);
    Ok(figures)
}

fn measure_with(gic: u32) -> Result<Vec<Figure>> {
    progress("Measuring", format!("a busy Linux's exits with GICv{gic}"));
    let scratch = Group::new()?;
    let path = scratch.folder().join("exceptions");
    let options = Options {
        qemu_arguments: exceptions::logged_to(&path),
        ..Options::default()
    };
    let mut machine = Machine::new(Session::start(system(gic)?, &options)?);

    let mut figures = Vec::new();
    for (name, command) in WORKLOADS {
        let job = machine.run(&format!("sh -c '{command}' & echo $!"))?;
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::End(0))?;
        let mut log = Log::new(BufReader::new(file)).filter(|exception| exception.core == 0);
        let mut seen = Tally::default();
        for interrupts in [SETTLING, COUNTED] {
            seen = Tally::default();
            machine.wait_until("Linux's interrupts", |_| {
                log.find(|exception| {
                    seen.count(exception);
                    seen.interrupts == interrupts
                })
            })?;
        }
        // A job that ended any later could interrupt the shell as it writes its prompt.
        machine.run(&format!("kill {job} && {{ wait {job}; true; }}"))?;

        let name = format!("linux-exits/gicv{gic}/{name}");
        let figure = Figure::new(name, seen.needless_exits(), "exits", Some(0));
        let figure = figure.beside("interrupts", seen.interrupts);
        figures.push(figure.beside("system-calls", seen.system_calls));
    }
    Ok(figures)
}

/// `cargo xtask quick` leaves out a module of this name.
#[cfg(test)]
mod in_qemu {
    use super::*;

    #[test]
    fn a_busy_linux_takes_no_exits_but_its_interrupts() -> Result<()> {
        for figure in measure()? {
            assert_eq!(figure.value, 0, "{}", figure.name);
            let made_calls = figure.beside["system-calls"] > 0;
            assert!(made_calls || figure.name.ends_with("computing"));
        }
        Ok(())
    }
}
