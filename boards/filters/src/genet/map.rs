//! The registers that GENET's owner may use, and the rule that each is under.
//!
//! The list is what Linux's drivers use on a BCM2711. All else is left out, since it has no public
//! description: it may move data, and a read of it may be a bus error.

/// Where the receive engine's registers start. They are its descriptors, its rings and its controls.
pub const RDMA: usize = 0x2000;
/// Likewise the transmit engine's.
pub const TDMA: usize = 0x4000;
/// How many descriptors an engine has.
pub const DESCRIPTORS: usize = 256;
/// The words of a descriptor: length and status, then the address's low and high words.
pub const DESCRIPTOR_WORDS: usize = 3;
/// How many rings an engine has.
pub const RINGS: usize = 17;
/// The offset of an engine's first ring.
pub const FIRST_RING: usize = DESCRIPTORS * DESCRIPTOR_WORDS * 4;
/// The distance between two rings.
pub const RING_STRIDE: usize = 0x40;
/// The offset of an engine's controls.
const CONTROLS: usize = FIRST_RING + RINGS * RING_STRIDE;

/// An engine's mode for each ring: descriptors if the bit is set, and otherwise a buffer in RAM.
pub const DMA_RING_CFG: usize = CONTROLS;
/// An engine's enable, and above it one for each ring.
pub const DMA_CTRL: usize = CONTROLS + 0x04;
/// Its lowest bit says that the engine has stopped.
pub const DMA_STATUS: usize = CONTROLS + 0x08;

/// Has the MAC's reset.
pub const SYS_RBUF_FLUSH_CTRL: usize = 0x008;
/// The longest frame that the MAC takes whole.
pub const UMAC_MAX_FRAME_LEN: usize = 0x814;

/// A ring's registers. A pointer counts words from the engine's first descriptor.
pub mod ring {
    /// Where the engine is: `TDMA_READ_PTR` or `RDMA_WRITE_PTR`.
    pub const ENGINE_PTR: usize = 0x00;
    /// How many descriptors the ring has, and below that the bytes in each buffer.
    pub const BUF_SIZE: usize = 0x10;
    /// The ring's first word.
    pub const START_ADDR: usize = 0x14;
    /// The ring's last word.
    pub const END_ADDR: usize = 0x1C;
    /// Where the driver is: `TDMA_WRITE_PTR` or `RDMA_READ_PTR`.
    pub const DRIVER_PTR: usize = 0x2C;
    /// The four that have a high word after them.
    pub const POINTERS: [usize; 4] = [ENGINE_PTR, START_ADDR, END_ADDR, DRIVER_PTR];
}

/// What a register is to the filter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Unlisted,
    /// It has no say in where data goes.
    Plain,
    ReadOnly,
    /// Like [`Self::Plain`], but part of the MAC, which does not answer while it is held in reset.
    Mac,
    MacReadOnly,
    MaxFrameLength,
    /// How many units of 16 bytes of a frame are gathered before it moves on.
    Threshold,
    MacReset,
    Length,
    ReceiveAddress,
    TransmitAddress,
    HighAddress,
    /// One of a ring's that say which descriptors it has, or where it is among them.
    Geometry,
    RingModes,
    Control,
}

/// The kind of the aligned register at `offset`.
#[inline(always)]
pub(super) fn kind(offset: usize) -> Kind {
    match KINDS.get(offset / 4) {
        Some(&kind) => kind,
        // The 48 patterns that steer frames to rings, their enables and their lengths.
        None if matches!(offset, 0x8000..0xE000 | 0xFC00..=0xFC08 | 0xFC1C..=0xFC48) => Kind::Plain,
        None => Kind::Unlisted,
    }
}

