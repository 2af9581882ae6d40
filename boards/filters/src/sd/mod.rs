//! The filter for EMMC2, the controller of the SD card. Its owner sees an SDHC card that is only the
//! real card's [`Disk`], and can aim DMA only at its own RAM.
//!
//! The guest's writes to the four registers that describe a command go no further than the filter.
//! When the guest writes the last of them, the filter judges them together, and issues a command of
//! its own making. So the controller never holds an address that has not been checked.
//!
//! Data moves through the data port, or by SDMA. The guest gives SDMA physical addresses, and the
//! filter turns them into the chip's bus addresses. ADMA is hidden and refused, since its table lies
//! in RAM, where the guest could change it after the check.
//!
//! The card is trusted to follow the SD specification.

mod commands;
mod disk;
mod shared;

use bartizan_devices::sd::card::{OCR_CCS, OCR_READY, RCA, index};
use bartizan_devices::sd::registers::clock::{COMMAND_CYCLES, WRITE_CYCLES};
use bartizan_devices::sd::registers::*;

use self::commands::Request;
pub use self::disk::{Disk, SECTOR, find_disk};
pub use self::shared::Shared;
use crate::{Filter, Memory, Refusal, Registers, Span};

/// Why the filter refuses an access.
pub mod rule {
    use crate::Refusal;

    /// Among those that are not on the list are the ones for ADMA and for forcing errors.
    pub const REGISTER: Refusal = Refusal("the register is not on the list");
    /// It is ADMA, a pause between blocks, a preset clock, or a mode of the vendor's.
    pub const MODE: Refusal = Refusal("the controller's mode is not on the list");
    /// A card whose clock is too fast can take one command for another.
    pub const CLOCK: Refusal = Refusal("the card's clock is out of range");
    /// That includes a listed command with an argument that is not.
    pub const COMMAND: Refusal = Refusal("the card's command is not on the list");
    /// They are to be read, written or erased.
    pub const SECTORS: Refusal = Refusal("the sectors lie outside the disk");
    /// With a count or a size of zero, a transfer may never end.
    pub const BLOCKS: Refusal = Refusal("the blocks' size or count is out of range");
    /// It is another's, is protected code, is beyond the controller's reach, or is too long.
    pub const BUFFER: Refusal = Refusal("the buffer is not the domain's to use");
    /// SDMA pauses at a boundary, and goes on wherever it is told to.
    pub const RESUME: Refusal = Refusal("the transfer would go on outside its buffer");
}

/// Every chip's controller reaches the first GiB.
const DMA_LIMIT: u64 = 1 << 30;
/// From 50 MHz, which is High Speed, to about 100 kHz, which bounds the filter's waits.
const DIVIDERS: core::ops::RangeInclusive<u32> = 1..=512;

/// The bus address of physical address 0, if `dma_ranges` of the controller's bus is as the Pi's
/// firmware writes it for a B0 chip, or for a later one.
pub fn bus_offset(dma_ranges: &[u8]) -> Option<u32> {
    let (&[high, low, physical_high, physical_low, size], []) = dma_ranges.as_chunks() else {
        return None;
    };
    let offset = u32::from_be_bytes(low);
    let is_known = [high, physical_high, physical_low] == [[0; 4]; 3]
        && matches!(offset, 0 | 0xC000_0000)
        && u64::from(u32::from_be_bytes(size)) >= DMA_LIMIT;
    is_known.then_some(offset)
}

/// The filter, from one reset of its controller to the next.
pub struct Sd {
    disk: Option<Disk>,
    memory: Memory,
    bus_offset: Option<u32>,
    /// What the guest has written, and reads back.
    asked: Request,
    asked_address: u32,
    /// The Transfer Mode of the last command with data.
    mode: u32,
    last_index: u32,
    rca: u32,
    has_commanded: bool,
    /// Whether a command has been issued since the bus's settings last changed.
    is_commanding: bool,
    /// The words in a block of the last command with data, or 0 if that used DMA.
    block_words: u32,
    /// How many more of them the controller is known to hold for reading.
    readable_words: u32,
    boundary: Option<Boundary>,
}

/// The one place where the current transfer's SDMA can pause.
#[derive(Clone, Copy)]
struct Boundary {
    address: u32,
    is_reached: bool,
}

impl Sd {
    /// The filter for a controller that has just been reset. With no `disk`, no card answers.
    /// `bus_offset` is the bus address of physical address 0; without that, there is no DMA.
    pub fn new(
        device: &mut impl Registers,
        disk: Option<Disk>,
        memory: Memory,
        bus_offset: Option<u32>,
    ) -> Self {
        let has_sdma = device.read(CAPABILITIES) & capability::SDMA != 0;
        Self {
            disk,
            memory,
            bus_offset: bus_offset.filter(|_| has_sdma),
            asked: Request::default(),
            asked_address: 0,
            mode: 0,
            last_index: 0,
            rca: 0,
            has_commanded: false,
            is_commanding: false,
            block_words: 0,
            readable_words: 0,
            boundary: None,
        }
    }

    /// Whether the guest is offered SDMA.
    pub fn has_dma(&self) -> bool {
        self.bus_offset.is_some()
    }

