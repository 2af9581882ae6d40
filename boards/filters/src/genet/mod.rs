//! The filter of the BCM2711's Ethernet controller, a GENET of version 5.
//!
//! The controller keeps its descriptors in its own registers, so every address passes through here.
//! Two things hold at every moment, and so whenever an engine looks:
//!
//! - every descriptor, whether or not a ring has it, leads to [`REACH`] bytes of the owner's RAM;
//! - an engine takes nothing but a descriptor for an address.
//!
//! The chip has no public manual. Where Linux's, U-Boot's and Broadcom's drivers leave its behaviour
//! open, the rules assume the worst.

mod buffers;
mod engine;
mod map;
mod stop;

use self::buffers::Buffers;
use self::engine::{CONTROL_BITS, Engine};
use self::map::{Kind, RDMA, TDMA, UMAC_MAX_FRAME_LEN};
pub use self::stop::stop;
use crate::{Filter, Memory, Refusal, Registers};

/// The bytes from a buffer's address on that an engine may touch. A length has 12 bits, and Linux has
/// seen one exceed its buffer. `dma.overrun` in `board.toml` keeps Linux's buffers this far from
/// what is not theirs.
pub const REACH: u64 = 0x1000;

/// A frame is stored after a status block and two bytes of padding, and may keep its checksum.
const LONGEST_FRAME: u32 = REACH as u32 - (64 + 2 + 4);
/// 3,840 bytes, which leave room for the status block.
const LARGEST_THRESHOLD: u32 = 0xF0;
/// What Linux sets.
const USUAL_FRAME: u32 = 1536;
/// The bits of a descriptor's first word that lie above its length.
const ABOVE_LENGTH: u32 = 0xF000_0000;
/// In `SYS_RBUF_FLUSH_CTRL`.
const UMAC_SW_RST: u32 = 1 << 1;
const RX_FLUSH: u32 = 1 << 0;

/// Why an access is refused.
pub mod rule {
    use crate::Refusal;

    /// The register, or a bit of it, is not one that Linux uses.
    pub const UNLISTED: Refusal = Refusal("the register or bit is not listed");
    /// A descriptor would lead out of the owner's RAM.
    pub const FOREIGN_BUFFER: Refusal = Refusal("the buffer is outside the domain");
    /// A frame would be received over what a monitor protects.
    pub const PROTECTED_BUFFER: Refusal = Refusal("the buffer is over protected code");
    /// An address has two words, and an engine could read it between the writes. With the high one
    /// always zero, the low one can be judged alone.
    pub const HIGH_ADDRESS: Refusal = Refusal("the buffer is above 4 GiB");
    /// A descriptor, a ring or the MAC would allow more than [`REACH`](super::REACH) bytes.
    pub const TOO_LONG: Refusal = Refusal("the length is over 4 KiB");
    /// A ring's pointers would be addresses in RAM.
    pub const RING_MODE: Refusal = Refusal("a ring is not in descriptor mode");
    /// The engine would take other registers for a descriptor.
    pub const POINTER_BEYOND_DESCRIPTORS: Refusal = Refusal("the pointer is past the descriptors");
    /// The engine would take a status word for an address, or miss a ring's end.
    pub const POINTER_INSIDE_DESCRIPTOR: Refusal = Refusal("the pointer splits a descriptor");
    /// The engine would never meet the ring's end.
    pub const POINTER_OUTSIDE_RING: Refusal = Refusal("a pointer is outside its ring");
    /// The engine could count past the ring's end.
    pub const RING_COUNT: Refusal = Refusal("a ring's size does not match its bounds");
    /// What was checked when the engine started would no longer hold.
    pub const ENGINE_RUNNING: Refusal = Refusal("the engine has not stopped");
    /// The engine could go on from its old place, outside the ring's new bounds.
    pub const RING_ENABLED: Refusal = Refusal("the ring is still enabled");
}