/// The first and last register of each range below the engines.
#[rustfmt::skip]
const BELOW_ENGINES: &[(usize, usize, Kind)] = &[
    (0x0000, 0x0000, Kind::ReadOnly),       // SYS_REV_CTRL
    (0x0004, 0x0004, Kind::Plain),          // SYS_PORT_CTRL
    (SYS_RBUF_FLUSH_CTRL, SYS_RBUF_FLUSH_CTRL, Kind::MacReset),
    (0x0080, 0x0080, Kind::Plain),          // EXT_EXT_PWR_MGMT
    (0x008C, 0x008C, Kind::Plain),          // EXT_RGMII_OOB_CTRL
    (0x009C, 0x009C, Kind::Plain),          // EXT_GPHY_CTRL
    (0x0200, 0x0214, Kind::Plain),          // the first interrupt's status and mask
    (0x0240, 0x0254, Kind::Plain),          // the second's
    (0x0300, 0x0300, Kind::Plain),          // RBUF_CTRL
    (0x0308, 0x0308, Kind::Threshold),      // RBUF_PKT_RDY_THLD
    (0x030C, 0x030C, Kind::ReadOnly),       // RBUF_STATUS
    (0x0314, 0x0314, Kind::Plain),          // RBUF_CHK_CTRL
    (0x0394, 0x039C, Kind::Plain),          // two counts of errors, and RBUF_ENERGY_CTRL
    (0x03B4, 0x03B4, Kind::Plain),          // RBUF_TBUF_SIZE_CTRL
    (0x0600, 0x0600, Kind::Plain),          // TBUF_CTRL
    (0x0610, 0x0610, Kind::Threshold),      // TBUF_PKT_RDY_THLD
    (0x0614, 0x0614, Kind::Plain),          // TBUF_ENERGY_CTRL
    (0x0808, 0x0810, Kind::Mac),            // UMAC_CMD, and the MAC's address
    (UMAC_MAX_FRAME_LEN, UMAC_MAX_FRAME_LEN, Kind::MaxFrameLength),
    (0x0844, 0x0844, Kind::MacReadOnly),    // UMAC_MODE
    (0x0864, 0x086C, Kind::Mac),            // energy-efficient Ethernet
    (0x0B34, 0x0B34, Kind::Mac),            // UMAC_TX_FLUSH
    (0x0C00, 0x0C70, Kind::MacReadOnly),    // counts of what was received
    (0x0C80, 0x0CF0, Kind::MacReadOnly),    // of what was sent
    (0x0D00, 0x0D0C, Kind::MacReadOnly),    // and of runts
    (0x0D80, 0x0D80, Kind::Mac),            // UMAC_MIB_CTRL
    (0x0E14, 0x0E18, Kind::Mac),            // MDIO
    (0x0E20, 0x0E28, Kind::Mac),            // magic packets
    (0x0E38, 0x0E38, Kind::Mac),            // UMAC_MDF_ERR_CNT
    (0x0E50, 0x0ED8, Kind::Mac),            // the 17 addresses that it receives for
];

/// A table up to the last engine's end, so that each register there costs the same few instructions.
static KINDS: [Kind; (TDMA + CONTROLS + 0x40) / 4] = {
    let mut kinds = [Kind::Unlisted; _];
    let mut index = 0;
    while index < BELOW_ENGINES.len() {
        let (first, last, kind) = BELOW_ENGINES[index];
        list(&mut kinds, first, last, kind);
        index += 1;
    }
    list_engine(&mut kinds, RDMA, Kind::ReceiveAddress);
    list_engine(&mut kinds, TDMA, Kind::TransmitAddress);
    // Each ring's time-out, and then each pattern's ring.
    let receive = RDMA + CONTROLS;
    list(&mut kinds, receive + 0x2C, receive + 0x8C, Kind::Plain);
    // The arbiter's mode and priorities.
    let transmit = TDMA + CONTROLS;
    list(&mut kinds, transmit + 0x2C, transmit + 0x38, Kind::Plain);
    kinds
};

const fn list(kinds: &mut [Kind], mut offset: usize, last: usize, kind: Kind) {
    while offset <= last {
        kinds[offset / 4] = kind;
        offset += 4;
    }
}

const fn list_engine(kinds: &mut [Kind], engine: usize, address: Kind) {
    let mut word = engine / 4;
    while word < (engine + FIRST_RING) / 4 {
        kinds[word] = Kind::Length;
        kinds[word + 1] = address;
        kinds[word + 2] = Kind::HighAddress;
        word += DESCRIPTOR_WORDS;
    }
    let mut at = engine + FIRST_RING;
    while at < engine + CONTROLS {
        kinds[(at + ring::ENGINE_PTR) / 4] = Kind::Geometry;
        // The two indices, which only count descriptors.
        list(kinds, at + 0x08, at + 0x0C, Kind::Plain);
        kinds[(at + ring::BUF_SIZE) / 4] = Kind::Geometry;
        kinds[(at + ring::START_ADDR) / 4] = Kind::Geometry;
        kinds[(at + ring::END_ADDR) / 4] = Kind::Geometry;
        // When to interrupt, and flow control.
        list(kinds, at + 0x24, at + 0x28, Kind::Plain);
        kinds[(at + ring::DRIVER_PTR) / 4] = Kind::Geometry;
        at += RING_STRIDE;
    }
    kinds[(engine + DMA_RING_CFG) / 4] = Kind::RingModes;
    kinds[(engine + DMA_CTRL) / 4] = Kind::Control;
    kinds[(engine + DMA_STATUS) / 4] = Kind::ReadOnly;
    // DMA_SCB_BURST_SIZE.
    kinds[(engine + CONTROLS + 0x0C) / 4] = Kind::Plain;
}
