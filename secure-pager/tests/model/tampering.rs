//! What an attacker with the run of the store can learn or change.

use bartizan_abi::pager::{Policy, Primitive};
use bartizan_secure_pager::{Access, Page, PageBytes, PageSealer, Tampered};

use crate::rig::{Rig, ZEROS};

fn rig(primitive: Primitive) -> Rig {
    Rig::new(4, 24, Policy::Lru, Some(primitive))
}

/// Fills a page with `byte`, and returns what the store then holds for it.
fn put(rig: &mut Rig, page: u32, byte: u8) -> PageBytes {
    rig.reach(page, Access::Write).unwrap().fill(byte);
    rig.empty_pool();
    rig.store.pages[page as usize]
}

fn is_caught(attack: impl Fn(&mut Rig)) {
    for primitive in Primitive::ALL {
        let mut rig = rig(primitive);
        put(&mut rig, 0, 1);
        put(&mut rig, 1, 2);
        attack(&mut rig);
        assert_eq!(rig.reach(1, Access::Read).err(), Some(Tampered(Page(1))));
        assert!(rig.mmu.0.is_empty());
        let is_blank = |frame: &PageBytes| *frame == ZEROS || *frame == [0xEE; _];
        assert!(
            rig.frames.iter().all(is_blank),
            "{primitive:?} left a trace"
        );
    }
}

#[test]
fn a_changed_bit_is_caught_at_either_end_of_a_page() {
    is_caught(|rig| rig.store.pages[1][0] ^= 1);
    is_caught(|rig| rig.store.pages[1][4095] ^= 0x80);
}

#[test]
fn swapped_pages_are_caught() {
    is_caught(|rig| rig.store.pages.swap(0, 1));
}

#[test]
fn an_old_version_is_caught() {
    is_caught(|rig| {
        let old = rig.store.pages[1];
        put(rig, 1, 3);
        rig.store.pages[1] = old;
    });
}

#[test]
fn a_change_after_the_copy_does_not_reach_the_guest() {
    for primitive in Primitive::ALL {
        let mut rig = rig(primitive);
        put(&mut rig, 0, 9);
        rig.store.races = true;
        assert!(*rig.reach(0, Access::Read).unwrap() == [9; _]);
        assert_eq!(rig.store.reads, 1);
    }
}

#[test]
fn the_same_bytes_never_seal_alike() {
    for primitive in Primitive::ALL.into_iter().filter(|p| p.seals()) {
        let mut rig = rig(primitive);
        let mut seen = vec![[5; _]];
        seen.extend([0, 0, 1].map(|page| put(&mut rig, page, 5)));
        rig.clear();
        rig.sealer = Some(PageSealer::new(primitive, &[8; 32]));
        seen.push(put(&mut rig, 0, 5));

        // A key stream that was used twice would show in every block.
        let mut blocks: Vec<_> = seen.iter().map(|page| &page[..16]).collect();
        blocks.sort();
        blocks.dedup();
        assert_eq!(blocks.len(), seen.len());
    }
}

#[test]
fn a_hashed_page_is_stored_as_it_is_under_its_sha256() {
    let mut rig = rig(Primitive::Sha256);
    assert!(put(&mut rig, 0, 0) == ZEROS);
    // The start of what `head -c 4096 /dev/zero | sha256sum` prints.
    assert_eq!(rig.store.records[0][..4], [0xAD, 0x7F, 0xAC, 0xB2]);
}
