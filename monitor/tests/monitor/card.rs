//! A release's monitor gets its verdict and its backlog to the card in time, whatever Linux does.

use std::time::Duration;

use bartizan_abi::board::POWER_OFF_DELAY;
use bartizan_abi::card::{BOOTING, IDENTITY};
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::measure::Entry;
use bartizan_abi::update::{Outcome, Step};
use bartizan_abi::wire::{Introduction, Request};
use bartizan_fakes::board::{self, Hardware};
use bartizan_monitor_runtime::Machine;
use bartizan_update::{Board, Booted, Result, Row};

use crate::BLOCKED;
use crate::rig::{FakePlatform, Rig, config};

const POWER_OFF: Duration = Duration::from_millis(POWER_OFF_DELAY);
/// As on a Pi.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(250);
const CLAIMS_BEFORE_FORCE: u32 = 20;

/// A card that Linux can withhold from all but a forced claim.
#[derive(Default)]
pub struct Card {
    hardware: Hardware,
    is_trial: bool,
    is_withheld: bool,
    failed_claims: u32,
    has_reset: bool,
    /// The time that claims have taken in this turn.
    pub waited: Duration,
}

impl Board for Card {
    fn claim_card(&mut self) -> Result<()> {
        if self.is_withheld && self.failed_claims < CLAIMS_BEFORE_FORCE {
            self.failed_claims += 1;
            self.waited += CLAIM_TIMEOUT;
            return Err(Outcome::BUSY);
        }
        self.failed_claims = 0;
        Ok(())
    }

    fn release_card(&mut self) {}

    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.hardware.read(offset, into)
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.hardware.write(offset, bytes)
    }

    fn fuses(&mut self, row: Row) -> Result<[u8; 32]> {
        self.hardware.fuses(row)
    }

    fn burn(&mut self, row: Row, bits: &[u8; 32]) -> Result<()> {
        self.hardware.burn(row, bits)
    }

    fn lock_key(&mut self) -> Result<()> {
        self.hardware.lock_key()
    }

    fn try_spare(&mut self) -> Result<()> {
        self.hardware.try_spare()
    }
}

impl Machine for Card {
    fn booted(&mut self) -> Booted {
        Booted {
            slot: BOOTING,
            is_trial: self.is_trial,
        }
    }

    fn end_trial(&mut self) {}

    fn reset(&mut self) {
        self.has_reset = true;
    }

    fn power_off(&mut self) {}
}

fn new_card() -> Card {
    let mut hardware = Hardware::new(false);
    hardware.put(IDENTITY, &config().identity);
    Card {
        hardware,
        ..Card::default()
    }
}

/// A release whose trial, if it is on one, ends after two seconds.
fn release(card: Card) -> Rig {
    let mut config = config();
    config.release.deadline_ms = 2000;
    let platform = FakePlatform {
        card: Some(card),
        ..FakePlatform::default()
    };
    Rig::on(platform, config)
}

fn card(rig: &mut Rig) -> &mut Card {
    rig.platform.card.as_mut().unwrap()
}

/// Lists so many programs with long names, three of which fill a batch.
fn run_programs(rig: &mut Rig, count: usize) {
    let entry = Entry {
        digest: [1; _],
        name: &[b'/'; 1000],
    };
    (0..count).for_each(|_| entry.record(|bytes| rig.platform.list.extend(bytes)));
}

/// The boot that would follow a cut now.
fn after_cut(rig: &mut Rig) -> board::Booted {
    let hardware = &mut card(rig).hardware.clone();
    board::Booted::start(hardware, [0; _], |_| config().release).unwrap()
}

/// How many programs that boot would find, unless it would find a gap.
fn stored_programs(rig: &mut Rig) -> Option<usize> {
    let mut next = after_cut(rig);
    let mut backlog = next.updater.backlog();
    (backlog.flags() & Introduction::IS_ACCOUNTED != 0).then_some(())?;
    let mut count = 0;
    let mut place = Some(0);
    while let Some(from) = place {
        let buffer = &mut [0; _];
        match backlog.respond(ManagementRequest::Backlog(from), buffer, &mut next.hardware) {
            Some(ManagementResponse::Backlog(next, mut entries)) => {
                count += std::iter::from_fn(|| Entry::take(&mut entries)).count();
                place = next;
            }
            other => panic!("{other:?}"),
        }
    }
    Some(count)
}

#[test]
fn programs_are_on_the_card_within_a_second_and_then_it_is_left_alone() {
    let rig = &mut release(new_card());
    run_programs(rig, 20);
    rig.run_for(Duration::from_millis(1100));
    assert_eq!(stored_programs(rig), Some(20));
    let writes = card(rig).hardware.writes;
    rig.run_for(Duration::from_secs(30));
    assert_eq!(card(rig).hardware.writes, writes);

    rig.platform.lost = 1;
    rig.run_for(Duration::from_millis(1100));
    assert_eq!(stored_programs(rig), None);
}

#[test]
fn a_flood_on_a_withheld_card_is_a_gap_before_linux_can_power_off() {
    let rig = &mut release(new_card());
    card(rig).is_withheld = true;
    run_programs(rig, 20);
    rig.run_for(POWER_OFF);
    assert_eq!(stored_programs(rig), None);
    card(rig).is_withheld = false;
    rig.run_for(Duration::from_millis(100));
    assert_eq!(stored_programs(rig), Some(20));
}

#[test]
fn dropping_what_is_judged_does_not_delay_the_next_program() {
    let rig = &mut release(new_card());
    run_programs(rig, 2);
    rig.run_for(Duration::from_secs(2));
    card(rig).is_withheld = true;
    let judged = ManagementRequest::Judged(rig.platform.list.len() as u64);
    rig.ask(Request::Management(judged));
    run_programs(rig, 1);
    rig.run_for(POWER_OFF);
    assert_eq!(stored_programs(rig), Some(1));
}

#[test]
fn no_request_of_the_proxy_takes_the_forced_claim_from_a_finding_or_a_program() {
    let backlog = Request::Management(ManagementRequest::Backlog(0));
    for request in [backlog, Request::Update(Step::Commit)] {
        for is_finding in [true, false] {
            let earlier = &mut release(new_card());
            run_programs(earlier, 1);
            earlier.run_for(Duration::from_secs(2));
            let rig = &mut release(Card {
                hardware: after_cut(earlier).hardware,
                ..Card::default()
            });

            card(rig).is_withheld = true;
            rig.platform.alarms.extend(is_finding.then_some(BLOCKED));
            run_programs(rig, (!is_finding).into());
            let end = rig.platform.now + POWER_OFF;
            rig.run_until(|it| it.card.as_ref().unwrap().failed_claims == CLAIMS_BEFORE_FORCE);
            rig.ask(request);
            rig.run_until(|it| it.now >= end);
            assert_eq!(after_cut(rig).updater.verdict().is_some(), is_finding);
            assert_eq!(stored_programs(rig), Some(1 + usize::from(!is_finding)));
        }
    }
}

#[test]
fn a_reset_stores_the_last_programs_but_does_not_wait_out_a_flood() {
    for (is_withheld, stored) in [(false, Some(100)), (true, None)] {
        let rig = &mut release(Card {
            is_trial: true,
            ..new_card()
        });
        rig.run_until(|it| it.now >= Duration::from_millis(1900));
        card(rig).is_withheld = is_withheld;
        rig.platform.now += Duration::from_millis(100);
        run_programs(rig, 100);
        rig.run_until(|it| it.card.as_ref().unwrap().has_reset);
        assert_eq!(stored_programs(rig), stored);
    }
}
