//! The guest that tests and measures the hypervisor, written from Arm's specifications.
//!
//! It runs the commands on its command line, and then those typed on its console, where it prints
//! `ready` whenever it waits for a line. `;` separates commands, and [`run`] lists them.

#![no_std]
#![no_main]

mod bench;
mod calls;
mod check;
mod clock;
mod device;
mod genet;
mod gic;
mod helper;
mod hostile;
mod latency;
mod paging;
mod policy;
mod psci;
mod random;
mod registers;
mod reset;
mod scaling;
mod shell;
mod slices;
mod supervision;
mod witness;

use bartizan_guest::psci::{Conduit, power_off};
use bartizan_guest::{exception, machine, println};
use shell::Words;

bartizan_guest::entry!(main);

fn main() {
    let commands = machine().arguments.split(';');
    let is_setting = |command: &&str| command.contains('=');
    commands.filter(|text| !is_setting(text)).for_each(run);
    loop {
        shell::read_line().split(';').for_each(run);
    }
}

fn run(command: &str) {
    let mut words = Words::new(command);
    match words.word() {
        "" => {}
        "off" => power_off(),
        "sleep" => exception::sleep_until(|| false),
        "echo" => println!("{}", words.rest()),
        "bench" => bench::exits(words.number()),
        "bench-genet" => genet::bench(words.number()),
        "bench-scaling" => scaling::bench::run(),
        "policy" => policy::run(words),
        "serve" => scaling::remote::serve(),
        "bench-slices" => assert!(slices::bench::run(words.number() as u64).is_ok()),
        "serve-in-slices" => slices::serve(),
        "paging" => paging::run(words),
        "supervision" => supervision::run(words),
        "latency" => latency::run(words),

        "check" => words.for_each(check_group),
        "timeout" => check::set_timeout(words.number()),
        "use-smc" => psci::use_conduit(Conduit::Smc),

        "witness" => witness::watch(),
        "snapshot" => reset::snapshot(),
        "dirty" => reset::dirty(),
        "leave-clock-active" => gic::device::leave_active(),
        "reset" => reset::request(words.word()),
        "on" => helper::run_and_wait(words.number(), || run(words.rest())),

        "store" => device::store(words.number(), words.number()),
        "load" => device::load(words.number()),
        "await" => device::await_interrupt(words.number() as u32),

        "touch" => hostile::memory::touch(words.word(), words.number()),
        "meddle" => hostile::interrupts::meddle(),
        "listen" => hostile::interrupts::listen(),
        "aim-psci" => hostile::interrupts::aim_psci(),
        "poke-system" => hostile::system::poke(),
        "fuzz-calls" => hostile::fuzz::calls(words.number()),
        "fuzz-device" => hostile::fuzz::device(words.range(), words.number(), words.number()),
        "echo-by-mailbox" => hostile::mailbox::echo(words.number()),
        "ring-for-ever" => hostile::mailbox::ring_for_ever(words.number()),
        "dma" => hostile::dma::start(words.word(), words.number()),
        "finish-dma" => hostile::dma::finish(),
        "print" => hostile::console::print_bytes(words.word()),
        "flood" => hostile::console::flood(),
        unknown => panic!("there is no command {unknown:?}"),
    }
}

fn check_group(name: &str) {
    check::run(match name {
        "state" => gic::state::CHECKS,
        "priority" => gic::priority::CHECKS,
        "nesting" => gic::nesting::CHECKS,
        "sgi" => gic::sgi::CHECKS,
        "routing" => gic::routing::CHECKS,
        "migration" => gic::routing::MIGRATION_CHECKS,
        "lines" => gic::lines::CHECKS,
        "device" => gic::device::CHECKS,
        "storm" => gic::storm::CHECKS,
        "psci" => psci::CHECKS,
        "psci-options" => psci::OPTION_CHECKS,
        "calls" => calls::CHECKS,
        "monitor-calls" => calls::MONITOR_CHECKS,
        "registers" => registers::CHECKS,
        other => (scaling::group(other).or(slices::group(other))).expect("there is no such group"),
    });
}