    #[inline(never)]
    fn command(&mut self, device: &mut impl Registers) -> Result<(), Refusal> {
        let judged = self.judge();
        self.issue(device, judged.unwrap_or(Request::UNANSWERED));
        judged.map(drop)
    }

    fn judge(&self) -> Result<Request, Refusal> {
        let Some(disk) = &self.disk else {
            return Ok(Request::UNANSWERED);
        };
        let request = commands::translate(disk, self.asked, self.rca)?;
        if !request.has(command::DMA) {
            return Ok(request);
        }
        let buffer = self.buffer(request);
        let is_own = if request.has(command::READ) {
            self.memory.may_write(buffer)
        } else {
            self.memory.may_read(buffer)
        };
        let is_reachable = self.has_dma() && buffer.end() <= DMA_LIMIT;
        let pauses_once = self.asked.block & block::BOUNDARY == block::BOUNDARY
            && buffer.size <= block::BOUNDARY_BYTES.into();
        if is_own && is_reachable && pauses_once {
            Ok(request)
        } else {
            Err(rule::BUFFER)
        }
    }

    fn buffer(&self, request: Request) -> Span {
        let length = request.block_size() * request.block_count();
        Span::new(self.asked_address.into(), length.into())
    }

    /// A controller that is not ready would ignore the command, but not the registers before it. So
    /// it gets none of them, and the guest's driver times out as it would have.
    fn issue(&mut self, device: &mut impl Registers, request: Request) {
        let clock = device.read(CLOCK);
        let running = clock::INTERNAL | clock::STABLE | clock::CARD;
        let state = device.read(PRESENT_STATE);
        let is_transferring = state & present::DATA_INHIBIT != 0;
        if clock & (running | clock::RESETS) != running
            || state & present::COMMAND_INHIBIT != 0
            || is_transferring && request.has(command::DATA)
        {
            return;
        }
        if !self.is_commanding {
            // A reset may have cut an Auto CMD12 short. The card must not take this for the rest of it.
            device.wait(clock::nanoseconds(clock, COMMAND_CYCLES));
            self.is_commanding = true;
        }
        if request.has(command::DATA) {
            self.prepare_data(device, request);
        }
        self.has_commanded = true;
        self.last_index = command::index(request.command);
        if self.last_index == index::SELECT_CARD {
            self.rca = request.argument & RCA;
        }
        let settled = clock::nanoseconds(clock, WRITE_CYCLES);
        device.write(ARGUMENT, request.argument);
        device.wait(settled);
        // The word holds the Transfer Mode too, which must not change under a transfer.
        let mode = if is_transferring { self.mode } else { 0 };
        device.write(COMMAND, request.command | mode);
        device.wait(settled);
    }

    fn prepare_data(&mut self, device: &mut impl Registers, request: Request) {
        self.mode = request.command & u32::from(u16::MAX);
        self.readable_words = 0;
        self.block_words = request.block_size().div_ceil(4);
        self.boundary = None;
        if request.has(command::DMA) {
            self.block_words = 0;
            let buffer = self.buffer(request);
            let address = (self.asked_address + 1).next_multiple_of(block::BOUNDARY_BYTES);
            self.boundary = (u64::from(address) <= buffer.end()).then_some(Boundary {
                address,
                is_reached: false,
            });
            // An earlier transfer's pause must not pass for this one's, even if the guest has just
            // written the same register.
            let clock = device.read(CLOCK);
            device.wait(clock::nanoseconds(clock, WRITE_CYCLES));
            device.write(STATUS, status::DMA);
            self.aim(device, self.asked_address);
        }
        device.write(BLOCK, request.block);
    }

    fn aim(&self, device: &mut impl Registers, address: u32) {
        // A buffer that ends with the first GiB has its last boundary at the end of the bus.
        let offset = self.bus_offset.unwrap_or_default();
        device.write(SDMA_ADDRESS, address.wrapping_add(offset));
    }

    /// An address is for the next command, unless SDMA has paused and waits for one. Written any
    /// sooner, even the right one would make the transfer skip ahead, and overrun its buffer.
    fn set_address(&mut self, device: &mut impl Registers, address: u32) -> Result<(), Refusal> {
        self.asked_address = address;
        let Some(boundary) = self.boundary.filter(|boundary| boundary.is_reached) else {
            return Ok(());
        };
        if device.read(PRESENT_STATE) & present::DATA_INHIBIT == 0 {
            self.boundary = None;
            return Ok(());
        }
        if address != boundary.address {
            return Err(rule::RESUME);
        }
        self.boundary = None;
        self.aim(device, address);
        let clock = device.read(CLOCK);
        device.wait(clock::nanoseconds(clock, WRITE_CYCLES));
        Ok(())
    }

    /// The controller's buffer may still hold what the boot loader read, so the guest gets a block
    /// only once the controller says that it has a new one.
    #[inline(always)]
    fn read_data(&mut self, device: &mut impl Registers) -> u32 {
        if self.readable_words == 0 && device.read(PRESENT_STATE) & present::BUFFER_READ_ENABLE != 0
        {
            self.readable_words = self.block_words;
        }
        if self.readable_words == 0 {
            return 0;
        }
        self.readable_words -= 1;
        device.read(DATA_PORT)
    }

