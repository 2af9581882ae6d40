//! Both forms of a list replay alike, and damage is found where it is.

use bartizan_abi::measure::Entry;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sha1::Sha1;
use sha2::{Digest as _, Sha256};

use super::record::template;
use super::*;
use crate::template_hash;

const NAMES: [&[u8]; 7] = [
    b"boot_aggregate",
    b"/a b ",
    b"/back\\slash",
    b"/line\nbreak\n",
    "/é".as_bytes(),
    b"/\xFF",
    b"/cr\r",
];

fn entries() -> impl Iterator<Item = Entry<'static>> {
    (NAMES.into_iter().zip(0..)).map(|(name, byte)| Entry {
        digest: [byte; _],
        name,
    })
}

fn list(form: fn(&Entry<'_>) -> Vec<u8>) -> Vec<u8> {
    entries().flat_map(|entry| form(&entry)).collect()
}

#[test]
fn both_forms_keep_every_name_and_give_the_same_register() {
    let register = entries().fold([0; _], |register, entry| {
        extended(&register, &template_hash(&entry))
    });
    for list in [list(binary_record), list(text_record)] {
        let mut names = Vec::new();
        let replayed = replay(&list[..], |record| {
            names.push(record.entry().unwrap().name.to_vec())
        })
        .unwrap();
        assert_eq!(
            (replayed.entries, replayed.registers),
            (7, [(REGISTER, register)].into())
        );
        assert_eq!(names, NAMES);
    }
}

#[test]
fn signatures_violations_and_other_registers_replay_alike_in_either_form() {
    let mut binary = Vec::new();
    let mut text = String::new();
    let mut registers = BTreeMap::<u32, Digest>::new();
    for (register, signature, is_violation) in [
        (10_u32, &[3_u8, 2][..], false),
        (11, &[], false),
        (10, &[], true),
    ] {
        let mut data = template(&Entry {
            digest: [1; _],
            name: b"/a 00",
        });
        data.extend([&(signature.len() as u32).to_le_bytes(), signature].concat());
        let (hash, extend) = if is_violation {
            ([0; 20], [0xFF; 32])
        } else {
            (Sha1::digest(&data).into(), Sha256::digest(&data).into())
        };
        let length = (data.len() as u32).to_le_bytes();
        binary.extend(
            [
                &register.to_le_bytes()[..],
                &hash,
                b"\x07\0\0\0ima-sig",
                &length,
                &data,
            ]
            .concat(),
        );
        let [hash, digest, signature] = [&hash[..], &[1; 32], signature].map(hex::encode);
        text += &format!("{register} {hash} ima-sig sha256:{digest} /a 00 {signature}\n");
        let value = registers.entry(register).or_default();
        *value = extended(value, &extend);
    }
    let edited = format!(
        "\u{FEFF}{}\r\n",
        text.replace(" \n", "\n").replace('\n', "\r\n")
    );
    for list in [&binary[..], text.as_bytes(), edited.as_bytes()] {
        assert_eq!(replay(list, |_| ()).unwrap().registers, registers);
    }
}

#[test]
fn damage_is_placed_by_record_and_offset() {
    for form in [binary_record, text_record] {
        let whole = list(form);
        let start = entries()
            .take(2)
            .map(|entry| form(&entry).len())
            .sum::<usize>();
        let mut flipped = whole.clone();
        flipped[start + 70] ^= 1;
        for damaged in [&flipped, &whole[..start + 60]] {
            let damage = replay(damaged, |_| ()).unwrap_err();
            assert_eq!(
                (damage.record, damage.offset),
                (2, start as u64),
                "{damage}"
            );
        }
    }
    let mut huge = list(binary_record);
    huge[37] = 0x7F;
    assert!(
        replay(&huge[..], |_| ())
            .unwrap_err()
            .cause
            .contains("cannot have")
    );
}

#[test]
fn a_byte_order_mark_is_passed_over_only_at_the_start_of_a_text_list() {
    let mark = "\u{FEFF}".as_bytes();
    let text = list(text_record);
    let marked = [mark, &text].concat();
    assert_eq!(replay(&marked[..], |_| ()).unwrap().entries, 7);

    let damage = replay(&marked.repeat(2)[..], |_| ()).unwrap_err();
    assert_eq!((damage.record, damage.offset), (7, marked.len() as u64));
    let binary = [mark, &list(binary_record)].concat();
    assert!(replay(&binary[..], |_| ()).is_err());
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_changed_byte_never_yields_another_entry(at: prop::sample::Index, byte: u8, is_text: bool) {
        let mut list = list(if is_text { text_record } else { binary_record });
        let at = at.index(list.len());
        list[at] = byte;
        let _ = replay(&list[..], |record| {
            assert!(record.entry().is_none_or(|entry| entries().any(|known| known == entry)));
        });
    }
}
