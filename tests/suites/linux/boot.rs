//! A healthy Linux: it boots, it works, and it raises no alarm.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener};

use bartizan_abi::wire::Source;
use bartizan_emulator::network::{GATEWAY, HOST};
use bartizan_harness::{Boot, Result, binary};
use bartizan_initramfs::{File, Initramfs};

use crate::device::{Device, GICV3, LONG_TIMEOUTS, Setup};

#[test]
fn linux_has_its_cores_a_network_and_a_shell_and_powers_off() -> Result<()> {
    let mut device = LONG_TIMEOUTS.admitted()?;
    // Field 39 of `stat` is the core that a process last ran on.
    let cores = "for mask in 1 2 4; do taskset $mask cut -d ' ' -f 39 /proc/self/stat; done";
    assert_eq!(device.run(cores)?, "0\n1\n2");
    assert_eq!(device.run("nproc")?, "3");
    // Resuming would overwrite the kernel that the monitor knows.
    assert_eq!(device.run("cat /sys/power/disk")?, "[disabled]");

    let netcat = device.netcat()?;
    device.run(&format!(
        "({netcat} -e sh -c 'read word; echo $word pong' &)"
    ))?;
    let mut stream = device.accept()?;
    stream.write_all(b"ping\n")?;
    assert_eq!(
        BufReader::new(stream)
            .lines()
            .next()
            .transpose()?
            .as_deref(),
        Some("ping pong")
    );

    // The default uplink leads to no other server, even on this machine.
    let other = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    other.set_nonblocking(true)?;
    let port = other.local_addr()?.port();
    for host in [GATEWAY, HOST] {
        device.run(&format!("! nc -w 1 {host} {port} </dev/null"))?;
    }
    assert_eq!(other.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    // Init adopts an orphan and reaps it, or this would wait for ever.
    device.run("p=$(sleep 999 >/dev/null & echo $!); grep -x 'PPid:.1' /proc/$p/status")?;
    device.run("kill $p; while [ -e /proc/$p ]; do usleep 10000; done")?;

    // Only a shell with job control gets its terminal back after Ctrl-Z.
    device.launch("sh -c 'echo $((6 * 7)) running; exec sleep 999'")?;
    device.expect("42 running")?;
    device.send("\x1a")?;
    assert!(device.run("jobs")?.contains("Stopped"));

    device.launch("poweroff")?;
    assert!(device.wait_for_exit()?.success());
    Ok(())
}

#[test]
#[ignore = "slow"]
fn linux_boots_on_a_cpu_with_every_feature() -> Result<()> {
    let mut device = GICV3.admitted_with(|boot| boot.cpu("max"))?;
    assert_eq!(device.run("nproc")?, "3");
    device.run("grep -qw atomics /proc/cpuinfo")?;
    assert_untainted(&mut device)
}

#[test]
#[ignore = "slow"]
fn linux_boots_without_a_device_that_a_neighbour_owns_and_cannot_touch_it() -> Result<()> {
    /// The PL061's first identification register, which reads 0x61.
    const GPIO_ID: &str = "0x9030fe0";
    let guest = binary("bartizan-test-guests", "test-guest")?;
    let neighbour = format!(
        r#"
        [domain.neighbour]
        kernel = {guest:?}
        memory = "4MiB"
        cores = [3]
        devices = ["gpio"]
        cmdline = "touch read {GPIO_ID}; sleep"
        "#
    );
    let mut machine = Boot::new(&(LONG_TIMEOUTS.linux() + &neighbour))
        .interleaved()
        .start()?;
    assert!(machine.wait_for("[neighbour] survived")?.ends_with("61"));
    assert_eq!(
        machine.run("find /sys/firmware/devicetree -name 'gpio*'")?,
        ""
    );
    machine.launch(&format!("devmem {GPIO_ID}"))?;
    let fault = machine.wait_for("[hv] fault in linux")?;
    assert!(fault.contains(&format!("address {GPIO_ID},")), "{fault}");
    Ok(())
}

/// Replaces the module `name` with a file that Linux refuses.
fn spoil(initramfs: &mut Initramfs, name: &str) {
    let modules = initramfs
        .module_dir
        .as_ref()
        .and_then(|dir| dir.file_name());
    let release = modules.expect("Debian's kernel has modules").display();
    let path = format!("/lib/modules/{release}/{name}.ko");
    initramfs.files.push(File::data(path, "not a module"));
}

#[test]
fn init_goes_no_further_if_it_cannot_ask_for_the_reference() -> Result<()> {
    let mut device = LONG_TIMEOUTS.start(|boot| {
        boot.interleaved()
            .initramfs(|ramfs| spoil(ramfs, "virtio_mmio"))
    })?;
    device.wait_for("[agent] cannot go on")?;
    device.wait_for_exit()?;
    assert_eq!(device.captured()?, [], "not even DHCP");
    Ok(())
}

#[test]
#[ignore = "slow"]
fn the_boards_drivers_load_after_the_reference_and_one_may_fail() -> Result<()> {
    let mut device = LONG_TIMEOUTS.admitted_with(|boot| {
        boot.interleaved().initramfs(|initramfs| {
            initramfs.load.insert(0, "dummy".into());
            spoil(initramfs, "dummy");
        })
    })?;
    device.expect("[kernel] reference taken")?;
    assert!(device.expect("[agent] cannot load")?.contains("dummy.ko"));
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_busy_linux_6_1_raises_no_alarm() -> Result<()> {
    raises_no_alarm_under_load(LONG_TIMEOUTS)
}

#[test]
#[ignore = "slow"]
fn a_busy_linux_6_12_raises_no_alarm() -> Result<()> {
    let kernel = "6.12";
    raises_no_alarm_under_load(Setup { kernel, ..GICV3 })
}

fn raises_no_alarm_under_load(setup: Setup) -> Result<()> {
    const MEBIBYTES: u64 = 4;
    let mut device = setup
        .admitted_with(|boot| boot.initramfs(|initramfs| initramfs.carry.push("dummy".into())))?;
    assert_eq!(
        device.wait_for_proxy("checks omitted")?,
        "checks omitted: program-measurement, allow-list, allow-list-enforcement, release-keys"
    );
    let repeat = |commands: &str| format!("for i in 1 2 3 4 5; do {commands}; done");
    let online = "/sys/devices/system/cpu/cpu2/online";
    let static_key = "/proc/sys/kernel/sched_schedstats";
    let loads = [
        "head -c 8000000 /dev/zero | sha256sum".to_owned(),
        "dd if=/dev/zero of=/dev/null bs=1 count=20000".to_owned(),
        format!(
            "{} -e dd if=/dev/zero bs=1M count={MEBIBYTES}",
            device.netcat()?
        ),
        repeat(&format!("echo 0 >{online}; echo 1 >{online}")),
        repeat("modprobe dummy; rmmod dummy"),
        repeat(&format!("echo 0 >{static_key}; echo 1 >{static_key}")),
    ];
    for (index, load) in loads.iter().enumerate() {
        device.run(&format!(
            "( (sh -ec '{load}' >/tmp/{index}.log 2>&1; echo $? >/tmp/{index}.status) &)"
        ))?;
    }
    let received = io::copy(&mut device.accept()?, &mut io::sink())?;
    assert_eq!(received, MEBIBYTES << 20);
    for index in 0..loads.len() {
        device.run(&format!(
            "until [ -s /tmp/{index}.status ]; do usleep 50000; done"
        ))?;
    }
    let statuses = device.run("cat /tmp/*.status")?;
    let logs = device.run("cat /tmp/*.log")?;
    assert_eq!(Vec::from_iter(statuses.lines()), ["0"; 6], "{logs}");

    assert_eq!(device.run("nproc")?, "3");
    assert_untainted(&mut device)?;
    device.assert_traffic_passes()?;
    assert!(!device.proxy_log().contains("unreachable"));

    let address = device.unused_table_entry()?;
    device.flip_bit(address, 0)?;
    device.expect_finding(Source::KERNEL_DATA, address)?;

    // A sweep reads this page once, and reports only its first changed byte. So each of these takes
    // a further sweep, and by the last a whole one has passed over all that the load patched.
    for byte in address + 1..=address + 2 {
        device.flip_bit(byte, 0)?;
        device.flip_bit(byte - 1, 0)?;
        device.wait_for(&format!("address {byte:#x} ("))?;
    }
    let console = device.console();
    let mut findings = console.lines().filter(|line| line.contains("finding: "));
    let expected = Source::KERNEL_DATA.to_string();
    assert_eq!(findings.find(|line| !line.contains(&expected)), None);
    Ok(())
}

/// Linux taints itself at any warning or oops.
fn assert_untainted(device: &mut Device) -> Result<()> {
    assert_eq!(device.run("cat /proc/sys/kernel/tainted")?, "0");
    Ok(())
}