    fn read_response(&self, device: &mut impl Registers, offset: usize) -> u32 {
        let word = device.read(offset);
        match (self.last_index, &self.disk) {
            (index::SEND_CSD, Some(disk)) => disk.csd_word((offset - RESPONSE) / 4),
            (index::SD_SEND_OP_COND, _) if offset == RESPONSE && word & OCR_READY != 0 => {
                word | OCR_CCS
            }
            _ => word,
        }
    }

    /// Writes a register of settings, of which the guest may change the `harmless` bits at any time,
    /// and the `disturbing` ones between commands. The rest stay as the reset left them.
    #[inline(never)]
    fn configure(
        &mut self,
        device: &mut impl Registers,
        offset: usize,
        value: u32,
        harmless: u32,
        disturbing: u32,
    ) -> Result<(), Refusal> {
        let changed = (device.read(offset) ^ value) & !harmless;
        if changed & !disturbing != 0 {
            return Err(rule::MODE);
        }
        if changed != 0 {
            self.let_command_end(device);
        }
        device.write(offset, value);
        Ok(())
    }

    /// Pieces of commands that were cut short could be joined into any other.
    fn let_command_end(&mut self, device: &mut impl Registers) {
        if core::mem::take(&mut self.is_commanding) {
            let clock = device.read(CLOCK);
            device.wait(clock::nanoseconds(clock, COMMAND_CYCLES));
        }
    }

    fn set_clock(&mut self, device: &mut impl Registers, value: u32) -> Result<(), Refusal> {
        let divider = clock::divider(value);
        if divider > *DIVIDERS.end() || value & clock::CARD != 0 && !DIVIDERS.contains(&divider) {
            return Err(rule::CLOCK);
        }
        // Every wait counts on the divider, which the standard lets change only while the clock is off.
        let old = device.read(CLOCK);
        if old & value & clock::CARD != 0 && clock::divider(old) != divider {
            return Err(rule::CLOCK);
        }
        let harmless = clock::STABLE | clock::TIMEOUT;
        let disturbing = clock::INTERNAL | clock::CARD | clock::DIVIDER | clock::RESETS;
        self.configure(device, CLOCK, value, harmless, disturbing)?;
        if value & (clock::RESET_ALL | clock::RESET_DATA) != 0 {
            self.forget_transfer();
        }
        Ok(())
    }

    fn forget_transfer(&mut self) {
        self.readable_words = 0;
        self.block_words = 0;
        self.boundary = None;
    }

    fn capabilities(&self) -> u32 {
        use capability::*;
        let dma = if self.has_dma() { SDMA } else { 0 };
        CLOCKS | BLOCK_LENGTH | HIGH_SPEED | VOLTAGES | dma
    }
}

impl Filter for Sd {
    #[inline]
    fn read(&mut self, device: &mut impl Registers, offset: usize) -> Result<u32, Refusal> {
        Ok(match offset {
            DATA_PORT => self.read_data(device),
            SDMA_ADDRESS => self.asked_address,
            BLOCK => self.asked.block,
            ARGUMENT => self.asked.argument,
            COMMAND => self.asked.command,
            RESPONSE..RESPONSE_END => self.read_response(device, offset),
            STATUS => {
                let status = device.read(STATUS);
                if let Some(boundary) = &mut self.boundary {
                    boundary.is_reached |= status & status::DMA != 0;
                }
                status
            }
            CAPABILITIES => device.read(offset) & self.capabilities(),
            PRESENT_STATE..=HOST_CONTROL_2 | MAXIMUM_CURRENT | VERSION => device.read(offset),
            // Among these are the further capabilities, which are all for UHS.
            _ if offset < VERSION => 0,
            _ => return Err(rule::REGISTER),
        })
    }

    #[inline]
    fn write(
        &mut self,
        device: &mut impl Registers,
        offset: usize,
        value: u32,
    ) -> Result<(), Refusal> {
        match offset {
            DATA_PORT if self.block_words != 0 => device.write(offset, value),
            DATA_PORT => {}
            STATUS | STATUS_ENABLE | SIGNAL_ENABLE => device.write(offset, value),
            SDMA_ADDRESS => self.set_address(device, value)?,
            BLOCK => self.asked.block = value,
            ARGUMENT => self.asked.argument = value,
            COMMAND => {
                self.asked.command = value;
                self.command(device)?;
            }
            HOST_CONTROL => {
                use host::*;
                let disturbing = FOUR_BITS | HIGH_SPEED | POWER_ON | VOLTAGE;
                self.configure(device, offset, value, LED | WAKE_UP, disturbing)?;
            }
            CLOCK => self.set_clock(device, value)?,
            HOST_CONTROL_2 => self.configure(
                device,
                offset,
                value,
                host_2::AUTO_CMD_ERRORS,
                host_2::SDR25,
            )?,
            _ => return Err(rule::REGISTER),
        }
        Ok(())
    }
}
