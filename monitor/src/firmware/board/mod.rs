//! The real [`Machine`]: a release's card and fuses, on either kind of board.

mod sd;
mod videocore;
mod virtio;

use bartizan_abi::board::operation;
use bartizan_abi::card::Fuses;
use bartizan_abi::machine::RAM;
use bartizan_abi::monitor::{Release, hardware};
use bartizan_abi::update::Outcome;
use bartizan_monitor_runtime::Machine;
use bartizan_update::{Board, Booted, Result, Row};
use zerocopy::{FromZeros, IntoBytes};

use self::sd::SharedCard;
use self::videocore::VideoCore;
use self::virtio::Disk;
use crate::hypervisor;

/// Turns the address of something in the runtime's RAM into the one that a device needs.
#[derive(Clone, Copy)]
pub struct Physical(u64);

impl Physical {
    fn of<T: ?Sized>(self, object: *const T) -> u64 {
        object.cast::<u8>() as u64 - RAM + self.0
    }
}

pub enum Hardware {
    RaspberryPi(SharedCard, VideoCore),
    Virtio { card: Disk, fuses: Disk },
}

impl Hardware {
    pub fn new(release: &Release) -> Self {
        let physical = Physical(release.physical);
        match release.hardware {
            hardware::RASPBERRY_PI => Self::RaspberryPi(
                SharedCard::new(release.card),
                VideoCore::new(release.fuses, physical),
            ),
            _ => Self::Virtio {
                card: Disk::new(release.card, physical),
                fuses: Disk::new(release.fuses, physical),
            },
        }
    }
}

fn read_fuses(disk: &mut Disk) -> Result<Fuses> {
    let mut fuses = Fuses::new_zeroed();
    let read = disk.read(0, fuses.as_mut_bytes());
    let fuses = read.map(|()| fuses).filter(|it| it.magic == Fuses::MAGIC);
    fuses.ok_or(Outcome::FUSES_FAILED)
}

fn change_fuses(disk: &mut Disk, change: impl FnOnce(&mut Fuses)) -> Result<()> {
    let mut fuses = read_fuses(disk)?;
    change(&mut fuses);
    disk.write(0, fuses.as_bytes()).ok_or(Outcome::FUSES_FAILED)
}

fn row_of(fuses: &mut Fuses, row: Row) -> &mut [u8; 32] {
    match row {
        Row::Key => &mut fuses.key,
        Row::Counter => &mut fuses.counter,
    }
}

impl Board for Hardware {
    fn claim_card(&mut self) -> Result<()> {
        match self {
            Self::RaspberryPi(card, _) => card.claim(),
            Self::Virtio { .. } => Ok(()),
        }
    }

    fn release_card(&mut self) {
        if let Self::RaspberryPi(card, _) = self {
            card.release();
        }
    }

    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<()> {
        let read = match self {
            Self::RaspberryPi(card, _) => card.read(offset, into),
            Self::Virtio { card, .. } => card.read(offset, into),
        };
        read.ok_or(Outcome::CARD_FAILED)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let written = match self {
            Self::RaspberryPi(card, _) => card.write(offset, bytes),
            Self::Virtio { card, .. } => card.write(offset, bytes),
        };
        written.ok_or(Outcome::CARD_FAILED)
    }

    fn fuses(&mut self, row: Row) -> Result<[u8; 32]> {
        match self {
            Self::RaspberryPi(_, firmware) => firmware.read(row).ok_or(Outcome::FUSES_FAILED),
            Self::Virtio { fuses, .. } => Ok(*row_of(&mut read_fuses(fuses)?, row)),
        }
    }

    fn burn(&mut self, row: Row, bits: &[u8; 32]) -> Result<()> {
        match self {
            Self::RaspberryPi(_, firmware) => firmware.burn(row, bits).ok_or(Outcome::FUSES_FAILED),
            Self::Virtio { fuses, .. } => change_fuses(fuses, |fuses| {
                let pairs = row_of(fuses, row).iter_mut().zip(bits);
                pairs.for_each(|(old, new)| *old |= new);
            }),
        }
    }

    fn lock_key(&mut self) -> Result<()> {
        match self {
            Self::RaspberryPi(_, firmware) => firmware.lock_key().ok_or(Outcome::FUSES_FAILED),
            // There is no firmware to ask, and no other domain has the device.
            Self::Virtio { .. } => Ok(()),
        }
    }

    fn try_spare(&mut self) -> Result<()> {
        match self {
            Self::RaspberryPi(_, firmware) => firmware.try_spare().ok_or(Outcome::FUSES_FAILED),
            Self::Virtio { fuses, .. } => change_fuses(fuses, |fuses| fuses.tryboot = 1),
        }
    }
}

/// `check` refuses a release whose policy withholds these calls.
fn call(operation: u64) -> u64 {
    hypervisor::board(operation).expect("the policy lets the monitor restart the base")
}

impl Machine for Hardware {
    fn booted(&mut self) -> Booted {
        let bits = call(operation::BOOTED);
        Booted {
            slot: bits as usize & 1,
            is_trial: bits & 2 != 0,
        }
    }

    fn end_trial(&mut self) {
        call(operation::COMMIT);
    }

    fn reset(&mut self) {
        call(operation::RESET);
    }

    fn power_off(&mut self) {
        call(operation::POWER_OFF);
    }
}
