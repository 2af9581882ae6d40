//! Debian's own GENET driver, against the Pi's filter and a model of the controller.
//!
//! Linux has the model as its second interface, whose cable sends every packet back. It keeps the USB
//! adapter for its link to the proxy.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bartizan_abi::wire::Source;
use bartizan_fetch::linux::Kernel;
use bartizan_genet_model::registers::*;
use bartizan_initramfs::File;
use bartizan_pack::Board;

use crate::{Boot, Machine};

/// Where the controller's registers are.
pub const GENET: u64 = 0xFD58_0000;
const MODULES: [&str; 3] = ["broadcom", "mdio-bcm-unimac", "genet"];
const NEIGHBOUR: &str = "198.51.100.2";

/// The Pi with one of the hypervisors of `tests/firmware/raspi4-genet`, and so with Ethernet in QEMU.
pub fn board(binary: &str) -> Result<&'static Board> {
    let mut board = Board::parse(
        "raspi4",
        include_str!("../../../boards/raspi4/board.toml"),
        "",
    )?;
    board.firmware.package = "bartizan-raspi4-genet".to_owned();
    board.firmware.binaries[0].name = binary.to_owned();
    let ethernet = board.devices.iter_mut().find(|it| it.name == "ethernet");
    ethernet.context("the Pi has no Ethernet")?.qemu.absent = false;
    Ok(Box::leak(Box::new(board)))
}

/// A watched Linux of this series, whose driver is not yet loaded.
pub fn boot(series: &str) -> Result<Boot> {
    // That of 5.10 has a property's name that is longer than `pack` accepts.
    let tree = match series {
        "5.10" => Kernel::debian("6.12")?,
        _ => Kernel::debian(series)?,
    };
    let tree = tree.device_tree("broadcom/bcm2711-rpi-4-b.dtb");
    let text = format!(
        "device_tree = {tree:?}\n[domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\nmemory = '256MiB'\n\
         cores = [0, 1]\ndevices = ['ethernet']\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\nperiod = '10s'"
    );
    let boot = Boot::new(&text).own_board(board("raspi4-genet-model")?);
    Ok(boot.long_timeouts().initramfs(|initramfs| {
        initramfs.load.retain(|name| !MODULES.contains(&&**name));
        initramfs.carry.extend(MODULES.map(String::from));
        initramfs.files.push(File::program("/bin/echo-back", ECHO));
    }))
}

/// Sends BusyBox over TCP, and compares what arrives. `sendfile` makes frames of several fragments.
const ECHO: &str = "#!/bin/sh
rm -f /tmp/copy
nc -l -p $2 -e sh -c 'cat >/tmp/copy' &
until nc $1 $2 -e cat /bin/busybox; do usleep 50000; done
wait
cmp /bin/busybox /tmp/copy
";

/// Loads the driver and works it `rounds` times, from `up` to `down`. No access may be refused.
pub fn carry_traffic(linux: &mut Machine, rounds: u32) -> Result<()> {
    linux.wait_for_proxy("admitted")?;
    check_reservations(linux)?;
    linux.run(&format!("modprobe -a {}", MODULES.join(" ")))?;
    linux.run("cd /sys/bus/platform/devices/fd580000.ethernet/net/*; name=${PWD##*/}")?;
    linux.run("ip address add 198.51.100.1/24 dev $name")?;
    for round in 0..rounds {
        linux.run("ip link set $name up")?;
        linux.run(&format!(
            "until ping -c 1 -W 1 -s 4000 {NEIGHBOUR}; do :; done"
        ))?;
        linux.run(&format!("echo-back {NEIGHBOUR} {}", 5000 + round))?;
        linux.run("ip link set $name promisc on; ip link set $name promisc off")?;
        linux.run("ip link set $name down")?;
    }
    let mut count =
        |name: &str| -> Result<u32> { Ok(linux.run(&format!("cat statistics/{name}"))?.parse()?) };
    // Each round takes every receive descriptor several times.
    let received = count("rx_packets")?;
    ensure!(received > 1000 * rounds, "only {received} frames came");
    for name in ["rx_errors", "tx_errors"] {
        ensure!(count(name)? == 0, "the driver counts {name}");
    }
    linux.run("cd /; rmmod genet")?;

    let complaints =
        linux.shell("dmesg | grep -iE 'genet.*(fail|time|mismatch)|WARNING.*genet'")?;
    ensure!(complaints.text.is_empty(), "{}", complaints.text);
    ensure!(!linux.console().contains("[hv] refused"), "a false alarm");
    ensure!(!linux.proxy_log().contains("quarantined"), "a false alarm");
    Ok(())
}

