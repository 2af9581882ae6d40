//! Tests a board from inside a domain that has all its cores, and prints a report to paste into a bug.
//!
//! Each check prints its line as it ends, and every wait is a bounded poll, so a part that is broken
//! gives a line rather than silence. What an emulator cannot show is `absent`, and never `ok`.

#![no_std]
#![no_main]

mod barriers;
mod board;
mod caches;
mod card;
mod clock;
mod ethernet;
mod exits;
mod hardware;
mod interrupts;
mod memory;
mod report;
mod start;
mod stress;
mod wait;

use bartizan_guest::{machine, println};

use self::report::Report;

bartizan_guest::entry!(main);

fn main() {
    let mut report = Report::begin();
    board::repeat_survey(&mut report);
    machine().gic.init_distributor();
    let cores_work = start::check(&mut report);
    memory::check(&mut report);
    let clock = clock::check(&mut report);
    if cores_work {
        exits::check(&mut report, clock);
    }
    for (name, registers) in board::filtered_devices() {
        match (name, registers) {
            ("ethernet", Ok(registers)) => ethernet::check(&mut report, registers, clock),
            ("sd", Ok(registers)) => card::check(&mut report, registers),
            (_, Ok(_)) => report.absent(name, format_args!("there is no check for this device")),
            (_, Err(why)) => report.absent(
                name,
                format_args!("{why}, so neither it nor its filter is checked"),
            ),
        }
    }
    if cores_work {
        println!("stress: three checks of {:?} each", stress::duration());
        caches::check(&mut report);
        barriers::check(&mut report);
        interrupts::check(&mut report);
        clock::check_when_hot(&mut report);
    } else {
        report.absent(
            "exits and stress",
            format_args!("they need every core, timer and SGI"),
        );
    }
    report.end();
}
