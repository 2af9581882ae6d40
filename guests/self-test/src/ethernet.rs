//! The Pi's Ethernet controller, a GENET, through the hypervisor's filter. It needs no cable: the MAC
//! is set to receive what it sends.

use core::time::Duration;

use bartizan_guest::machine;
use bartizan_guest::mmio::Registers;

use crate::exits;
use crate::hardware::Ram;
use crate::report::Report;
use crate::wait::{delay, within};

const SYS_REV_CTRL: usize = 0x000;
const SYS_PORT_CTRL: usize = 0x004;
const SYS_RBUF_FLUSH_CTRL: usize = 0x008;
const EXT_RGMII_OOB_CTRL: usize = 0x08C;
const RBUF_CTRL: usize = 0x300;
const RBUF_TBUF_SIZE_CTRL: usize = 0x3B4;
const TBUF_CTRL: usize = 0x600;
const UMAC_CMD: usize = 0x808;
const UMAC_MAX_FRAME_LEN: usize = 0x814;
const UMAC_MDIO_CMD: usize = 0xE14;
const HFB_CTRL: usize = 0xFC00;

/// Each engine's registers start with its descriptors: a length and flags, and two words of address.
const RDMA: usize = 0x2000;
const TDMA: usize = 0x4000;
const DESCRIPTORS: usize = 256;
const DESCRIPTOR_BYTES: usize = 12;
const ADDRESS_LOW: usize = 4;
const ADDRESS_HIGH: usize = 8;
/// The last ring, which takes the frames that no pattern steers elsewhere.
const RING_NUMBER: usize = 16;
const RING: usize = DESCRIPTORS * DESCRIPTOR_BYTES + RING_NUMBER * 0x40;
const ENGINE_PTR: usize = RING;
const ENGINE_INDEX: usize = RING + 0x08;
const DRIVER_INDEX: usize = RING + 0x0C;
const BUF_SIZE: usize = RING + 0x10;
const START_ADDR: usize = RING + 0x14;
const END_ADDR: usize = RING + 0x1C;
const DONE_THRESHOLD: usize = RING + 0x24;
const FLOW_CONTROL: usize = RING + 0x28;
const DRIVER_PTR: usize = RING + 0x2C;
const DMA_RING_CFG: usize = RING + 0x40;
const DMA_CTRL: usize = RING + 0x44;
const DMA_SCB_BURST_SIZE: usize = RING + 0x4C;

/// More than a ring has, so that both wrap.
const FRAMES: u64 = 300;
const FRAME_WORDS: usize = 188;
/// The words in a page.
const PAGE: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(1);

/// `clock` is in MHz.
pub fn check(report: &mut Report, genet: Registers, clock: Option<u64>) {
    // Version 5 calls itself 6.
    let revision = genet.read(SYS_REV_CTRL);
    if revision >> 24 & 0xF != 6 {
        let details = format_args!("its revision reads as {revision:#x}, so nothing is checked");
        return report.check("Ethernet", false, details);
    }
    let ram = Ram::longest();
    let [outgoing, incoming] = [0, 1].map(|page| ram.part(page * PAGE..(page + 1) * PAGE));
    reset(genet);
    match (0..32).find_map(|address| Some((address, phy_id(genet, address)?))) {
        Some((address, id)) => {
            report.check("PHY", true, format_args!("{id:#x} at address {address}"))
        }
        None => report.check("PHY", false, format_args!("none answers")),
    }

    check_filter(report, genet, incoming);
    let own = incoming.address(0) as u32;
    exits::measure(report, clock, "exit, filtered write", || {
        exits::time_batch(|| {
            genet.write(RDMA + ADDRESS_LOW, own);
            true
        })
    });

    start_loopback(genet, outgoing, incoming);
    let send = |number| loop_back(genet, outgoing, incoming, number).map_err(|why| (number, why));
    match (0..FRAMES).try_for_each(send) {
        Ok(()) => report.check(
            "Ethernet",
            true,
            format_args!("{FRAMES} frames came back whole"),
        ),
        Err((number, why)) => report.check("Ethernet", false, format_args!("frame {number} {why}")),
    }
    // The hypervisor stops the engines when the domain ends. Until then they get nothing to do.
    genet.write(UMAC_CMD, 0);
}

