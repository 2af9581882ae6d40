//! Uses a card between two requests of a driver that is not trusted, and leaves no trace.
//!
//! That driver may have left the card in any state. It must never find the card in the middle of one
//! of these transfers, which it could then carry on in sectors that are hidden from it. So after any
//! failure the card is reset, and the driver has to start it afresh.

use super::card::{CURRENT_STATE, TRANSFER_STATE};
use super::host::{Card, DEFAULT_SPEED, Host};
use super::registers::*;
use crate::Registers;

/// Why the card was not read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The other driver has yet to end its transfer.
    Busy,
    /// The card or the controller has failed.
    Failed,
}

/// What the borrower remembers from one loan to the next.
#[derive(Default)]
pub struct Borrower {
    /// The card, as the borrower last started it.
    card: Option<Card>,
    /// The address that the card has in this loan.
    rca: u32,
    /// The other driver's values of [`SETTINGS`].
    saved: [u32; SETTINGS.len()],
}

/// Interrupts come back last.
const SETTINGS: [usize; 4] = [HOST_CONTROL, CLOCK, STATUS_ENABLE, SIGNAL_ENABLE];

impl Borrower {
    /// Readies the card, which the other driver knows by `rca` unless that is 0. A card that was
    /// `seized` is started afresh. Whatever this returns, [`Self::end`] has to follow.
    pub fn begin(
        &mut self,
        device: &mut impl Registers,
        rca: u32,
        seized: bool,
    ) -> Result<(), Failure> {
        self.saved = SETTINGS.map(|offset| device.read(offset));
        let mut host = Host(device);
        if let Some(card) = self.card.filter(|_| !seized) {
            let bus = self.saved[0] & (host::FOUR_BITS | host::HIGH_SPEED);
            for (rca, bus) in [(rca, bus), (card.rca, 0)] {
                let ready = (rca != 0).then(|| host.configure(bus, DEFAULT_SPEED));
                if let Some(status) = ready.flatten().and_then(|()| host.status(rca)) {
                    self.rca = rca;
                    let is_idle = status & CURRENT_STATE == TRANSFER_STATE;
                    return is_idle.then_some(()).ok_or(Failure::Busy);
                }
            }
        }
        self.restart(device)
    }

    fn restart(&mut self, device: &mut impl Registers) -> Result<(), Failure> {
        let mut host = Host(device);
        self.card = host.start().ok();
        self.rca = self.card.ok_or(Failure::Failed)?.rca;
        host.configure(0, DEFAULT_SPEED).ok_or(Failure::Failed)
    }

    /// Reads whole sectors, from the byte at `offset` on.
    pub fn read(
        &mut self,
        device: &mut impl Registers,
        offset: u64,
        into: &mut [u8],
    ) -> Result<(), Failure> {
        self.transfer(device, offset, |host, _, address| host.read(address, into))
    }

    /// Writes whole sectors, likewise.
    pub fn write(
        &mut self,
        device: &mut impl Registers,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), Failure> {
        self.transfer(device, offset, |host, rca, address| {
            host.write(rca, address, bytes)
        })
    }

    /// A first failure may be the other driver's doing, such as a bus of the wrong width.
    fn transfer<R: Registers>(
        &mut self,
        device: &mut R,
        offset: u64,
        mut transfer: impl FnMut(&mut Host<'_, R>, u32, u32) -> Option<()>,
    ) -> Result<(), Failure> {
        let card = self.card.ok_or(Failure::Failed)?;
        let address = if card.counts_sectors {
            offset / 512
        } else {
            offset
        };
        let address = address.try_into().or(Err(Failure::Failed))?;
        for _ in 0..2 {
            if transfer(&mut Host(device), self.rca, address).is_some() {
                return Ok(());
            }
            self.restart(device)?;
        }
        Err(Failure::Failed)
    }

    /// Puts the other driver's settings back.
    pub fn end(&mut self, device: &mut impl Registers) {
        let mut host = Host(device);
        host.let_command_end();
        host.set(STATUS, u32::MAX);
        for (offset, value) in SETTINGS.into_iter().zip(self.saved) {
            match offset {
                // If the clock does not settle, the other driver's next command times out.
                CLOCK => _ = host.set_clock(value & !clock::RESETS),
                _ => host.set(offset, value),
            }
        }
    }
}
