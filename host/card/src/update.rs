//! Updates and roll-backs, which never write to the slot that boots, never give up a card's only whole
//! release, and never make a damaged one boot.
//!
//! An update hides the spare slot, fills it, reads it back, and only then has the two change places.
//! The first step and the last are each a write of one sector.

use anyhow::{Context, Result, anyhow, ensure};
use bartizan_abi::card::{BOOTING, SPARE};
use bartizan_pack::Root;
use bartizan_pack::card::IDENTITY;
use bartizan_process::progress;

use crate::enrol::Enrolment;
use crate::medium::Card;
use crate::release::{self, Checked};
use crate::{Files, signed};

/// An update that has read its card, and has written nothing yet.
pub struct Update {
    card: Card,
    kept: Kept,
}

/// An update whose release is whole in the spare slot. The old release still boots.
#[must_use]
pub struct Staged(Card);

/// The release that an update leaves on a card.
struct Kept {
    files: Files,
    /// [`BOOTING`], unless that slot is damaged and the spare is whole.
    slot: usize,
    is_whole: bool,
}

impl Update {
    /// Reads `card`, and chooses the release to keep.
    pub fn begin(mut card: Card) -> Result<Self> {
        let kept = Kept::choose(&mut card)?;
        Ok(Self { card, kept })
    }

    /// The device's identity, if the card has one.
    pub fn identity(&self) -> Option<&[u8]> {
        self.kept.files.get(IDENTITY).map(Vec::as_slice)
    }

    /// What the card has beside its slots.
    pub fn enrolment(&self) -> Result<Enrolment> {
        self.card.enrolment()
    }

    /// Refuses a release that the card has no place for, or that its board would refuse.
    pub fn check_fit(&self, root: Option<&Root>, security: u32) -> Result<()> {
        self.card.check_root(root)?;
        let floor = signed::security(&self.kept.files);
        ensure!(
            security >= floor,
            "it has a release of security level {floor}, so its board may refuse one of level {security}"
        );
        Ok(())
    }

    /// Whether the card boots a whole copy of the release in `files` already.
    pub fn is_needless(&self, files: &Files) -> bool {
        self.kept.slot == BOOTING && self.kept.is_whole && release::is_in(files, &self.kept.files)
    }

    /// Refuses a card on which a user has changed what the new release would not have. The identity
    /// is carried over.
    pub fn check_edits(&mut self) -> Result<()> {
        // A slot that cannot be read has nothing to lose.
        let other = self.card.files(1 - self.kept.slot).unwrap_or_default();
        let mut edits = [&self.kept.files, &other]
            .into_iter()
            .flat_map(release::edits);
        release::refuse_edit(edits.find(|&name| name != IDENTITY))
    }

    /// Writes `files` and `root` into the slot that does not hold the kept release.
    pub fn stage(self, mut files: Files, root: Option<&Root>) -> Result<Staged> {
        let Self { mut card, kept } = self;
        if kept.is_whole {
            release::vouch_for(&mut files, &kept.files);
        }
        // A release that does not fit is refused here, before anything is written.
        let bytes = card.format(1 - kept.slot, &files)?;
        if kept.slot == SPARE {
            card.swap()?;
        }
        card.fill_spare(&bytes)?;
        root.map_or(Ok(()), |root| card.fill_spare_root(root))?;
        Ok(Staged(card))
    }
}

impl Staged {
    /// Makes the new release the one that boots.
    pub fn activate(mut self) -> Result<()> {
        self.0.swap()
    }
}

impl Kept {
    fn choose(card: &mut Card) -> Result<Self> {
        let kept = |files, slot, is_whole| Self {
            files,
            slot,
            is_whole,
        };
        let booting = card.files(BOOTING);
        // A card is slow to read, and a slot that its own checksums vouch for settles the matter.
        let is_settled =
            |files| release::verify(files, None).is_ok_and(|by| by == Checked::Checksums);
        if booting.as_ref().is_ok_and(is_settled) {
            return Ok(kept(booting?, BOOTING, true));
        }
        let spare = card.files(SPARE);
        let Err(damage) = verify(&booting, &spare) else {
            return Ok(kept(booting?, BOOTING, true));
        };
        progress(
            "Warning",
            format_args!("the slot that boots is damaged: {damage:#}"),
        );
        if verify(&spare, &booting).is_ok() {
            progress("Keeping", "the release in the spare slot");
            return Ok(kept(spare?, SPARE, true));
        }
        // Neither is worth keeping, but this one may still have the identity.
        Ok(kept(booting?, BOOTING, false))
    }
}

/// Makes the spare slot the one that boots, if it holds a whole release and another one. Unless
/// `may_lower`, that release must not have a lower security level.
pub fn roll_back(mut card: Card, may_lower: bool) -> Result<Checked> {
    let booting = card.files(BOOTING);
    let spare = card.files(SPARE);
    let checked = verify(&spare, &booting).context(
        "its spare slot holds no whole release, so put one on it with `bartizan update`",
    )?;
    let [new, old] = [&booting, &spare].map(|slot| slot.as_ref().map_or(0, signed::security));
    ensure!(
        may_lower || old >= new,
        "its spare slot has security level {old}, which the board refuses once it has committed level {new}; \
         if it never has, pass --uncommitted"
    );
    let is_same = verify(&booting, &spare).is_ok() && release::is_in(&spare?, &booting?);
    ensure!(
        !is_same,
        "both slots hold the same release; put the one that you want on it with `bartizan update`"
    );
    card.swap()?;
    Ok(checked)
}

/// Refuses a `slot` that cannot be read or has no whole release.
fn verify(slot: &Result<Files>, other: &Result<Files>) -> Result<Checked> {
    let files = slot.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    release::verify(files, other.as_ref().ok())
}
