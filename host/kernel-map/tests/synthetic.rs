//! The analysis against Images whose answers are known, and against damaged ones. Debian's kernels
//! are covered by the tests that boot them.

use bartizan_abi::image::Span;
use bartizan_abi::integrity::{Check, Header, Site};
use bartizan_kernel_map::synthetic::*;
use bartizan_kernel_map::{Error, KernelMap, Rules};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::{FromBytes, IntoBytes};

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
fn every_layout_gives_every_symbol_the_range_and_the_sites() {
    for layout in [Layout::Old, Layout::New, Layout::Relative] {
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
    let no_btf = Error::NoTypes;
    let expected = [
        (Check::Registers, Error::MissingSymbol("vectors")),
        (Check::ExecutableMemory, no_btf.clone()),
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
    // To skip `modules` is to skip `module-files`, so that needs no cause of its own.
    assert_eq!(map.unavailable().len(), Check::ALL.len() - 1);
}

fn with(more: &[(&str, usize)]) -> Vec<u8> {
    let more = more.iter().map(|&(name, at)| (name.to_owned(), at));
    build(Layout::Old, symbols().into_iter().chain(more).collect())
}

/// The offsets in the Image of the sites with this `rule`.
fn sites(image: &[u8], rule: u32) -> Vec<usize> {
    let map = KernelMap::parse(image).unwrap();
    let sites = map.sites().iter().filter(|site| site.rule == rule);
    sites.map(|site| STEXT + site.offset as usize).collect()
}

const HOOK: (&str, usize) = ("ftrace_call", STEXT + 0x610);

#[test]
fn dropped_functions_do_not_end_the_tracers_table() {
    for (image, pointers) in [
        (with_tracer(true, &[]), &TRACEABLE.map(|at| at - 8)[..]),
        (with_tracer(false, &[HOOK]), &[]),
    ] {
        assert_eq!(sites(&image, Site::TRACER_CALL), TRACEABLE.map(|at| at + 4));
        assert_eq!(sites(&image, Site::POINTER_LOW), pointers);
    }
}

#[test]
fn a_tracer_that_is_not_understood_is_refused_and_no_other_layout_is_tried() {
    let lost = refusal(&with(&[("ftrace_init", STEXT + 0x500)]));
    assert_eq!(lost, Error::Unrecognised("table of traceable functions"));
    for image in [with_tracer(true, &[HOOK]), with_tracer(false, &[])] {
        let mixed = Error::Unrecognised("layout of traceable functions");
        assert_eq!(refusal(&image), mixed);
    }
    let mut image = with_tracer(true, &[]);
    put(&mut image, TRACEABLE[1] + 4, &[0x9400_0001]);
    assert_eq!(
        refusal(&image).to_string(),
        "the tracer's site at second+0x4 holds 0x94000001, which no such site may hold"
    );
}

#[test]
fn the_header_is_watched_only_where_linux_maps_it_as_code() {
    let alias = STEXT + 0x500;
    let constants = STEXT + 0x600;
    let functions = [
        ("mark_linear_text_alias_ro", alias),
        ("mark_rodata_ro", constants),
    ];
    for (sealers, start) in [
        (&[][..], STEXT),
        (&[alias], 0),
        (&[alias, constants], STEXT),
    ] {
        let mut image = with(&functions);
        for &function in sealers {
            // `adrp x0, 0`, from a page that is 16 on.
            put(&mut image, function, &[0x90FF_FF80]);
        }
        let map = KernelMap::parse(&image).unwrap();
        assert_eq!(map.watched().start, start as u64);
    }
}

#[test]
fn a_kernel_that_would_raise_false_alarms_is_refused() {
    let calls = refusal(&with(&[("arch_static_call_transform", STEXT + 0x500)]));
    assert!(matches!(calls, Error::Unwatchable(_)));

    let mut image = with(&[("map_entry_trampoline", STEXT + 0x500)]);
    refer(&mut image, STEXT + 0x500, &[SWAPPER - 0x1000]);
    let table = Error::Unrecognised("page table for user space");
    assert_eq!(refusal(&image), table);
    refer(&mut image, STEXT + 0x500, &[SWAPPER - 0x2000]);
    assert!(KernelMap::parse(&image).is_ok());
}

#[test]
fn a_kernel_without_jump_labels_has_no_sites() {
    assert_eq!(without("jump_label_init").unwrap().sites(), []);
}

#[test]
fn a_kernel_whose_entry_is_unlisted_has_the_same_map() {
    let [listed, unlisted] =
        [sound(), with_unlisted_entry()].map(|it| KernelMap::parse(&it).unwrap());
    assert_eq!(unlisted.watched(), listed.watched());
    assert_eq!(unlisted.sites(), listed.sites());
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
    let places = [
        "__arm64_sys_io_destroy+0x3fc",
        "__arm64_sys_io_destroy+0x3f8",
        "0x20010",
    ];
    for (label, place) in LABELS.into_iter().zip(places) {
        let mut image = sound();
        put(&mut image, label, &[BRANCH + 1]);
        let kind = "jump label";
        let place = place.to_owned();
        let word = BRANCH + 1;
        assert_eq!(refusal(&image), Error::Site { kind, place, word });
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
        layout in prop_oneof![Just(Layout::Old), Just(Layout::New), Just(Layout::Relative)],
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