/// The filter, for one boot of the controller's owner.
#[derive(Clone)]
pub struct Genet {
    readable: Buffers,
    writable: Buffers,
    mac_is_in_reset: bool,
    receive: Engine,
    transmit: Engine,
}

impl Genet {
    /// Takes over a controller whose engines have stopped and whose MAC is out of reset, whatever the
    /// boot loader or the last boot left in it. `None` if `memory` has no page that it can reach.
    pub fn new(device: &mut impl Registers, memory: Memory) -> Option<Self> {
        let writable = Buffers::within(memory.writable());
        let spare = writable.spare()?;
        device.write(UMAC_MAX_FRAME_LEN, USUAL_FRAME);
        Some(Self {
            readable: Buffers::within(memory.banks()),
            writable,
            mac_is_in_reset: false,
            receive: Engine::new(device, RDMA, spare),
            transmit: Engine::new(device, TDMA, spare),
        })
    }

    /// Carries out a store that no frame needs.
    #[inline(never)]
    fn configure(
        &mut self,
        device: &mut impl Registers,
        offset: usize,
        value: u32,
    ) -> Result<(), Refusal> {
        let engine = match offset {
            ..TDMA => &mut self.receive,
            _ => &mut self.transmit,
        };
        match map::kind(offset) {
            Kind::MaxFrameLength if value > LONGEST_FRAME => return Err(rule::TOO_LONG),
            // It would be a bus error, and the reset undoes it anyway.
            Kind::Mac | Kind::MaxFrameLength if self.mac_is_in_reset => return Ok(()),
            Kind::Mac | Kind::MaxFrameLength => {}
            Kind::Threshold if value <= LARGEST_THRESHOLD => {}
            Kind::MacReset if value & !(UMAC_SW_RST | RX_FLUSH) == 0 => {
                self.mac_is_in_reset = value & UMAC_SW_RST != 0
            }
            Kind::Geometry => engine.set_geometry(device, offset, value)?,
            Kind::RingModes => engine.set_modes(device, value)?,
            Kind::Control => engine.set_control(device, value)?,
            Kind::Length => return Err(rule::TOO_LONG),
            Kind::HighAddress => return Err(rule::HIGH_ADDRESS),
            Kind::ReceiveAddress if self.readable.contains(value) => {
                return Err(rule::PROTECTED_BUFFER);
            }
            Kind::ReceiveAddress | Kind::TransmitAddress => return Err(rule::FOREIGN_BUFFER),
            _ => return Err(rule::UNLISTED),
        }
        device.write(offset, value);
        Ok(())
    }
}

impl Filter for Genet {
    #[inline(always)]
    fn read(&mut self, device: &mut impl Registers, offset: usize) -> Result<u32, Refusal> {
        // A driver writes back the bits that it reads, so it is shown none that it may not write.
        let shown = match map::kind(offset) {
            Kind::Unlisted => return Err(rule::UNLISTED),
            Kind::Mac | Kind::MacReadOnly | Kind::MaxFrameLength if self.mac_is_in_reset => {
                return Ok(0);
            }
            Kind::Control => CONTROL_BITS,
            Kind::MacReset => UMAC_SW_RST | RX_FLUSH,
            _ => u32::MAX,
        };
        Ok(device.read(offset) & shown)
    }

    #[inline(always)]
    fn write(
        &mut self,
        device: &mut impl Registers,
        offset: usize,
        value: u32,
    ) -> Result<(), Refusal> {
        let passes = match map::kind(offset) {
            Kind::Plain => true,
            Kind::Length => value & ABOVE_LENGTH == 0,
            Kind::ReceiveAddress => self.writable.contains(value),
            Kind::TransmitAddress => self.readable.contains(value),
            Kind::HighAddress => value == 0,
            _ => false,
        };
        if !passes {
            return self.configure(device, offset, value);
        }
        device.write(offset, value);
        Ok(())
    }
}
