//! Pins and serial buses that domains share, in QEMU. `tests/pins` has the tests of their filter.

use bartizan_harness::machine::Trap;
use bartizan_harness::{Boot, Machine, Result, binary};
use bartizan_pack::Board;

use crate::rig::{boot, guest, register};

const GPFSEL0: u64 = 0xFE20_0000;
const GPFSEL1: u64 = 0xFE20_0004;
const GPFSEL2: u64 = 0xFE20_0008;
const GPSET: u64 = 0xFE20_001C;
const GPCLR: u64 = 0xFE20_0028;
const GPLEV: u64 = 0xFE20_0034;
const GPEDS: u64 = 0xFE20_0040;
const GPREN: u64 = 0xFE20_004C;
const PULLS_16_TO_31: u64 = 0xFE20_00E8;
/// The hypervisor reads this as it halts the board.
const PM_RSTS: u64 = 0xFE10_0020;
const UART3: u64 = 0xFE20_1600;
const UART4: u64 = 0xFE20_1800;
const I2C1: u64 = 0xFE80_4000;

/// The table of a base in which the test guest runs what is typed.
fn base(keys: &str) -> Result<String> {
    let kernel = binary("bartizan-test-guests", "test-guest")?;
    Ok(format!(
        "[domain.base]
role = 'base'
kernel = {kernel:?}
memory = '4MiB'
cores = [0]
{keys}
"
    ))
}

fn linux(series: &str, keys: &str) -> String {
    format!(
        "[domain.linux]
role = 'base'
kernel = 'debian:{series}'
memory = '256MiB'
         cores = [0, 1]
{keys}
"
    )
}

/// Types commands at the base, and waits for some text.
fn ask(machine: &mut Machine, commands: &str, text: &str) -> Result<String> {
    machine.wait_for("ready")?;
    machine.send(format!(
        "{commands}
"
    ))?;
    machine.expect(text)
}

/// Waits until the guest has said `text`. The console breaks a line that stalls.
fn guest_says(machine: &mut Machine, text: &str) -> Result<()> {
    machine.wait_until(text, |transcript| {
        let lines = transcript.console().lines();
        let said = String::from_iter(lines.filter_map(|line| line.strip_prefix("[guest] ")));
        said.contains(text).then_some(())
    })
}

/// The function, the level and the pull of a pin from 16 up.
fn pin(machine: &mut Machine, pin: u64) -> Result<[u32; 3]> {
    Ok([
        register(machine, GPFSEL0 + pin / 10 * 4)? >> (pin % 10 * 3) & 0b111,
        register(machine, GPLEV)? >> pin & 1,
        register(machine, PULLS_16_TO_31)? >> (pin % 16 * 2) & 0b11,
    ])
}

/// Sets a pin's level behind every domain's back. QEMU has one level for inputs and outputs.
fn raise(machine: &mut Machine, pin: u32) -> Result<()> {
    machine.write_memory(GPSET, &(1u32 << pin).to_le_bytes())?;
    assert_eq!(register(machine, GPLEV)? >> pin & 1, 1);
    Ok(())
}

/// Has Linux export pins, and returns with `$pin17` and the like naming their folders.
fn export(linux: &mut Machine, pins: &[u32]) -> Result<()> {
    linux.run("cd /sys/class/gpio; first=$(cat gpiochip*/base)")?;
    for pin in pins {
        linux.run(&format!(
            "echo $((first + {pin})) >export && pin{pin}=$PWD/gpio$((first + {pin}))"
        ))?;
    }
    Ok(())
}

/// Waits until Linux has taken so many interrupts of the one pin that it listens to.
fn await_edges(linux: &mut Machine, count: u32) -> Result<()> {
    let taken = "awk '/gpiolib/ { print $2 + $3 }' /proc/interrupts";
    linux.run(&format!(
        "until [ $({taken}) -ge {count} ]; do usleep 10000; done"
    ))?;
    assert_eq!(linux.run(taken)?, count.to_string());
    Ok(())
}