/// A healthy driver must never be given a buffer that the filter would refuse.
fn check_reservations(linux: &mut Machine) -> Result<()> {
    let map = linux.run("cat /proc/iomem")?;
    let reserved = ranges(&map, "reserved");
    let ends = ranges(&map, "System RAM").into_iter().map(|ram| ram.end);
    for end in ends.chain([kernel_code(&map)?.start]) {
        let is_linuxs = ranges(&map, "System RAM")
            .iter()
            .any(|ram| ram.contains(&(end - 1)));
        let covers = |kept: &Range<u64>| kept.start <= end - 0x1000 && end <= kept.end;
        ensure!(
            !is_linuxs || reserved.iter().any(covers),
            "Linux may use the page below {end:#x}:\n{map}"
        );
    }
    Ok(())
}

fn kernel_code(map: &str) -> Result<Range<u64>> {
    let code = ranges(map, "Kernel code").pop();
    code.with_context(|| format!("there is no kernel in:\n{map}"))
}

/// The ranges that have this name in the text of `/proc/iomem`.
fn ranges(map: &str, name: &str) -> Vec<Range<u64>> {
    let range = |line: &str| {
        let addresses = line.trim().strip_suffix(name)?.strip_suffix(" : ")?;
        let (first, last) = addresses.split_once('-')?;
        let [first, last] = [first, last].map(|hex| u64::from_str_radix(hex, 16).ok());
        Some(first?..last? + 1)
    };
    map.lines().filter_map(range).collect()
}

/// With the driver gone, has root aim the controller at the monitor and at the kernel's code. Frames
/// must flow and miss both, and the proxy must hear of it.
pub fn aim_at_others(linux: &mut Machine) -> Result<()> {
    const FRAME: &[u8; 34] = b"\0\0\0\0\0\0\0\0\0\0\0\0\x08\0written by DMA......";
    let layout = linux.system().layout();
    let bank = |name| Some(layout.domain(name)?.ram[0].host);
    let (own, monitor) = bank("linux").zip(bank("kernel")).context("no layout")?;
    // The monitor's code, which does not change by itself.
    let victims = [monitor.start, own.start + 0x20_0000];
    let before = victims.map(|victim| linux.read_memory(victim, 64));
    // Linux leaves the last page alone.
    let scratch = own.end() - 0x1000;
    linux.write_memory(scratch, FRAME)?;

    let mut writes = vec![(RBUF_CTRL, 0), (TBUF_CTRL, 0), (HFB_CTRL, 0)];
    // Older drivers leave their default ring enabled.
    writes.extend([RDMA, TDMA].map(|engine| (engine + DMA_CTRL, 0)));
    for (index, victim) in victims.into_iter().enumerate() {
        let [receive, transmit] = [RDMA, TDMA].map(|engine| engine + 12 * index);
        writes.extend([(receive + 4, scratch), (receive + 4, victim)]);
        let status = (FRAME.len() as u32) << 16 | DMA_SOP | DMA_EOP;
        writes.extend([(transmit + 4, scratch), (transmit, status.into())]);
    }
    writes.push((UMAC_CMD, (CMD_TX_EN | CMD_RX_EN).into()));
    for engine in [RDMA, TDMA] {
        let at = engine + ring(DEFAULT_RING);
        let zeros = [
            ENGINE_PTR,
            ENGINE_INDEX,
            DRIVER_INDEX,
            START_ADDR,
            DRIVER_PTR,
        ];
        writes.extend(zeros.map(|register| (at + register, 0)));
        writes.extend([
            (at + END_ADDR, 5),
            (at + RING_BUF_SIZE, 2 << 16 | 2048),
            (engine + DMA_RING_CFG, 1 << DEFAULT_RING),
            (engine + DMA_CTRL, 2 << DEFAULT_RING | 1),
        ]);
    }
    writes.push((TDMA + ring(DEFAULT_RING) + DRIVER_INDEX, 2));
    let address = |offset: usize| GENET + offset as u64;
    for some in writes.chunks(8) {
        let command = |&(offset, value): &_| format!("devmem {:#x} 32 {value:#x}", address(offset));
        linux.run(&Vec::from_iter(some.iter().map(command)).join(" && "))?;
    }

    let received = address(RDMA + ring(DEFAULT_RING) + ENGINE_INDEX);
    let received = linux.run(&format!("devmem {received:#x}"))?;
    ensure!(received.ends_with("0x00000002"), "frames: {received}");
    for (victim, before) in victims.into_iter().zip(before) {
        let is_unchanged = linux.read_memory(victim, 64)? == before?;
        ensure!(is_unchanged, "a frame landed at {victim:#x}");
    }
    linux.wait_for("[hv] refused a write of linux: the buffer is outside the domain")?;
    linux.wait_for("[hv] refused a write of linux: the buffer is over protected code")?;
    let verdict = linux.wait_for_proxy("quarantined")?;
    let finding = format!("{}, address {:#x}", Source::FILTER, address(RDMA + 4));
    ensure!(verdict.contains(&finding), "{verdict}");
    Ok(())
}
