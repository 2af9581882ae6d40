use bartizan_abi::image::Domain;
use proptest::prelude::*;

use super::*;
use crate::testing::mapping;

const MIB: u64 = 1 << 20;
const RAM: Attributes = Attributes::GUEST_RAM;
const READ_ONLY: Attributes = Attributes::GUEST_READ_ONLY;

fn pool(pages: u64) -> Vec<AtomicU64> {
    (0..pages * 512).map(|_| AtomicU64::new(u64::MAX)).collect()
}

#[test]
fn the_largest_blocks_that_fit_are_used() {
    let pool = pool(8);
    let mut tables = Tables::new(&pool, PhysAddr(0x8000));
    let span = Span::new(1022 * MIB - PAGE, 1026 * MIB + 2 * PAGE);
    tables.map(span.start, span, RAM).unwrap();
    let levels = [span.start, 1022 * MIB, 1024 * MIB, 2048 * MIB].map(|at| tables.walk(at).1);
    assert_eq!(levels, [3, 2, 1, 3]);
    assert_eq!(tables.lookup(span.start - 1), None);
    assert_eq!(tables.lookup(span.end()), None);
    assert_eq!(tables.lookup(ADDRESS_LIMIT + span.start), None);
}

#[test]
fn nothing_of_el2_is_both_writable_and_executable() {
    for Attributes(bits) in [
        Attributes::CODE,
        Attributes::CONSTANT,
        Attributes::DATA,
        Attributes::DEVICE,
    ] {
        assert!(AP::ReadOnly.matches_all(bits) || XN.is_set(bits));
    }
}

#[test]
fn bad_ranges_overlaps_and_an_empty_pool_are_errors() {
    let pool = pool(3);
    let mut tables = Tables::new(&pool, PhysAddr(0));
    let page = Span::new(0, PAGE);
    assert_eq!(tables.map(1, page, RAM), Err(Error::BadRange));
    assert_eq!(tables.map(ADDRESS_LIMIT, page, RAM), Err(Error::BadRange));
    assert_eq!(tables.map(0, page, RAM), Ok(()));
    assert_eq!(
        tables.map(0, Span::new(0, 2 * MIB), RAM),
        Err(Error::Overlap)
    );
    assert_eq!(tables.map(2 * MIB, page, RAM), Err(Error::PoolEmpty));
}

#[test]
fn an_entry_is_invalid_while_its_translations_are_dropped() {
    let pool = pool(3);
    let mut tables = Tables::new(&pool, PhysAddr(0));
    tables.map(0, Span::new(0, 2 * MIB), RAM).unwrap();
    let walker = Tables {
        pool: &pool,
        base: PhysAddr(0),
        used: 0,
    };
    let mut breaks = 0;
    let invalidate = |address| {
        assert_eq!(walker.lookup(address), None);
        breaks += 1;
    };
    tables
        .change(Span::new(MIB, PAGE), Some(READ_ONLY), invalidate)
        .unwrap();
    assert_eq!(breaks, 2, "the block, then the page");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn changes_reach_exactly_their_pages_within_the_pool_that_pack_sizes(
        guest in 0..2048u64,
        shift in prop_oneof![Just(0), Just(512), 0..512u64],
        pages in 1..3000u64,
        changes in prop::collection::vec((0..5000u64, 1..1200u64, any::<bool>()), 0..6),
    ) {
        let bank = mapping(1020 * MIB + guest * PAGE, (guest + shift) * PAGE, pages * PAGE);
        let mut domain = Domain::empty();
        domain.ram.push(bank).unwrap();
        let pool = pool(domain.table_bytes(None) / PAGE);
        let mut tables = Tables::new(&pool, PhysAddr(0x7000_0000));
        tables.map(bank.guest, bank.host, RAM).unwrap();

        let mut model = vec![None; 6200];
        model[guest as usize..][..pages as usize].fill(Some(RAM));
        for (first, count, unmap) in changes {
            let new = (!unmap).then_some(READ_ONLY);
            tables.change(Span::new(1020 * MIB + first * PAGE, count * PAGE), new, |_| {}).unwrap();
            for page in &mut model[first as usize..][..count as usize] {
                *page = page.and(new);
            }
        }
        for (attributes, page) in model.into_iter().zip(0..) {
            let expected = attributes.map(|a| (PhysAddr((page + shift) * PAGE + 8), a));
            prop_assert_eq!(tables.lookup(1020 * MIB + page * PAGE + 8), expected);
        }
    }
}
