//! The monitor domain's first program, at EL1.
//!
//! It runs with interrupts masked throughout. They only end a sleep or the payload's slice, so
//! nothing here is ever re-entered.

#![no_std]
#![no_main]

mod board;
mod boot;
mod console;
mod gic;
mod hypervisor;
mod mmio;
mod payload;
mod payload_memory;
mod timer;

use core::fmt;
use core::panic::PanicInfo;

use aarch64_cpu::asm::barrier;
use bartizan_abi::call;
use bartizan_abi::detail::Detail;
use bartizan_abi::image::Span;
use bartizan_abi::mailbox::Buffer;
use bartizan_abi::measure::{Digest, State};
use bartizan_abi::monitor::PayloadHeader;
use bartizan_abi::policy::{MAX_LINE, Outcome};
use bartizan_abi::supervision::Failure;
use bartizan_abi::wire::Finding;
use bartizan_monitor_runtime::{Exit, Instant, Job, Machine, Monitor, Platform, layout};

use crate::boot::StaticMemory;
use crate::gic::{Gic, Listen};
use crate::payload::PayloadContext;
use crate::payload_memory::PayloadMemory;

/// Runs once the MMU is on, with a configuration that has been checked.
fn main(memory: StaticMemory) -> ! {
    let config = memory.config;
    let every = config.introduction.every();
    let mut hardware = Hardware {
        gic: Gic::new(config.gic_version),
        payload: PayloadContext::new(0),
        payload_memory: PayloadMemory::new(memory.tables, layout::environment(config)),
        is_scheduled: every.is_some(),
        board: config.release().map(board::Hardware::new),
    };
    let monitor = Monitor::new(
        config,
        memory.policy,
        memory.staging,
        memory.chunk,
        &mut hardware,
    );
    let mut monitor = monitor.unwrap_or_else(|why| {
        console::line(format_args!("refusing to start: {why}"));
        // A release that must not run takes its Linux with it, and one on trial makes way for the old.
        if let Some(machine) = hardware.machine() {
            machine.power_off();
        }
        hypervisor::power_off()
    });
    let period = every.map_or(config.period_ms, |every| every.as_millis() as u64);
    console::line(format_args!("ready, checking every {period} ms"));
    loop {
        monitor.turn(&mut hardware);
    }
}

/// A monitor that stops is silent, and silence shuts the gate.
fn refuse(why: &dyn fmt::Display) -> ! {
    console::line(format_args!("refusing to start: {why}"));
    hypervisor::power_off()
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    console::line(format_args!("runtime {info}"));
    hypervisor::power_off()
}

/// The real [`Platform`].
struct Hardware {
    gic: Gic,
    payload: PayloadContext,
    payload_memory: PayloadMemory,
    is_scheduled: bool,
    board: Option<board::Hardware>,
}

impl Hardware {
    /// Runs `wait`, which the deadline or an interrupt that is listened for brings to an end.
    fn until<T>(
        &mut self,
        deadline: Option<Instant>,
        listen: Listen,
        wait: impl FnOnce(&mut PayloadContext) -> T,
    ) -> T {
        self.gic.listen(listen);
        timer::set(deadline);
        // GICv2's priority mask is a memory-mapped register. The write has to be complete before
        // the wait begins, or the old mask would decide what ends the wait.
        barrier::dsb(barrier::SY);
        let result = wait(&mut self.payload);
        timer::set(None);
        self.gic.acknowledge();
        result
    }
}

impl Platform for Hardware {
    fn now(&self) -> Instant {
        timer::now()
    }

    fn generation(&mut self) -> u64 {
        // The payload's reads have to be complete first. One that came after the call could see
        // a reset's writes, and still be credited to the generation before.
        barrier::dsb(barrier::SY);
        hypervisor::generation()
    }

    fn take_alarm(&mut self) -> Option<(Finding, Detail)> {
        hypervisor::take_alarm()
    }

    fn take_failure(&mut self, from: u64) -> Option<(u64, Failure)> {
        hypervisor::take_failure(from)
    }

    fn enforce(&mut self, settings: Span, generation: u64) -> Result<(), call::Error> {
        hypervisor::enforce(settings, generation)
    }

    fn receive(&mut self, buffer: &mut Buffer) -> Result<usize, call::Error> {
        hypervisor::receive(buffer)
    }

    fn send(&mut self, datagram: &[u8]) -> Result<(), call::Error> {
        hypervisor::send(datagram)
    }

    fn load_policy(&mut self, table: &[u8], version: u64) -> Result<Outcome, call::Error> {
        hypervisor::load_policy(table, version)
    }

    fn take_audit(&mut self, line: &mut [u8; MAX_LINE]) -> Option<usize> {
        hypervisor::take_audit(line)
    }

    fn admit_payload(&mut self, file: &Digest) -> bool {
        hypervisor::admit_payload(file)
    }

    fn read_state(&mut self) -> Option<State> {
        hypervisor::read_state()
    }

    fn read_list(&mut self, offset: u64, into: &mut [u8]) -> Option<usize> {
        hypervisor::read_list(offset, into)
    }

    fn retire(&mut self, digest: &Digest) -> Option<()> {
        hypervisor::retire(digest)
    }

    fn list_anew(&mut self, each_path: bool) -> Option<u64> {
        hypervisor::list_anew(each_path)
    }

    fn control(&mut self, buffer: &mut [u8], length: usize) -> Option<usize> {
        hypervisor::control(buffer, length)
    }

    fn read_console(&mut self, into: &mut [u8]) -> Option<(usize, u64)> {
        hypervisor::read_console(into)
    }

    fn release(&mut self, restart: bool) -> Result<(), call::Error> {
        hypervisor::release(restart)
    }

    fn install(&mut self, header: &PayloadHeader, image: &[u8]) {
        self.payload_memory.install(header, image);
        self.payload = PayloadContext::new(header.entry);
    }

    fn erase(&mut self) {
        self.payload_memory.erase();
        self.payload = PayloadContext::new(0);
    }

    fn assign(&mut self, job: Job) {
        self.payload.assign(job);
    }

    fn run_payload(&mut self, deadline: Instant) -> Exit {
        self.until(Some(deadline), Listen::Timer, PayloadContext::run)
    }

    fn sleep(&mut self, deadline: Option<Instant>) {
        if self.is_scheduled {
            hypervisor::sleep(deadline.map_or(u64::MAX, timer::ticks_at))
        } else {
            self.until(deadline, Listen::TimerAndDoorbell, |_| gic::wait())
        }
    }

    fn machine(&mut self) -> Option<&mut dyn Machine> {
        Some(self.board.as_mut()?)
    }

    fn log(&mut self, line: fmt::Arguments) {
        console::line(line);
    }
}
