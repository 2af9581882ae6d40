//! What the verifier accepts, and which entry it blames when it does not.

use bartizan_quote::{Error, Signer};

use super::*;
use crate::Measured;

type List<'a> = &'a [(&'a str, u8)];

const A: List = &[
    ("boot_aggregate", 0),
    ("hypervisor", 1),
    ("linux/kernel", 2),
];
const B: List = &[
    ("boot_aggregate", 0),
    ("hypervisor", 1),
    ("linux/kernel", 3),
];

fn allowing(byte: u8) -> AllowList {
    AllowList::parse(&AllowList::line(&[byte; _], b"/any")).unwrap()
}

fn expectations(allowed: Option<AllowList>) -> Arc<Expectations> {
    let release = |(title, boot): (&str, List)| {
        let measured = |&(name, byte): &(&str, u8)| Measured {
            name: name.into(),
            sha256: [byte; _],
        };
        let boot = boot.iter().map(measured).collect();
        let reference = Reference {
            version: Reference::VERSION,
            boot,
            carried: allowing(10),
            allowed: None,
            omitted: Some(Omissions::default()),
        };
        (title.to_owned(), Arc::new(reference))
    };
    Arc::new(Expectations {
        releases: [("A", A), ("B", B)].map(release).into(),
        allowed: allowed.into_iter().map(Arc::new).collect(),
    })
}

fn encode(list: List) -> (Vec<u8>, State) {
    let mut bytes = Vec::new();
    let mut state = State::default();
    for &(name, byte) in list {
        let entry = Entry {
            digest: [byte; _],
            name: name.as_bytes(),
        };
        entry.record(|piece| bytes.extend(piece));
        state.register = extended(&state.register, &template_hash(&entry));
    }
    (bytes, state)
}

fn quoted(state: State) -> Evidence {
    let nonce = [7; _];
    Evidence {
        nonce,
        state,
        quote: Signer::new(&[1; _]).quote(&state, &nonce, 0),
    }
}

/// The verdict on a device that measured `ran` and shows `shown`, a few bytes at a time.
fn verdict(verifier: &mut Verifier, ran: List, shown: List) -> Result<String, Failure> {
    encode(shown).0[verifier.offset() as usize..]
        .chunks(13)
        .for_each(|piece| verifier.feed(piece));
    let key = Signer::new(&[1; _]).public();
    verifier
        .conclude(&key, &quoted(encode(ran).1))
        .map(str::to_owned)
}

fn honest(ran: List) -> Result<String, Failure> {
    verdict(
        &mut Verifier::new(expectations(Some(allowing(11))), 0),
        ran,
        ran,
    )
}

#[test]
fn either_release_passes_and_a_mixture_or_a_part_of_one_does_not() {
    assert_eq!([A, B].map(|boot| honest(boot).unwrap()), ["A", "B"]);
    assert_eq!(honest(&A[..2]), Err(Failure::Short(2)));
    for (ran, index) in [
        ([A, &[("rtos/kernel", 2)]].concat(), 3),
        (vec![A[0], ("hypervisor", 9), ("linux/kernel", 9)], 1),
        (vec![A[0], A[1], ("/bin/sh", 10)], 2),
    ] {
        assert!(matches!(honest(&ran), Err(Failure::Release(fault)) if fault.index == index));
    }
}

#[test]
fn the_first_unknown_program_is_named_however_it_is_called() {
    let known = [
        A,
        &[
            ("/init", 10),
            ("/bin/x", 11),
            ("policy-update", 5),
            ("m/payload-update", 6),
        ],
    ]
    .concat();
    assert_eq!(honest(&known).unwrap(), "A");
    for name in ["/bin/evil", "box/download", "/x/payload-update"] {
        let ran = [&known[..], &[(name, 12), ("/later", 13)]].concat();
        let message = honest(&ran).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("entry 7, {name} (sha256 0c0c")),
            "{message}"
        );
        assert!(verdict(&mut Verifier::new(expectations(None), 0), &ran, &ran).is_ok());
    }
}

#[test]
fn an_entry_that_is_edited_removed_or_moved_is_an_altered_list() {
    let ran = [A, &[("/evil", 12), ("/bin/x", 11)]].concat();
    for shown in [
        [A, &[("/evil", 11), ("/bin/x", 11)]].concat(),
        [A, &[("/bin/x", 11)]].concat(),
        [A, &[("/bin/x", 11), ("/evil", 12)]].concat(),
        A.to_vec(),
    ] {
        let verifier = &mut Verifier::new(expectations(None), 0);
        assert_eq!(verdict(verifier, &ran, &shown), Err(Failure::Altered));
    }
}

#[test]
fn a_replayed_or_foreign_quote_and_an_overflow_fail_as_such() {
    let mut verifier = Verifier::new(expectations(None), 0);
    let (list, state) = encode(A);
    verifier.feed(&list);
    let key = Signer::new(&[1; _]).public();
    let other = Signer::new(&[2; _]).public();
    let replayed = Evidence {
        nonce: [8; _],
        ..quoted(state)
    };
    assert_eq!(verifier.conclude(&key, &replayed), Err(Error::Nonce.into()));
    assert_eq!(
        verifier.conclude(&other, &quoted(state)),
        Err(Error::Signature.into())
    );
    let overflowed = quoted(State {
        register: [9; _],
        lost: 1,
        ..state
    });
    assert_eq!(
        verifier.conclude(&key, &overflowed),
        Err(Failure::Overflow(3))
    );
}

