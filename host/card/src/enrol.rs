//! A signed release's identity, which lies beside the slots until the board seals it.

use anyhow::{Result, ensure};
use bartizan_abi::card::{BOOTING, IDENTITY, RECORDS, SEALED_IDENTITY, SECTOR, Sector};
use bartizan_abi::identity::Identity;

use crate::medium::Card;
use crate::signed;

/// What a card has beside its slots.
pub enum Enrolment {
    /// No identity.
    None,
    /// One that no board has sealed yet.
    Pending(Box<Identity>),
    /// One that only its board can read.
    Sealed,
}

fn sector(identity: &Identity) -> Sector {
    let mut sector = [0; _];
    let file = identity.encode();
    sector[..file.len()].copy_from_slice(&file);
    sector
}

/// Puts `identity` on a card that is still being made.
pub fn add(card: &mut [u8], identity: &Identity) {
    card[IDENTITY as usize..][..SECTOR].copy_from_slice(&sector(identity));
}

impl Enrolment {
    /// That of the card whose sectors `read` gives.
    pub(crate) fn of(read: impl Fn(u64) -> Result<Vec<u8>>) -> Result<Self> {
        Ok(match Identity::decode(&read(IDENTITY)?) {
            Ok(identity) => Self::Pending(Box::new(identity)),
            Err(_) if read(SEALED_IDENTITY)? != [0; SECTOR] => Self::Sealed,
            Err(_) => Self::None,
        })
    }
}

impl Card {
    /// What it has beside its slots.
    pub fn enrolment(&self) -> Result<Enrolment> {
        Enrolment::of(|offset| self.read_sector(offset))
    }

    /// Gives it `identity`, which replaces any other at the next boot. What the monitor had stored
    /// about the old one goes.
    pub fn enrol(&mut self, identity: &Identity) -> Result<()> {
        ensure!(
            !signed::is_of_another_fleet(&self.files(BOOTING)?, identity),
            "the identity is from another key ring than the card's release"
        );
        RECORDS
            .into_iter()
            .try_for_each(|offset| self.write(offset, &[0; SECTOR]))?;
        self.write(IDENTITY, &sector(identity))
    }
}
