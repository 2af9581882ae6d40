//! The pager against a model that is plain memory, against an attacker, and against hard workloads.

mod replacement;
mod rig;
mod tampering;

use bartizan_abi::pager::{MIN_FRAMES, Policy, Primitive};
use bartizan_secure_pager::Access;
use proptest::prelude::*;
use proptest::sample::select;

use crate::rig::{Rig, ZEROS};

const PAGES: u32 = 60;

fn access() -> impl Strategy<Value = Access> {
    prop_oneof![Just(Access::Read), Just(Access::Write)]
}

#[derive(Clone, Debug)]
enum Event {
    Read(u32),
    Write(u32, usize, u8),
    /// A fault whose job an interrupt cuts short.
    Interrupted(u32, Access),
    /// The attacker flips a bit in the store.
    Flip(u32, usize),
    EmptyPool,
    Restart,
}

fn event() -> impl Strategy<Value = Event> {
    let page = 0..PAGES;
    let offset = 0..ZEROS.len();
    prop_oneof![
        120 => page.clone().prop_map(Event::Read),
        120 => (page.clone(), offset.clone(), any::<u8>()).prop_map(|(p, o, b)| Event::Write(p, o, b)),
        40 => (page.clone(), access()).prop_map(|(p, a)| Event::Interrupted(p, a)),
        2 => (page, offset).prop_map(|(p, o)| Event::Flip(p, o)),
        1 => Just(Event::EmptyPool),
        1 => Just(Event::Restart),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn a_paged_guest_sees_plain_memory_or_is_stopped_on_a_page_that_was_changed(
        primitive in select(&Primitive::ALL[..]),
        policy in select(&Policy::ALL[..]),
        frames in MIN_FRAMES as usize..40,
        events in prop::collection::vec(event(), 300),
    ) {
        let mut rig = Rig::new(PAGES as usize, frames, policy, Some(primitive));
        let mut model = vec![ZEROS; PAGES as usize];
        let mut changed = Vec::new();
        for event in events {
            let outcome = match event {
                Event::Read(page) => rig.reach(page, Access::Read).map(|bytes| {
                    assert!(*bytes == model[page as usize], "page {page} is wrong");
                }),
                Event::Write(page, offset, byte) => rig.reach(page, Access::Write).map(|bytes| {
bytes[offset] = byte;
model[page as usize][offset] = byte;
                }),
                Event::Interrupted(page, access) if rig.translate(page, access).is_none() => {
                    rig.begin_fault(page, access);
                    Ok(())
                }
                Event::Flip(page, offset) => {
                    rig.store.pages[page as usize][offset] ^= 1;
                    changed.push(page);
                    Ok(())
                }
                Event::EmptyPool if changed.is_empty() => {
                    rig.empty_pool();
                    Ok(())
                }
                _ => Ok(()),
            };
            if let Err(finding) = outcome {
                prop_assert!(changed.contains(&finding.0.0), "a false alarm: {finding:?}");
                prop_assert_eq!(rig.translate(finding.0.0, Access::Read), None);
            }
            if outcome.is_err() || matches!(event, Event::Restart) {
                rig.clear();
                prop_assert!(rig.mmu.0.is_empty());
                model.fill(ZEROS);
                changed.clear();
            }
        }
    }
}

#[test]
fn only_dirty_pages_are_written_and_only_written_ones_are_read() {
    for policy in Policy::ALL {
        let mut rig = Rig::new(200, 24, policy, Some(Primitive::Sha256));
        for page in 0..200 {
            assert!(*rig.reach(page, Access::Read).unwrap() == ZEROS);
        }
        assert_eq!((rig.store.reads, rig.store.writes), (0, 0));

        rig.reach(3, Access::Write).unwrap()[0] = 1;
        for round in 0..3 {
            rig.empty_pool();
            assert_eq!((rig.store.reads, rig.store.writes), (round, 1));
            assert_eq!(rig.reach(3, Access::Read).unwrap()[0], 1);
        }
        assert_eq!(rig.residency.counts.write_backs, 1);
    }
}
