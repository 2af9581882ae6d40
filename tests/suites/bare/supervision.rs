//! Watchdogs, restarts, a guest's own aborts and cycle counter, and its share of doorbells.
//!
//! QEMU counts time in instructions here, so a busy host cannot make a guest late.

use bartizan_harness::{Boot, Machine, Result};

use crate::rig::{domain, lines_of, number_after};

const COUNTING: [&str; 2] = ["-icount", "shift=4,sleep=off"];

/// Runs the test guest's `supervision` commands until the run ends.
fn run(boot: impl FnOnce(&str) -> Boot, commands: &[&str], keys: &str) -> Result<Machine> {
    let commands = commands.iter().map(|it| format!("supervision {it}; "));
    let system = domain("rtos", &[1], &(String::from_iter(commands) + "off"), keys)?;
    let mut machine = boot(&system).qemu(COUNTING).start()?;
    machine.wait_for_exit()?;
    Ok(machine)
}

fn hypervisors(machine: &mut Machine) -> Vec<String> {
    let lines = lines_of(machine.console(), "hv").filter(|line| line.contains("rtos"));
    lines
        .map(|line| line.split(", ").next().unwrap_or(line).into())
        .collect()
}

fn a_hung_guest_restarts_ever_later_and_is_then_given_up(board: &str, more: &str) -> Result<()> {
    let commands = [
        "cause",
        "cycles",
        "after board supervision feed 15",
        "after board supervision refresh 15",
        "after board supervision lengthen",
        "after board supervision stop",
        "hang",
    ];
    let keys = format!(
        "watchdog = '100ms'\nwatchdog_boot = '2s'\non_fault = 'restart'\nmax_restarts = 3\nrestart_delay = '10s'\n{more}"
    );
    let mut machine = run(|system| Boot::new(system).board(board), &commands, &keys)?;
    let expired = "fault in rtos on core 0: watchdog expired";
    let hint = "hint for rtos: its driver cannot stop the watchdog";
    let mut said = hypervisors(&mut machine);
    said.retain(|line| !line.starts_with("rtos waits "));
    let again = [expired, "rtos restarting", "rtos started"];
    let end = [expired, "giving up on rtos", "rtos stopped"];
    let first = [
        "rtos started",
        expired,
        hint,
        "rtos restarting",
        "rtos started",
    ];
    assert_eq!(said, [&first[..], &again, &again, &end].concat());

    let console = machine.console();
    let lines =
        |start| lines_of(console, "rtos").filter(move |line: &&str| line.starts_with(start));
    let boots = Vec::from_iter(lines("cause "));
    let causes = [
        "board, failures 0, status 1",
        "watchdog, failures 1, status 5",
        "watchdog, failures 2",
        "watchdog, failures 3",
    ];
    assert!(
        boots.len() == 4
            && boots
                .iter()
                .zip(causes)
                .all(|(line, cause)| line.contains(cause)),
        "{boots:?}"
    );
    let fed = lines("fed ").next_back().expect("it was fed");
    let times = [fed, boots[1], boots[2], boots[3]].map(|line| number_after(line, "at ").unwrap());
    // The watchdog's time, then the back-off, then less than a second to load and start it.
    for (pair, least) in times
        .windows(2)
        .zip([100, 2000 + 10_000 - 100, 2000 + 20_000 - 100])
    {
        assert!(
            (least..least + 1000).contains(&(pair[1] - pair[0])),
            "{times:?}"
        );
    }
    for line in lines("cycles ") {
        assert!(
            line.starts_with("cycles from 0 to ") && number_after(line, "to ")? >= 20_000,
            "{line}"
        );
    }
    assert_eq!(lines("cycles ").count(), 4);
    Ok(())
}

#[test]
fn a_hung_paged_guest_is_supervised() -> Result<()> {
    let paging = "paging = { local = '2MiB', mode = 'hashed' }";
    a_hung_guest_restarts_ever_later_and_is_then_given_up("qemu-virt", paging)
}

#[test]
fn a_hung_guest_on_the_pi_is_supervised() -> Result<()> {
    a_hung_guest_restarts_ever_later_and_is_then_given_up("raspi4", "")
}

#[test]
fn a_guest_can_take_its_strays_as_aborts_unless_its_handler_is_lost() -> Result<()> {
    let commands = [
        "cycles",
        "stray 0x3000000",
        "lose-vectors",
        "stray 0x3000000",
    ];
    let boot = |system: &str| Boot::new(system).gic(3).cpu("max");
    let mut machine = run(boot, &commands, "stray_access = 'abort'")?;
    let said = Vec::from_iter(lines_of(machine.console(), "rtos").map(str::to_owned));
    // A synchronous external abort with no change of level, for a read and for a write.
    assert_eq!(
        said,
        [
            "no cycle counter",
            "aborts 0x96000010 and 0x96000050 at 0x3000004"
        ]
    );
    let fault = "fault in rtos on core 0: execute outside the domain";
    assert_eq!(hypervisors(&mut machine)[..2], ["rtos started", fault]);
    Ok(())
}

#[test]
fn a_flood_of_doorbells_gets_no_more_than_its_share() -> Result<()> {
    const COUNTS: u64 = 2_000_000;
    /// An exit and a doorbell take no fewer instructions than this, each of which is a count.
    const LEAST_COST: u64 = 400;
    let commands = format!("latency count-doorbells {COUNTS}");
    let system = [
        domain("narrow", &[0], &commands, "doorbell_share = '2%'")?,
        domain("usual", &[1], &commands, "")?,
        domain("first", &[2], "latency ring", "")?,
        domain("second", &[3], "latency ring", "")?,
        "[channel.a]\nbetween = ['first', 'narrow']\n[channel.b]\nbetween = ['second', 'usual']"
            .into(),
    ];
    let mut machine = Boot::new(&system.concat()).qemu(COUNTING).start()?;
    let mut counts = Vec::new();
    for (name, share) in [("narrow", 50), ("usual", 8)] {
        let count = number_after(
            &machine.wait_for(&format!("[{name}] doorbells "))?,
            "doorbells ",
        )?;
        assert!(
            count > 1 && count * LEAST_COST * share <= COUNTS,
            "{name} had {count}"
        );
        counts.push(count);
    }
    assert!(counts[0] < counts[1], "{counts:?}");
    Ok(())
}
