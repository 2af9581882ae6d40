use std::vec::Vec;

use super::*;
use crate::testing::FakeMemory;

type Log<'a> = MeasurementLog<'a, FakeMemory>;

/// A log with a list of `size` bytes, in memory that held something else.
fn log(size: u64, allowed: Option<&[Digest]>) -> Log<'_> {
    let memory = FakeMemory::new(2 * size as usize, 1);
    MeasurementLog::new(memory, Span::new(0, 2 * size), allowed)
}

fn digest(number: u32) -> Digest {
    Sha256::digest(number.to_le_bytes()).into()
}

fn extend(log: &mut Log, argument: u64, number: u32, path: &[u8]) -> Result<(), Refusal> {
    let data = [&digest(number), path].concat();
    log.extend(Permit::forged(may::Extend), argument, &data)
}

/// The names after the first entry's.
fn names(log: &Log) -> Vec<String> {
    let buffer = &mut [0; 0x2000];
    let mut list = log.read(&Permit::forged(may::Quote), 0, buffer);
    let entries = core::iter::from_fn(|| Entry::take(&mut list)).skip(1);
    Vec::from_iter(entries.map(|entry| entry.name.escape_ascii().to_string()))
}

/// Asks for one entry of each kind with the digest 1, and for a program with the digest 2.
fn boot(log: &mut Log) {
    extend(log, 0, 1, b"/data").unwrap();
    extend(log, JUDGE, 1, b"/a").unwrap();
    log.admit(digest(1), [b"box", b"/download"]).unwrap();
    extend(log, JUDGE, 2, b"/b").unwrap();
}

const BOOT: [&str; 4] = ["/data", "/a", "box/download", "/b"];

#[test]
fn a_full_list_still_extends_and_writes_nothing_more() {
    let mut log = log(0x1000, None);
    let long = [b'/'; MAX_NAME];
    for (number, path) in (0..).zip([&long[..], &long, &long, &long, b"/a"]) {
        let before = log.state.register;
        extend(&mut log, 0, number, path).unwrap();
        assert_ne!(log.state.register, before);
    }
    assert_eq!((log.state.entries, log.state.lost), (4, 2));
    let rest = log.state.bytes as usize..0x1000;
    assert!(log.memory.cached.borrow()[rest].iter().all(|&it| it == 1));
    assert_eq!(
        log.read(&Permit::forged(may::Quote), u64::MAX, &mut [0; 8]),
        []
    );
}

#[test]
fn a_domain_names_only_paths_and_a_refusal_is_listed_once() {
    let allowed = [digest(3)];
    let mut log = log(0x2000, Some(&allowed));
    for path in [&b""[..], b"retired", b"/a\0b", &[b'/'; MAX_NAME + 1]] {
        assert_eq!(extend(&mut log, 0, 1, path), Err(Refusal::Malformed));
    }
    assert_eq!(extend(&mut log, 2, 1, b"/a"), Err(Refusal::Malformed));
    for _ in 0..100 {
        assert_eq!(extend(&mut log, JUDGE, 3, b"/known"), Ok(()));
        let refused = extend(&mut log, JUDGE, 2, b"/odd");
        assert_eq!(refused, Err(Refusal::NotAllowed));
        assert_eq!(extend(&mut log, 0, 2, b"/data"), Ok(()));
    }
    assert_eq!(names(&log), ["/known", "refused /odd", "/data"]);
    assert!(log.has_admitted(&digest(3)) && !log.has_admitted(&digest(2)));

    assert!(extend(&mut log, JUDGE, 2, &[b'/'; MAX_NAME]).is_err());
    assert_eq!(names(&log)[3].len(), MAX_NAME);
    (4..1000).for_each(|number| assert!(extend(&mut log, JUDGE, number, b"/more").is_err()));
    assert_eq!(
        (log.state.entries, log.state.lost),
        (3 + u64::from(MAX_REFUSALS), 0)
    );
}

#[test]
fn a_thousand_boots_add_nothing_to_the_first() {
    let mut log = log(0x1000, None);
    boot(&mut log);
    let first = log.state;
    (0..1000).for_each(|_| boot(&mut log));
    extend(&mut log, JUDGE, 1, b"/copy").unwrap();
    assert_eq!(log.state, first);
    log.admit(digest(1), [b"other", b"/download"]).unwrap();
    assert_eq!(names(&log), [&BOOT[..], &["other/download"]].concat());
}

#[test]
fn only_a_judged_program_of_linuxs_counts_as_admitted() {
    let mut log = log(0x1000, None);
    extend(&mut log, 0, 1, b"/excluded").unwrap();
    log.admit(digest(1), [b"box", b"/download"]).unwrap();
    log.record(digest(1), &[b"policy-update"]);
    assert!(!log.has_admitted(&digest(1)) && !log.has_admitted(&[0; _]));
    extend(&mut log, JUDGE, 1, b"/judged").unwrap();
    assert!(log.has_admitted(&digest(1)));
}

#[test]
fn the_index_has_room_for_a_whole_list_of_usual_paths() {
    let mut log = log(0x1_0000, None);
    let count = 0x1_0000 / (Entry::HEADER as u32 + 32) - 1;
    for number in 0..count {
        extend(&mut log, JUDGE, number, &[b'/'; 32]).unwrap();
    }
    assert_eq!(log.state.lost, 0);
    assert!((0..2 * count).all(|number| log.has_admitted(&digest(number)) == (number < count)));

    // The others are still found, past the slots that these leave.
    for number in (0..count).step_by(2) {
        log.retire(Permit::forged(may::Quote), digest(number));
    }
    assert!((0..count).all(|number| log.has_admitted(&digest(number)) == (number % 2 == 1)));
}

#[test]
fn a_digest_whose_slots_are_all_taken_is_listed_each_time() {
    let mut log = log(0x1000, None);
    // Each of these has one slot, and it is the same one.
    let [first, second] = [[0; _], [102; _]];
    for digest in [first, second, first, second] {
        log.admit(digest, [b"/x", &[]]).unwrap();
    }
    assert!(log.has_admitted(&first) && !log.has_admitted(&second));
    assert_eq!(names(&log).len(), 3);
}

#[test]
fn a_retired_digest_is_listed_again_and_no_other_program_is() {
    let mut log = log(0x1000, None);
    boot(&mut log);
    log.retire(Permit::forged(may::Quote), digest(1));
    assert!(!log.has_admitted(&digest(1)) && log.has_admitted(&digest(2)));
    (0..2).for_each(|_| boot(&mut log));
    assert_eq!(names(&log), [&BOOT[..], &["retired"], &BOOT[..3]].concat());
}

#[test]
fn everything_is_listed_anew_on_request_and_in_the_same_slots() {
    let mut log = log(0x8000, None);
    for round in 0..100 {
        assert_eq!(
            log.list_anew(Permit::forged(may::Quote), false),
            1 + round * BOOT.len() as u64
        );
        assert!(!log.has_admitted(&digest(1)));
        (0..2).for_each(|_| boot(&mut log));
    }
}

#[test]
fn once_each_path_counts_no_digest_is_admitted_without_one() {
    let mut log = log(0x1000, None);
    extend(&mut log, JUDGE, 1, b"/a").unwrap();
    for each_path in [true, false] {
        log.list_anew(Permit::forged(may::Quote), each_path);
        for path in [b"/a", b"/b", b"/a", b"/b"] {
            extend(&mut log, JUDGE, 1, path).unwrap();
            assert!(!log.has_admitted(&digest(1)));
        }
    }
    assert_eq!(names(&log), ["/a", "/a", "/b", "/a", "/b"]);
}
