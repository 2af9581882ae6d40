//! Lends the controller to the monitor, which writes updates, without its owner knowing.
//!
//! A loan begins between two of the owner's requests. Meanwhile the owner reads what the registers
//! held before, and its writes wait. They go through the filter when the loan ends, so the owner only
//! sees a command that is slow to start. The monitor is trusted to put the controller's settings back.

use bartizan_devices::sd::card::{CURRENT_STATE, TRANSFER_STATE, index};
use bartizan_devices::sd::registers::*;
use heapless::Vec;

use super::Sd;
use crate::{Filter, Refusal, Registers};

/// A driver makes about ten writes to start a command, and then waits for it.
const MAX_WAITING: usize = 32;
const NO_FILTER: Refusal = Refusal("the device cannot be used here");
const FLOOD: Refusal = Refusal("it did not wait for its command");

/// The controller, and who has it.
pub struct Shared {
    filter: Option<Sd>,
    user: User,
    /// What the owner reads in place of the registers, from the start of a loan to its next command.
    parked: Option<Parked>,
    waiting: Vec<(u16, u32), MAX_WAITING>,
    /// What the filter said to a write that waited. The owner's next write gets that in its place.
    refusal: Option<Refusal>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum User {
    Owner,
    /// The owner, until it starts another request.
    Wanted,
    Monitor,
    /// The hypervisor, between two boots of the owner.
    Reset,
}

/// The registers as they were.
struct Parked([u32; MAXIMUM_CURRENT / 4 + 1], u32);

impl Parked {
    fn of(device: &mut impl Registers) -> Self {
        let word = |index| match 4 * index {
            // One would take a word of data, and the other would show the monitor's work.
            DATA_PORT | STATUS => 0,
            PRESENT_STATE => device.read(PRESENT_STATE) & !present::BUFFER_READ_ENABLE,
            offset => device.read(offset),
        };
        Self(core::array::from_fn(word), device.read(VERSION))
    }
}

impl Registers for Parked {
    fn read(&mut self, offset: usize) -> u32 {
        self.0.get(offset / 4).copied().unwrap_or(self.1)
    }

    fn write(&mut self, offset: usize, value: u32) {
        match offset {
            HOST_CONTROL | STATUS_ENABLE | SIGNAL_ENABLE => self.0[offset / 4] = value,
            CLOCK => self.0[offset / 4] = value & !clock::RESETS | clock::STABLE,
            _ => {}
        }
    }

    fn wait(&mut self, _: u32) {}
}

impl Shared {
    /// A controller that no domain has been given yet.
    pub const UNOWNED: Self = Self {
        filter: None,
        user: User::Owner,
        parked: None,
        waiting: Vec::new(),
        refusal: None,
    };

    /// Takes the controller for a reset. False while the monitor has it.
    pub fn begin_reset(&mut self) -> bool {
        let is_free = self.user != User::Monitor;
        if is_free {
            *self = Self::UNOWNED;
            self.user = User::Reset;
        }
        is_free
    }

    /// Gives it to its owner's next boot.
    pub fn end_reset(&mut self, filter: Sd) {
        *self = Self::UNOWNED;
        self.filter = Some(filter);
    }

    /// Lends it, if its owner is between two requests or `by_force`, and returns the address of the
    /// card that the owner has selected. Otherwise the loan begins with the owner's next request.
    pub fn lend(&mut self, device: &mut impl Registers, by_force: bool) -> Option<u32> {
        if matches!(self.user, User::Owner | User::Wanted) {
            self.user = User::Wanted;
            self.try_to_park(device, by_force);
        }
        let rca = self.filter.as_ref().map_or(0, |filter| filter.rca);
        (self.user == User::Monitor).then_some(rca)
    }

    /// Ends a loan, or withdraws the request for one.
    pub fn take_back(&mut self, device: &mut impl Registers) {
        if self.user == User::Reset {
            return;
        }
        self.user = User::Owner;
        let mut refusal = self.refusal.take();
        for (offset, value) in core::mem::take(&mut self.waiting) {
            refusal = refusal.or(self.write(device, offset.into(), value).err());
        }
        self.refusal = refusal;
    }

    #[cold]
    fn try_to_park(&mut self, device: &mut impl Registers, by_force: bool) {
        let mut parked = Parked::of(device);
        if let Some(earlier) = &self.parked {
            let response = RESPONSE / 4..RESPONSE_END / 4;
            parked.0[response.clone()].copy_from_slice(&earlier.0[response]);
        }
        if let Some(filter) = &mut self.filter {
            let has_news = device.read(STATUS) != 0;
            if !by_force && (has_news || !filter.is_between_requests(&mut parked)) {
                return;
            }
            filter.forget_transfer();
            filter.let_command_end(device);
            // If its request is cut short, the next loan need not wait for that too.
            filter.has_commanded &= !by_force;
        }
        self.parked = Some(parked);
        self.user = User::Monitor;
    }

    #[inline(never)]
    fn write_slowly(
        &mut self,
        device: &mut impl Registers,
        offset: usize,
        value: u32,
    ) -> Result<(), Refusal> {
        if self.user == User::Wanted && offset == COMMAND {
            self.try_to_park(device, false);
        }
        let filter = self.filter.as_mut().ok_or(NO_FILTER)?;
        if let (User::Monitor, Some(parked)) = (self.user, &mut self.parked) {
            parked.write(offset, value);
            return self.waiting.push((offset as u16, value)).or(Err(FLOOD));
        }
        if offset == COMMAND {
            self.parked = None;
        }
        let outcome = filter.write(device, offset, value);
        self.refusal.take().map_or(outcome, Err)
    }
}

impl Sd {
    /// Whether another's commands would now disturb none of the owner's. They would in the middle of
    /// an erase, after a prefix such as CMD23, and before the owner has heard how its write ended.
    fn is_between_requests(&self, registers: &mut Parked) -> bool {
        let inhibits = present::COMMAND_INHIBIT | present::DATA_INHIBIT;
        let is_last_of_request = match self.last_index {
            _ if !self.has_commanded || self.disk.is_none() => true,
            index::READ_SINGLE_BLOCK | index::READ_MULTIPLE_BLOCK => true,
            index::STOP_TRANSMISSION => self.mode & command::READ != 0,
            index::SEND_STATUS => registers.read(RESPONSE) & CURRENT_STATE == TRANSFER_STATE,
            _ => false,
        };
        is_last_of_request && registers.read(PRESENT_STATE) & inhibits == 0
    }
}

impl Filter for Shared {
    #[inline]
    fn read(&mut self, device: &mut impl Registers, offset: usize) -> Result<u32, Refusal> {
        let filter = self.filter.as_mut().ok_or(NO_FILTER)?;
        match &mut self.parked {
            Some(parked) if self.user == User::Monitor => filter.read(parked, offset),
            Some(parked) if (RESPONSE..RESPONSE_END).contains(&offset) => {
                filter.read(parked, offset)
            }
            _ => filter.read(device, offset),
        }
    }

    #[inline]
    fn write(
        &mut self,
        device: &mut impl Registers,
        offset: usize,
        value: u32,
    ) -> Result<(), Refusal> {
        match &mut self.filter {
            Some(filter) if offset == DATA_PORT && self.user != User::Monitor => {
                filter.write(device, offset, value)
            }
            _ => self.write_slowly(device, offset, value),
        }
    }
}
