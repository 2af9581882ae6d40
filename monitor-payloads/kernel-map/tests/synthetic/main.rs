//! The analysis against Images whose answers are known, and against damaged ones. Debian's kernels
//! are covered by the tests that boot them.

mod kernel;

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{Check, Header, Site};
use bartizan_kernel_map::{Error, KernelMap, Rules};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::{FromBytes, IntoBytes};

use crate::kernel::*;

fn sound() -> Vec<u8> {
    build(Layout::Old, symbols())
}

fn without(name: &str) -> Result<KernelMap, Error> {
    let mut symbols = symbols();
    symbols.retain(|(other, _)| other != name);
    KernelMap::parse(&build(Layout::Old, symbols))
}

fn refusal(image: &[u8]) -> Error {
    KernelMap::parse(image).unwrap_err()
}

#[test]
fn both_layouts_give_every_symbol_the_range_and_the_sites() {
    for layout in [Layout::Old, Layout::New] {
        let map = KernelMap::parse(&build(layout, symbols())).unwrap();
        for (name, at) in symbols() {
            assert_eq!(map.symbol(&name), Some(at as u64), "{layout:?} {name}");
        }
        assert_eq!(map.symbol("sys_call_table"), Some(SYS_CALL_TABLE as u64));
        assert_eq!(map.symbol("absent"), None);
        let size = (SWAPPER - STEXT) as u64;
        assert_eq!(map.watched(), Span::new(STEXT as u64, size));
        let rule = BRANCH;
        assert_eq!(
            map.sites(),
            [0x800, 0x804].map(|offset| Site { offset, rule })
        );
    }
}

#[test]
fn the_settings_follow_the_load_address() {
    let map = KernelMap::parse(&sound()).unwrap();
    let settings = map.settings(0x6020_0000, &Rules::default());
    let (header, sites) = Header::read_from_prefix(&settings).unwrap();
    assert_eq!(header.watched, Span::new(0x6021_0000, map.watched().size));
    assert_eq!((header.code_size, header.sites), (0x2000, 2));
    assert_eq!(sites, map.sites().as_bytes());
}

#[test]
fn a_check_that_cannot_be_made_is_named_with_its_cause_and_left_out() {
    let map = KernelMap::parse(&sound()).unwrap();
    let no_btf = Error::Needs("CONFIG_DEBUG_INFO_BTF");
    let expected = [
        (Check::Registers, Error::MissingSymbol("vectors")),
        (Check::ExecutableMemory, no_btf),
        (Check::Processes, no_btf),
    ];
    assert_eq!(map.unavailable(), expected);
    let rules = Rules {
        skipped: vec![Check::Modules],
        ..Rules::default()
    };
    assert_eq!(map.header(0, &rules).checks, Check::Mappings.bit());

    let mut large_pages = sound();
    large_pages[24] = 3 << 1;
    let map = KernelMap::parse(&large_pages).unwrap();
    assert_eq!(map.unavailable().len(), Check::ALL.len());
}

#[test]
fn a_tracer_whose_table_is_not_found_gets_no_sites() {
    let mut symbols = symbols();
    symbols.push(("ftrace_init".to_owned(), STEXT + 0x500));
    let map = KernelMap::parse(&build(Layout::Old, symbols)).unwrap();
    assert!(map.untraceable().is_some() && map.sites().len() == 2);
}

#[test]
fn a_kernel_without_jump_labels_has_no_sites() {
    assert_eq!(without("jump_label_init").unwrap().sites(), []);
}

#[test]
fn a_missing_landmark_is_named() {
    for name in ["_etext", "_sinittext", "primary_entry", "secondary_startup"] {
        assert_eq!(without(name).unwrap_err(), Error::MissingSymbol(name));
    }
}

#[test]
fn other_files_are_refused() {
    let mut big_endian = sound();
    big_endian[24] = 1;
    for file in [&[][..], b"\x7FELF", &[0; 4096], &big_endian] {
        assert_eq!(refusal(file), Error::NotAnImage);
    }
    assert_eq!(refusal(&sound()[..KALLSYMS]), Error::NoSymbols);
    assert_eq!(refusal(&sound()[..SWAPPER]), Error::Unrecognised("code"));
}

#[test]
fn a_jump_table_that_disagrees_with_the_code_is_refused() {
    for label in LABELS {
        let mut image = sound();
        put(&mut image, label, &[BRANCH + 1]);
        assert_eq!(refusal(&image), Error::Unrecognised("jump table"));
    }
}

#[test]
fn an_inference_that_disagrees_with_a_listed_symbol_is_refused() {
    for (name, at, what) in [
        ("swapper_pg_dir", SWAPPER + 0x1000, "top-level page table"),
        ("__start___jump_table", JUMP_TABLE + 16, "jump table"),
    ] {
        let mut symbols = symbols();
        symbols.push((name.to_owned(), at));
        assert_eq!(
            refusal(&build(Layout::New, symbols)),
            Error::Unrecognised(what)
        );
    }
}

/// Somewhere that the analysis reads.
fn sensitive_offset() -> impl Strategy<Value = usize> {
    prop_oneof![
        0..64usize,
        STEXT + 0x100..STEXT + 0x310,
        JUMP_TABLE..JUMP_TABLE + 48,
        KALLSYMS..KALLSYMS + 0x1500,
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_gives_an_error_or_a_map_that_stays_inside_the_file(
        layout in prop_oneof![Just(Layout::Old), Just(Layout::New)],
        damage in vec((sensitive_offset(), any::<u8>()), 1..4),
        cut in proptest::option::weighted(0.2, sensitive_offset()),
    ) {
        let mut image = build(layout, symbols());
        for (at, byte) in damage {
            image[at] = byte;
        }
        image.truncate(cut.unwrap_or(usize::MAX));
        if let Ok(map) = KernelMap::parse(&image) {
            let watched = map.watched();
            prop_assert!(watched.end() <= image.len() as u64);
            prop_assert!(map.sites().iter().all(|site| u64::from(site.offset) < watched.size));
        }
    }
}