#[test]
fn each_domain_drives_its_own_pins_and_they_are_safe_whenever_it_does_not_run() -> Result<()> {
    let commands = format!("store {GPSET:#x} {:#x}; load {GPLEV:#x}", 1 << 17);
    let text = base(
        "pins = { 20 = 'low', 21 = 'high', 23 = 'pull-up' }
devices = ['uart4']",
    )? + &guest(2, &commands)?
        + "pins = { 17 = 'low', 18 = 'high', 22 = 'floating' }
devices = ['uart3']";
    let mut machine = boot(&text).start()?;
    let machine = &mut machine;
    guest_says(machine, &format!("holds {:#x};", 0b11 << 17))?;
    ask(machine, &format!("load {GPLEV:#x}"), "holds 0x200000;")?;
    let safe = [[1, 0, 2], [1, 1, 1], [0, 0, 1]];
    let own = |machine: &mut _| -> Result<_> {
        Ok([pin(machine, 20)?, pin(machine, 21)?, pin(machine, 23)?])
    };
    assert_eq!(own(machine)?, safe);
    // Both PL011s have their pins, in ALT4.
    assert_eq!(register(machine, GPFSEL0)?, 0o33_0033_0000);

    for (address, value, rule) in [
        (GPCLR, 1 << 17, "the pin is not the domain's"),
        (GPFSEL1, 1 << 12, "the pin is not the domain's"),
        (
            GPFSEL2,
            0b011 << 9,
            "the function is not one of the domain's devices",
        ),
        (UART4 + 0x80, 1, "no driver uses that register"),
    ] {
        let refusal = format!("[hv] refused a write of base: {rule}, address {address:#x}");
        ask(machine, &format!("store {address:#x} {value:#x}"), &refusal)?;
    }
    let unsafe_levels = format!(
        "store {GPSET:#x} 0x100000; store {GPCLR:#x} 0x200000; store {GPFSEL2:#x} 0x209;          store {GPFSEL1:#x} 0; store {PULLS_16_TO_31:#x} 0; echo done"
    );
    ask(machine, &unsafe_levels, "done")?;
    assert_eq!(own(machine)?, [[1, 1, 0], [1, 0, 0], [1, 0, 0]]);
    assert_eq!(register(machine, GPFSEL1)?, 0o110_440_000);

    // The neighbour's PL011 lies in the page of the base's own console.
    ask(machine, &format!("load {UART3:#x}"), "outside the domain")?;
    machine.expect("base started")?;
    assert_eq!(own(machine)?, safe);
    assert_eq!(pin(machine, 17)?, [1, 1, 2]);

    // The guest never stops, and the run ends under it.
    machine.expect("ready")?;
    machine.send(format!(
        "store {GPREN:#x} 0x800000; load {GPLEV:#x}; await 145; off\n"
    ))?;
    machine.expect("holds")?;
    let mut paused = machine.pause()?;
    paused.write_memory(GPSET, &(1u32 << 23).to_le_bytes())?;
    paused.run_until(&[Trap::Read(PM_RSTS)])?;
    assert_eq!(paused.read_memory(GPLEV, 4)?[2] & 0b110, 0b100);
    Ok(())
}

#[test]
fn a_polled_owner_gets_the_interrupts_of_its_pin_and_its_bus() -> Result<()> {
    let text = base(
        "pins = [23]
devices = ['i2c1']",
    )? + &guest(2, "")?
        + "pins = [22]
devices = ['i2c0']";
    let mut machine = boot(&text).start()?;
    let listen = format!("store {GPREN:#x} 0x800000; echo listening; await 145; load {GPEDS:#x}");
    ask(&mut machine, &listen, "listening")?;
    raise(&mut machine, 23)?;
    machine.expect("interrupt 145;")?;
    machine.expect("holds 0x800000;")?;
    machine.expect("ready")?;

    // A transfer of no bytes, with INTD.
    let transfer = format!("store {I2C1:#x} 0x8180; await 149; load {I2C1:#x}");
    ask(&mut machine, &transfer, "interrupt 149;")?;
    machine.expect("holds 0x8100;")?;
    assert_eq!(register(&mut machine, I2C1)?, 0x8000);
    Ok(())
}

#[test]
fn the_policy_governs_each_shared_device() -> Result<()> {
    let folder = crate::rig::Folder::new()?;
    let keys = "pins = [23]
devices = ['uart3', 'uart4']
on_fault = 'restart'";
    let least = boot(&base(keys)?).system()?.policy().text().to_owned();
    let is_kept = |line: &&str| {
        !line.starts_with("allow") || !line.contains("uart3") && !line.contains("pins")
    };
    let policy = Vec::from_iter(least.lines().filter(is_kept)).join(
        "
",
    );
    let path = folder.put("policy.te", policy.as_bytes())?;
    let mut machine = boot(&format!(
        "{}[policy]
file = {path:?}",
        base(keys)?
    ))
    .start()?;
    ask(&mut machine, &format!("load {UART4:#x}"), "holds")?;
    for address in [UART3, GPLEV] {
        machine.expect("ready")?;
        let fault = ask(&mut machine, &format!("load {address:#x}"), "fault in base")?;
        assert!(fault.contains(&format!("address {address:#x}")), "{fault}");
    }
    Ok(())
}

#[test]
#[ignore = "slow"]
fn linuxs_drivers_have_their_pins_and_bus_beside_an_rtos_and_are_never_refused() -> Result<()> {
    linux_beside_an_rtos("6.12")
}

#[test]
#[ignore = "slow"]
fn so_do_those_of_an_older_linux() -> Result<()> {
    linux_beside_an_rtos("6.1")
}