/// The engines are stopped, so even an address that got through would do no harm.
fn check_filter(report: &mut Report, genet: Registers, buffer: Ram) {
    let bank = &machine().ram[0];
    let own = buffer.address(0);
    let tries = [
        (ADDRESS_LOW, own, bank.start - 8),
        (ADDRESS_LOW, own, bank.end - 8),
        (ADDRESS_HIGH, 0, 1),
    ];
    let is_kept_out = |engine: usize, (register, good, bad): (usize, usize, usize)| {
        genet.write(engine + register, good as u32);
        genet.write(engine + register, bad as u32);
        genet.read(engine + register) == good as u32
    };
    let each = [RDMA, TDMA].map(|engine| tries.map(|attempt| is_kept_out(engine, attempt)));
    let all = each.as_flattened().len();
    let refused = each
        .as_flattened()
        .iter()
        .filter(|&&refused| refused)
        .count();
    let details = format_args!("{refused} of {all} addresses outside the domain were refused");
    report.check("Ethernet's filter", refused == all, details);
}

const CMD_TX_RX_EN: u32 = 0b11;
const CMD_SPEED_1000: u32 = 2 << 2;
const CMD_PROMISC: u32 = 1 << 4;
const CMD_SW_RESET: u32 = 1 << 13;
const CMD_LCL_LOOP_EN: u32 = 1 << 15;

/// In loopback the receiver has a clock even if the PHY gives it none, and its reset needs one.
fn reset(genet: Registers) {
    const PORT_MODE_EXT_GPHY: u32 = 3;
    const UMAC_SW_RST: u32 = 1 << 1;
    for (register, value) in [
        (SYS_PORT_CTRL, PORT_MODE_EXT_GPHY),
        (SYS_RBUF_FLUSH_CTRL, UMAC_SW_RST),
        (SYS_RBUF_FLUSH_CTRL, 0),
        (UMAC_CMD, CMD_SW_RESET | CMD_LCL_LOOP_EN),
        (UMAC_CMD, CMD_LCL_LOOP_EN),
    ] {
        genet.write(register, value);
        delay(Duration::from_micros(100));
    }
}

fn phy_id(genet: Registers, address: u32) -> Option<u32> {
    const READ: u32 = 2 << 26;
    const READ_FAIL: u32 = 1 << 28;
    const START_BUSY: u32 = 1 << 29;
    let read = |register: u32| {
        let command = READ | address << 21 | register << 16;
        genet.write(UMAC_MDIO_CMD, command);
        genet.write(UMAC_MDIO_CMD, command | START_BUSY);
        within(TIMEOUT / 10, || genet.read(UMAC_MDIO_CMD) & START_BUSY == 0);
        let result = genet.read(UMAC_MDIO_CMD);
        (result & (START_BUSY | READ_FAIL) == 0).then_some(result & 0xFFFF)
    };
    Some(read(2)? << 16 | read(3)?).filter(|id| ![0, u32::MAX].contains(id))
}

