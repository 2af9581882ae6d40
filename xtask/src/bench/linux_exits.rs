//! The exits that Linux takes while it computes or makes system calls, counted by QEMU.
//!
//! With `-d int`, QEMU logs each exception with its kind and levels. Every entry to EL2 counts
//! against the hypervisor, except one for each interrupt that Linux then takes itself.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;
use bartizan::keeper::Group;
use bartizan::machine::Machine;
use bartizan::session::{Options, Session};
use bartizan::{progress, workspace};
use bartizan_pack::System;

use super::Figure;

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
         devices = []\n\
         [domain.sleeper]\nkernel = {guest:?}\nmemory = '4MiB'\ncores = [1]\ncmdline = 'sleep'"
    );
    Ok(System::parse(&text, Path::new("bench.toml"))?)
}

#[derive(Debug, Default, PartialEq)]
struct Exceptions {
    system_calls: u64,
    /// Interrupts that Linux took.
    interrupts: u64,
    /// Entries to EL2 for an interrupt, and for anything else.
    interrupt_exits: u64,
    other_exits: u64,
}

impl Exceptions {
    fn count(&mut self, kind: &str, to_el2: bool) {
        match (kind, to_el2) {
            ("IRQ", true) => self.interrupt_exits += 1,
            (_, true) => self.other_exits += 1,
            ("Virtual IRQ", _) => self.interrupts += 1,
            ("SVC", _) => self.system_calls += 1,
            _ => {}
        }
    }

    fn needless_exits(&self) -> u64 {
        self.other_exits + self.interrupt_exits.saturating_sub(self.interrupts)
    }
}

/// QEMU's log, read while it grows.
struct Log<R> {
    reader: R,
    line: String,
    /// The kind of the exception being described, if Linux's core took it.
    kind: Option<String>,
}

impl<R: BufRead> Log<R> {
    fn new(reader: R) -> Self {
        Self {
            reader,
            line: String::new(),
            kind: None,
        }
    }

    /// Counts on until Linux has taken `interrupts`, and returns whether the log went that far.
    fn count(&mut self, seen: &mut Exceptions, interrupts: u64) -> bool {
        while seen.interrupts < interrupts {
            if self.reader.read_line(&mut self.line).is_err() || !self.line.ends_with('\n') {
                return false;
            }
            if let Some(taken) = self.line.strip_prefix("Taking exception ") {
                let kind = taken
                    .strip_suffix("] on CPU 0\n")
                    .and_then(|it| it.split_once('['));
                self.kind = kind.map(|(_, kind)| kind.to_owned());
            } else if let Some(kind) = &self.kind
                && self.line.starts_with("...from EL")
            {
                seen.count(kind, self.line.ends_with("to EL2\n"));
            }
            self.line.clear();
        }
        true
    }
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
        qemu_arguments: vec!["-d".into(), "int".into(), "-D".into(), path.clone().into()],
        ..Options::default()
    };
    let mut machine = Machine::new(Session::start(system(gic)?, &options)?);

    let mut figures = Vec::new();
    for (name, command) in WORKLOADS {
        let job = machine.run(&format!("sh -c '{command}' & echo $!"))?;
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::End(0))?;
        let mut log = Log::new(BufReader::new(file));
        let mut seen = Exceptions::default();
        for interrupts in [SETTLING, COUNTED] {
            seen = Exceptions::default();
            let enough = |_: &_| log.count(&mut seen, interrupts).then_some(());
            machine.wait_until("Linux's interrupts", enough)?;
        }
        machine.run(&format!("kill {job}"))?;

        let name = format!("linux-exits/gicv{gic}/{name}");
        let figure = Figure::new(name, seen.needless_exits(), "exits", Some(0));
        let figure = figure.beside("interrupts", seen.interrupts);
        figures.push(figure.beside("system-calls", seen.system_calls));
    }
    Ok(figures)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exit_that_gives_linux_an_interrupt_is_excused() {
        let text = "Taking exception 2 [SVC] on CPU 0\n...from EL0 to EL1\n\
                    Taking exception 4 [Data Abort] on CPU 0\n...from EL1 to EL2\n\
                    Taking exception 5 [IRQ] on CPU 0\n...from EL0 to EL2\n\
                    Taking exception 5 [IRQ] on CPU 0\n...from EL0 to EL2\n\
                    Taking exception 5 [IRQ] on CPU 1\n...from EL1 to EL2\n\
                    Taking exception 14 [Virtual IRQ] on CPU 0\n...from EL0 to EL1\n";
        let mut seen = Exceptions::default();
        assert!(Log::new(text.as_bytes()).count(&mut seen, 1));
        assert_eq!((seen.system_calls, seen.needless_exits()), (1, 2));
    }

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