fn linux_beside_an_rtos(series: &str) -> Result<()> {
    let keys = "pins = { 20 = 'low', 23 = 'pull-down' }
devices = ['i2c0', 'i2c1', 'uart4']";
    let text = linux(series, keys)
        + &guest(2, &format!("store {GPSET:#x} {:#x}", 1 << 17))?
        + "pins = { 17 = 'low', 22 = 'input' }
devices = ['uart3', 'i2c5']";
    let sensor = ["-device", "tmp105,bus=i2c-bus.1,address=0x48"];
    let mut linux = boot(&text).qemu(sensor).start()?;
    export(&mut linux, &[20, 23])?;
    for foreign in [2, 14, 17, 42] {
        let attempt = linux.shell(&format!("echo $((first + {foreign})) >export"))?;
        assert!(attempt.text.contains("write error"), "{attempt:?}");
    }
    assert_eq!(linux.run("cat $pin20/direction")?, "out");
    linux.run("echo high >$pin20/direction; echo rising >$pin23/edge")?;
    assert_eq!(pin(&mut linux, 20)?, [1, 1, 2]);
    raise(&mut linux, 23)?;
    await_edges(&mut linux, 1)?;
    assert_eq!(linux.run("cat $pin23/value")?, "1");

    // The sensor's lower limit is 75 degrees at power-on. The driver needs interrupts for each step.
    linux.run("i2cset -y 1 0x48 2")?;
    assert_eq!(linux.run("i2cget -y 1 0x48")?, "0x4b");
    linux.run("stty -F /dev/ttyAMA4 9600; echo hello >/dev/ttyAMA4")?;

    assert_eq!(pin(&mut linux, 17)?, [1, 1, 2]);
    assert!(!linux.console().contains("refused"));
    assert_eq!(linux.run("dmesg | grep -ciE 'probe.*failed' || true")?, "0");
    Ok(())
}

/// The Pi with the hypervisor of `tests/firmware/raspi4-pins`.
fn modelled(text: &str) -> Result<Boot> {
    let description = include_str!("../../../boards/raspi4/board.toml");
    let mut board = Board::parse("raspi4", description, "")?;
    board.firmware.package = "bartizan-raspi4-pins".to_owned();
    board.firmware.binaries[0].name = "raspi4-pins".to_owned();
    Ok(Boot::new(text).own_board(Box::leak(Box::new(board))))
}

#[test]
#[ignore = "slow"]
fn with_a_model_of_the_chip_linux_and_an_rtos_interrupt_each_other_over_wires() -> Result<()> {
    // Each answers an edge from Linux with a pulse, which is over before any sample.
    let answer = format!(
        "await 145; load {GPEDS:#x}; store {GPEDS:#x} 0xffffffff;          store {GPSET:#x} 0x20000; store {GPCLR:#x} 0x20000"
    );
    let (data, mask) = (UART3, UART3 + 0x38);
    let commands = format!(
        "store {GPREN:#x} 0x400000; echo listening; {answer}; {answer};          store {mask:#x} 0x40; store {data:#x} 0x5a; await 153; load {data:#x}; sleep"
    );
    let text = linux(
        "6.12",
        "pins = { 20 = 'low', 23 = 'input' }
devices = ['uart4']",
    ) + &guest(2, &commands)?
        + "pins = { 17 = 'low', 22 = 'input' }
devices = ['uart3']";
    let mut linux = modelled(&text)?.start()?;
    guest_says(&mut linux, "listening")?;
    export(&mut linux, &[20, 23])?;
    linux.run("echo rising >$pin23/edge")?;
    for round in 1..=2 {
        linux.run("echo low >$pin20/direction; echo 1 >$pin20/value")?;
        await_edges(&mut linux, round)?;
    }
    let heard = format!("interrupt 145;{GPEDS:#x} holds 0x400000;");
    guest_says(
        &mut linux,
        &format!("{heard}{heard}interrupt 153;{data:#x} holds 0x5a;"),
    )?;
    hears_itself(&mut linux)
}

#[test]
#[ignore = "slow"]
fn with_that_model_linux_alone_holds_the_lines_and_the_console_is_polled() -> Result<()> {
    let keys = "pins = { 20 = 'low', 22 = 'input' }
devices = ['uart4']";
    let mut linux = modelled(&linux("6.12", keys))?.start()?;
    export(&mut linux, &[20, 22])?;
    linux.run("echo both >$pin22/edge; echo high >$pin20/direction")?;
    await_edges(&mut linux, 1)?;
    linux.run("echo 0 >$pin20/value")?;
    await_edges(&mut linux, 2)?;
    hears_itself(&mut linux)
}

/// Sends many times what the FIFO holds through the model's PL011, which takes both interrupts.
fn hears_itself(linux: &mut Machine) -> Result<()> {
    linux.run("exec 3<>/dev/ttyAMA4; stty raw -echo <&3; head -c 2000 /bin/busybox >/tmp/sent")?;
    linux.run("cat /tmp/sent >&3; head -c 2000 <&3 | cmp - /tmp/sent")?;
    assert!(!linux.console().contains("refused"));
    Ok(())
}
