//! What the policies make of scans, of changing working sets and of greedy instructions.

use bartizan_abi::pager::{MIN_FRAMES, PAGES_AT_ONCE, Policy};
use bartizan_secure_pager::{Access, Residency};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use crate::access;
use crate::rig::Rig;

/// How many faults it takes to write each of `pages`.
fn faults(rig: &mut Rig, pages: impl IntoIterator<Item = u32>) -> u64 {
    let before = rig.residency.counts.faults;
    for page in pages {
        rig.reach(page, Access::Write).unwrap();
    }
    rig.residency.counts.faults - before
}

#[test]
fn a_cyclic_scan_defeats_lru_and_costs_the_other_policy_little_more_than_the_overflow() {
    for (policy, expected) in [(Policy::Lru, 45), (Policy::ScanResistant, 45 - 34 + 2)] {
        let mut rig = Rig::new(45, 34, policy, None);
        faults(&mut rig, 0..45);
        for _ in 0..20 {
            assert_eq!(faults(&mut rig, 0..45), expected);
        }
    }
}

#[test]
fn pages_in_constant_use_outlast_a_stream_of_others() {
    for policy in Policy::ALL {
        let mut rig = Rig::new(1000, 32, policy, None);
        let stream = (10..1000).flat_map(|page| (0..10).chain([page]));
        assert_eq!(faults(&mut rig, stream), 1000);
    }
}

#[test]
fn a_new_working_set_that_fits_soon_stops_faulting() {
    for policy in Policy::ALL {
        let mut rig = Rig::new(400, 100, policy, None);
        for pages in [0..95, 100..195, 150..245, 0..95] {
            let rounds = [(); 8].map(|()| faults(&mut rig, pages.clone()));
            assert_eq!(rounds[7], 0, "{policy:?}: {rounds:?}");
        }
    }
}

#[test]
fn too_small_a_pool_is_refused() {
    let frames = &mut [Default::default(); MIN_FRAMES as usize - 1];
    assert!(Residency::new(&mut [], frames, Policy::Lru).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(300))]

    #[test]
    fn an_instruction_gets_all_its_pages_at_once_in_the_smallest_pool(
        policy in select(&Policy::ALL[..]),
        history in prop::collection::vec((0..80u32, access()), 0..200),
        instructions in prop::collection::vec(
            subsequence(Vec::from_iter(0..80u32), PAGES_AT_ONCE as usize).prop_shuffle(),
            4,
        ),
    ) {
        let mut rig = Rig::new(80, MIN_FRAMES as usize, policy, None);
        for (page, access) in history {
            rig.reach(page, access).unwrap();
        }
        for pages in instructions {
            // Each try starts again from the first page, and stops at the first that is missing.
            let before = rig.residency.counts.faults;
            while let Some(&page) = pages.iter().find(|&&p| rig.translate(p, Access::Write).is_none()) {
                rig.fault(page, Access::Write).unwrap();
                prop_assert!(rig.residency.counts.faults - before <= 3 * PAGES_AT_ONCE);
            }
        }
    }
}
