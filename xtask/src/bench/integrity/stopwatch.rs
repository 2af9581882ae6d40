//! Follows a monitor, as it ships, from one event to the next with breakpoints.
//!
//! No debugger can read the counter, so at each event the payload is made to ask its runtime for
//! the time. Those instructions are not subtracted. Times are microseconds.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bartizan_abi::call::MAILBOX_RECEIVE;
use bartizan_abi::machine::WATCH_WINDOW;
use bartizan_abi::monitor::call;
use bartizan_harness::Machine;
use bartizan_harness::machine::{Paused, Trap};
use bartizan_workspace as workspace;
use object::{Object, ObjectSection, SectionKind};

/// For QEMU. Idle time is skipped, so the host's speed does not reach the guest's clock. But a
/// breakpoint counts as idleness, and moves the clock on to the next timer: an unused network filter
/// has one every 100 microseconds.
pub const QEMU_ARGUMENTS: &str = "-icount shift=4,sleep=off -netdev hubport,id=unused,hubid=1 \
                                  -object filter-buffer,id=pace,netdev=unused,interval=100";

const SVC: u32 = 0xD400_0001;
const HVC: u32 = 0xD400_0002;
/// The bytes that a sweep reads with one instruction.
const PAIR: u64 = 16;

pub struct Stopwatch<'a> {
    paused: Paused<'a>,
    core: u32,
    /// Where the payload calls the runtime, and where the runtime calls the hypervisor.
    payload_calls: Vec<u64>,
    runtime_calls: Vec<u64>,
    /// Where each call has been seen. The programs make those that matter here in one place each.
    seen: BTreeMap<u64, u64>,
}

impl<'a> Stopwatch<'a> {
    /// Takes over a machine whose monitor runs on `core` alone.
    pub fn new(machine: &'a mut Machine, core: u32) -> Result<Self> {
        Ok(Self {
            payload_calls: places("kernel-integrity", SVC)?,
            runtime_calls: places("monitor-runtime", HVC)?,
            seen: BTreeMap::new(),
            paused: machine.pause()?,
            core,
        })
    }

    fn register(&mut self, name: &str) -> Result<u64> {
        self.paused.register(self.core, name)
    }

    /// Runs until the monitor is about to make one of the `wanted` calls, and returns which.
    fn until_call(&mut self, wanted: &[u64]) -> Result<u64> {
        let known: Option<Vec<_>> = wanted.iter().map(|it| self.seen.get(it).copied()).collect();
        let places =
            known.unwrap_or_else(|| [&self.payload_calls[..], &self.runtime_calls].concat());
        let traps = Vec::from_iter(places.iter().copied().map(Trap::Execute));
        loop {
            let pc = self.register("pc")?;
            if places.contains(&pc) {
                self.paused.run_until(&[Trap::Execute(pc + 4)])?;
            }
            self.paused.run_until(&traps)?;
            let pc = self.register("pc")?;
            let number = self.register("x0")?;
            ensure!(places.contains(&pc), "the monitor is not on its core");
            self.seen.insert(number, pc);
            if wanted.contains(&number) {
                return Ok(number);
            }
        }
    }

    /// The payload must be running.
    fn now(&mut self) -> Result<u64> {
        let pc = self.register("pc")?;
        let x0 = self.register("x0")?;
        let place = self.payload_calls[0];
        self.paused.set_register(self.core, "pc", place)?;
        self.paused.set_register(self.core, "x0", call::TIME)?;
        self.paused.run_until(&[Trap::Execute(place + 4)])?;
        let time = self.register("x0")?;
        self.paused.set_register(self.core, "pc", pc)?;
        self.paused.set_register(self.core, "x0", x0)?;
        Ok(time)
    }

    pub fn end_of_sweep(&mut self) -> Result<u64> {
        self.until_call(&[call::NEXT_JOB])?;
        self.now()
    }

    /// Follows [`Self::end_of_sweep`].
    pub fn start_of_sweep(&mut self) -> Result<u64> {
        let pc = self.register("pc")?;
        self.paused.run_until(&[Trap::Execute(pc + 4)])?;
        self.now()
    }

    /// `address` must not be in the last pair of its page.
    pub fn just_after_reading(&mut self, address: u64) -> Result<u64> {
        let next = (address + 1).next_multiple_of(PAIR);
        self.paused.run_until(&[Trap::Read(WATCH_WINDOW + next)])?;
        self.now()
    }

    /// Fails unless this sweep reports `address`.
    pub fn finding(&mut self, address: u64) -> Result<u64> {
        self.until_call(&[call::FINDING, call::NEXT_JOB])?;
        let is_found = (self.register("x0")?, self.register("x1")?) == (call::FINDING, address);
        ensure!(is_found, "the sweep after the write did not report it");
        self.now()
    }

    pub fn flip_bit(&mut self, address: u64) -> Result<()> {
        let byte = self.paused.read_memory(address, 1)?[0];
        self.paused.write_memory(address, &[byte ^ 1])
    }

    /// In the rest of this sweep. The timer's deadline tells when the payload's last slice began.
    pub fn longest_time_away_from_mailbox(&mut self) -> Result<u64> {
        let mut slices = vec![self.register("CNTV_CVAL_EL0")?];
        let mut is_over = false;
        while !is_over {
            is_over = self.until_call(&[call::NEXT_JOB, MAILBOX_RECEIVE.into()])? == call::NEXT_JOB;
            slices.push(self.register("CNTV_CVAL_EL0")?);
        }
        slices.dedup();
        let ticks = slices.windows(2).map(|pair| pair[1] - pair[0]).max();
        Ok(ticks.context("the mailbox was never read during a sweep")? * 16 / 1000)
    }
}

/// The addresses at which one of the monitor's programs has `instruction`.
fn places(program: &str, instruction: u32) -> Result<Vec<u64>> {
    let bytes = std::fs::read(workspace::build(&format!("bartizan-{program}"), program)?)?;
    let file = object::File::parse(&*bytes)?;
    let mut places = Vec::new();
    for section in file.sections().filter(|it| it.kind() == SectionKind::Text) {
        let words = (section.address()..)
            .step_by(4)
            .zip(section.data()?.as_chunks().0);
        let matching = words.filter(|(_, word)| **word == instruction.to_le_bytes());
        places.extend(matching.map(|(address, _)| address));
    }
    ensure!(!places.is_empty(), "{program} makes no calls");
    Ok(places)
}