fn start_loopback(genet: Registers, outgoing: Ram, incoming: Ram) {
    const RBUF_64B_EN: u32 = 1 << 0;
    const RBUF_ALIGN_2B: u32 = 1 << 1;
    const RGMII_LINK: u32 = 1 << 4;
    const OOB_DISABLE: u32 = 1 << 5;
    const RGMII_MODE_EN: u32 = 1 << 6;
    /// The start and the end of a frame, with no queue tag, to which the MAC adds the checksum.
    const WHOLE_FRAME: u32 = 0x6000 | 0x3F << 7 | 1 << 6;
    /// When to ask the sender to pause, and to go on, in free descriptors.
    const THRESHOLDS: u32 = 5 << 16 | 16;
    let change =
        |register, clear: u32, set| genet.write(register, genet.read(register) & !clear | set);

    genet.write(UMAC_MAX_FRAME_LEN, 1536);
    genet.write(HFB_CTRL, 0);
    genet.write(RBUF_TBUF_SIZE_CTRL, 1);
    change(RBUF_CTRL, RBUF_64B_EN, RBUF_ALIGN_2B);
    change(TBUF_CTRL, RBUF_64B_EN, 0);
    change(EXT_RGMII_OOB_CTRL, OOB_DISABLE, RGMII_LINK | RGMII_MODE_EN);

    let sent = (8 * FRAME_WORDS as u32) << 16 | WHOLE_FRAME;
    for (engine, buffer, status, flow) in
        [(RDMA, incoming, 0, THRESHOLDS), (TDMA, outgoing, sent, 0)]
    {
        let engine = genet.at(engine);
        // The descriptors are all alike, so it does not matter where the engine thinks that it is.
        for descriptor in (0..DESCRIPTORS).map(|index| engine.at(index * DESCRIPTOR_BYTES)) {
            descriptor.write(0, status);
            descriptor.write(ADDRESS_LOW, buffer.address(0) as u32);
            descriptor.write(ADDRESS_HIGH, 0);
        }
        for (register, value) in [
            (DMA_SCB_BURST_SIZE, 8),
            (START_ADDR, 0),
            (ENGINE_PTR, 0),
            (DRIVER_PTR, 0),
            (END_ADDR, (DESCRIPTORS * DESCRIPTOR_BYTES / 4 - 1) as u32),
            (BUF_SIZE, (DESCRIPTORS as u32) << 16 | 2048),
            (DONE_THRESHOLD, 1),
            (FLOW_CONTROL, flow),
            (DRIVER_INDEX, index(engine, ENGINE_INDEX).into()),
            (DMA_RING_CFG, 1 << RING_NUMBER),
            (DMA_CTRL, 2 << RING_NUMBER | 1),
        ] {
            engine.write(register, value);
        }
    }
    genet.write(
        UMAC_CMD,
        CMD_TX_RX_EN | CMD_SPEED_1000 | CMD_PROMISC | CMD_LCL_LOOP_EN,
    );
    delay(Duration::from_millis(10));
}

fn index(engine: Registers, register: usize) -> u16 {
    engine.read(register) as u16
}

/// Sends one frame, and compares what arrives.
fn loop_back(
    genet: Registers,
    outgoing: Ram,
    incoming: Ram,
    number: u64,
) -> Result<(), &'static str> {
    /// From a local address to everyone, with the EtherType for experiments.
    const HEADER: [[u8; 8]; 2] = [
        *b"\xFF\xFF\xFF\xFF\xFF\xFF\x02\0",
        *b"\0\0\0\x01\x88\xB5\0\0",
    ];
    let expected = |word: usize| match HEADER.get(word) {
        Some(&bytes) => u64::from_le_bytes(bytes),
        None => (number << 16 | word as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15),
    };
    let advance = |engine: Registers| {
        engine.write(
            DRIVER_INDEX,
            index(engine, DRIVER_INDEX).wrapping_add(1).into(),
        );
    };
    let is_idle = |engine| index(engine, ENGINE_INDEX) == index(engine, DRIVER_INDEX);
    let [receiver, transmitter] = [RDMA, TDMA].map(|engine| genet.at(engine));

    (0..FRAME_WORDS).for_each(|word| outgoing.write(word, expected(word)));
    outgoing.flush();
    incoming.flush();
    advance(transmitter);
    if !within(TIMEOUT, || is_idle(transmitter)) {
        return Err("was not sent");
    }
    if !within(TIMEOUT, || !is_idle(receiver)) {
        return Err("did not come back");
    }
    incoming.flush();
    // Two bytes of padding come first.
    let received = |word| incoming.read(word) >> 16 | incoming.read(word + 1) << 48;
    let is_whole = (0..FRAME_WORDS).all(|word| received(word) == expected(word));
    advance(receiver);
    is_whole.then_some(()).ok_or("came back changed")
}