#[test]
fn a_refusal_is_news_but_no_fault_and_a_pardon_covers_only_linuxs_past() {
    let mut ran = [A, &[("/evil", 12), ("refused /worse", 13)]].concat();
    let verifier = &mut Verifier::new(expectations(Some(allowing(11))), 5);
    assert!(verdict(verifier, &ran, &ran).is_ok());
    assert_eq!(verifier.take_refusals()[0].name, b"refused /worse");
    ran.push(("/evil", 12));
    assert!(
        matches!(verdict(verifier, &ran, &ran), Err(Failure::Program(fault)) if fault.index == 5)
    );
    let ran = [A, &[("box/download", 12)]].concat();
    assert!(
        verdict(
            &mut Verifier::new(expectations(Some(allowing(11))), 5),
            &ran,
            &ran
        )
        .is_err()
    );
}

#[test]
fn releases_that_differ_only_in_their_lists_are_told_apart_by_what_runs() {
    let same_image = |byte: u8| {
        let reference = Reference {
            allowed: Some(allowing(byte)),
            ..(*expectations(None).releases[0].1).clone()
        };
        (byte.to_string(), Arc::new(reference))
    };
    let expected = Arc::new(Expectations {
        releases: [20, 21].map(same_image).into(),
        allowed: Vec::new(),
    });
    let verifier = &mut Verifier::new(expected, 0);
    let mut ran = [A, &[("/new", 21)]].concat();
    assert_eq!(verdict(verifier, &ran, &ran).unwrap(), "21");
    ran.push(("/old", 20));
    assert!(matches!(
        verdict(verifier, &ran, &ran),
        Err(Failure::Program(_))
    ));
}

#[test]
fn a_device_omits_what_any_release_that_it_could_pass_under_omits() {
    let mut excluding = allowing(20);
    excluding.exclude("/tmp/").unwrap();
    let release = |image: usize, allowed, omitted: Option<Omissions>| {
        let reference = Reference {
            allowed,
            omitted,
            ..(*expectations(None).releases[image].1).clone()
        };
        (String::new(), Arc::new(reference))
    };
    let none = Some(Omissions::default());
    let strict = release(0, Some(allowing(20)), none);
    let unjudged = release(0, None, none);
    let lenient = release(0, Some(excluding.clone()), none);
    let old = release(0, Some(allowing(20)), None);
    let other_image = release(1, None, Some(Omission::Kprobes.into()));
    for (releases, own, omitted) in [
        (vec![&other_image, &strict], None, "none"),
        (vec![&strict, &unjudged], None, "allow-list"),
        (vec![&unjudged], Some(allowing(21)), "none"),
        (vec![&strict, &lenient], None, "excluded-paths"),
        (vec![&strict], Some(excluding), "excluded-paths"),
        (vec![&old], None, "others-unknown"),
    ] {
        let expected = Expectations {
            releases: releases.into_iter().cloned().collect(),
            allowed: own.into_iter().map(Arc::new).collect(),
        };
        let verifier = &mut Verifier::new(Arc::new(expected), 0);
        verdict(verifier, A, A).unwrap();
        assert_eq!(verifier.omitted().to_string(), omitted);
    }
}

#[test]
fn a_retirement_accounts_for_the_earlier_entries_of_its_digest_and_for_nothing_else() {
    let retired = [A, &[("/old", 12), ("box/download", 12), ("retired", 12)]].concat();
    assert_eq!(honest(&retired).unwrap(), "A");
    for (ran, index) in [
        ([&retired[..], &[("/old", 12)]].concat(), 6),
        (
            [A, &[("/old", 12), ("/evil", 13), ("retired", 12)]].concat(),
            4,
        ),
        ([A, &[("/old", 12), ("/retired", 12)]].concat(), 3),
    ] {
        assert!(matches!(honest(&ran), Err(Failure::Program(fault)) if fault.index == index));
    }
}

#[test]
fn an_entry_that_a_second_judge_allows_is_not_the_one_to_blame() {
    let ran = [A, &[("/old", 12), ("/bin/x", 11), ("/evil", 13)]].concat();
    let verifier = &mut Verifier::new(expectations(Some(allowing(11))), 0);
    assert!(verdict(verifier, &ran, &ran).is_err());
    let blamed = verifier.excuse(|_, entry| entry.digest == [12; 32]);
    assert!(matches!(blamed, Err(Failure::Program(fault)) if fault.index == 5));
    let excused = verifier.excuse(|_, _| true).unwrap();
    assert_eq!(Vec::from_iter(excused.iter().map(|it| it.index)), [3, 5]);
}

#[test]
fn each_path_is_needed_only_for_an_exclude_that_the_device_neither_knows_nor_overrules() {
    let excluding = |pattern| {
        let mut list = allowing(20);
        list.exclude(pattern).unwrap();
        list
    };
    let lax = Some(Omission::AllowListEnforcement.into());
    for (omitted, own, is_needed) in [
        (lax, allowing(21), false),
        (lax, excluding("/tmp/"), false),
        (lax, excluding("/home/"), true),
        (None, excluding("/home/"), true),
        (Some(Omissions::default()), excluding("/home/"), false),
    ] {
        let release = Reference {
            allowed: Some(excluding("/tmp/")),
            omitted,
            ..(*expectations(None).releases[0].1).clone()
        };
        let expected = Expectations {
            releases: vec![(String::new(), Arc::new(release))],
            allowed: vec![Arc::new(own)],
        };
        let verifier = &mut Verifier::new(Arc::new(expected), 0);
        verdict(verifier, A, A).unwrap();
        assert_eq!(verifier.needs_each_path(), is_needed);
    }
}
