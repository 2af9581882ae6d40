//! What system files may say, and how they are refused.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;

use super::{Folder, TestParts};
use crate::System;

const PLAIN: &str = r#"board = "qemu-virt"

[domain.rtos]
kernel = "raw.bin"
memory = "8MiB"
cores = [1, 2]
"#;

/// A fixture lists what its report must say after `# says:`, and marks the line at fault `# here`.
#[test]
fn each_wrong_file_is_refused_at_its_line_and_with_its_reason() {
    let folder = Folder::new();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/refused");
    let fixtures: Vec<_> = fs::read_dir(fixtures).unwrap().collect();
    assert!(!fixtures.is_empty());

    let mut failures = Vec::new();
    for fixture in fixtures {
        let path = fixture.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        let phrases = text
            .lines()
            .filter_map(|line| line.strip_prefix("# says: "));
        let phrases: Vec<_> = phrases.collect();
        assert!(!phrases.is_empty(), "{path:?} expects nothing");
        // Without the phrases, so that the excerpt cannot supply them.
        let text = text.splitn(phrases.len() + 1, '\n').last().unwrap();
        let line = text.lines().position(|line| line.ends_with("# here"));
        let line = line.map_or(1, |index| index + 1);

        match folder.check(text) {
            Ok(_) => failures.push(format!("{path:?} was accepted")),
            Err(error) => {
                let report = error.to_string();
                if (error.count(), error.line()) != (1, Some(line))
                    || !phrases.iter().all(|p| report.contains(p))
                {
                    failures.push(format!("{path:?}: wanted {phrases:?} at {line}:\n{report}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn a_report_shows_the_place_the_text_and_the_mend() {
    let text = PLAIN
        .replace("memory", "memroy")
        .replace("raw.bin", "sample:rtos");
    let error = System::parse(&text, "my.toml").unwrap_err();
    let expected = r#"unknown key `memroy` in [domain.rtos]
 --> my.toml:5:1
  |
5 | memroy = "8MiB"
  | ^^^^^^
  |
  = help: did you mean `memory`?"#;
    assert_eq!(error.to_string(), expected);
}

#[test]
fn every_mistake_is_reported_at_once_and_none_that_only_follows_from_another() {
    let lines = |text: &str| {
        let report = Folder::new().check(text).unwrap_err().to_string();
        let places = report.split("system.toml:").skip(1);
        Vec::from_iter(places.map(|place| place.split(':').next().unwrap().parse::<u32>().unwrap()))
    };
    let marked = |text: &str| {
        let numbers = (1..).zip(text.lines());
        Vec::from_iter(numbers.filter_map(|(n, line)| line.ends_with("# here").then_some::<u32>(n)))
    };
    let meanings = "board = 'qemu-virt'
        gic = 7 # here
        [domain.a]
        kernel = 'absent.bin' # here
        memroy = '8MiB' # here
        cores = [9] # here
        [domain.b]
        kernel = 'raw.bin'
        memory = 8 # here
        devices = ['rct'] # here
        [monitor.m]
        payload = 'payload.elf'
        watch = 'a'
        core = 1
        period = 5 # here
        [channel.c]
        between = ['a', 'b']
        size = '5KiB' # here
        [measurement]
        alow = 'list' # here";
    let syntax = "board = qemu-virt # here\n[domain.a]\nmemory = 8MiB # here\ncores = [0]";
    for text in [meanings, syntax] {
        assert_eq!(lines(text), marked(text));
    }
}

#[test]
fn a_file_of_nothing_but_mistakes_or_brackets_gets_a_short_report() {
    let folder = Folder::new();
    let keys = String::from_iter((0..500).map(|n| format!("key{n} = 1\n")));
    let report = folder.check(&(PLAIN.to_owned() + &keys)).unwrap_err();
    assert!(report.to_string().ends_with("error: and 480 more"));
    let deep = format!("{PLAIN}devices = {}", "[".repeat(100_000));
    assert_eq!(folder.check(&deep).unwrap_err().count(), 1);
}

#[test]
fn every_way_of_typing_a_system_packs_the_same_image() {
    let folder = Folder::new();
    let plain = folder.pack(PLAIN).image;
    for (from, to) in [
        ("qemu-virt", "QEMU-Virt"),
        ("[1, 2]", r#""1-2""#),
        ("[1, 2]", r#""1, 2""#),
        ("[1, 2]", r#"["1", 0x2]"#),
        (r#""8MiB""#, "0x80_0000"),
        ("8MiB", "8 mb"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("board", "\u{FEFF}board"),
        ("raw.bin", "./raw.bin"),
    ] {
        let image = folder.pack(&PLAIN.replace(from, to)).image;
        assert!(image.bytes() == plain.bytes(), "{to:?}");
    }
}

#[test]
fn a_file_is_read_in_utf16_and_refused_in_a_legacy_encoding() {
    let folder = Folder::new();
    let load = |bytes: &[u8]| {
        folder.put("system.toml", bytes);
        System::load(folder.0.path().join("system.toml"))
    };
    let units = || "\u{FEFF}".encode_utf16().chain(PLAIN.encode_utf16());
    for encode in [u16::to_le_bytes, u16::to_be_bytes] {
        let system = load(&units().flat_map(encode).collect::<Vec<_>>()).unwrap();
        assert_eq!(system.domains()[0].cores, [1, 2]);
    }
    let error = load(b"board = 'qemu-virt'\n# caf\xE9\n").unwrap_err();
    assert!(
        error.message().ends_with("its line 2 is not UTF-8 text"),
        "{error}"
    );
}

#[test]
fn a_system_holds_sixteen_domains_and_no_more() {
    let folder = Folder::new();
    let with_others = |count: usize| {
        let other = |n| format!("[domain.d{n}]\nkernel = 'raw.bin'\nmemory = '1MiB'\n");
        PLAIN.to_owned() + &(0..count).map(other).collect::<String>()
    };
    assert_eq!(folder.pack(&with_others(15)).system.domains.len(), 16);
    let error = folder.check(&with_others(16)).unwrap_err();
    assert!(error.message().contains("at most 16 domains"), "{error}");
}

#[test]
fn a_command_line_cannot_outgrow_what_linux_keeps() {
    let mut system = Folder::new().check(PLAIN).unwrap();
    system.append_cmdline("rtos", &"x".repeat(1000)).unwrap();
    assert!(system.append_cmdline("rtos", &"x".repeat(1000)).is_err());
    assert!(system.append_cmdline("nobody", "x").is_err());
}

#[test]
fn the_manuals_examples_are_accepted() {
    let folder = Folder::new();
    folder.put("rtos.elf", &super::simple_elf(0x4000_0000, b"rtos"));
    let manual = include_str!("../../../../docs/reference/system-file.md");
    let blocks = manual.split("```toml\n").skip(1);
    let blocks = blocks.filter_map(|rest| rest.split("```").next());
    let systems: Vec<_> = blocks.filter(|block| block.starts_with("board")).collect();
    assert!(!systems.is_empty());
    for system in systems {
        folder.check(system).unwrap();
    }
}

#[test]
fn no_edit_of_a_system_file_panics() {
    let folder = Folder::new();
    let text = format!(
        "gic = 3\nmemory = '64MiB'\n{PLAIN}address = 0x4200_0000\nload_address = 0x4000_1000\n\
         devices = ['rtc']\n[monitor.m]\npayload = 'payload.elf'\nwatch = 'rtos'\ncore = 3\n\
         period = '1s'\nmemory = '4MiB'"
    );
    folder.check(&text).unwrap();
    let insert = "[0-9]{0,20}|[\\[\\]\"'=.,#\n\t\\\\{}-]|é|\u{202E}|\0|GiB";
    let edits = prop::collection::vec((any::<Index>(), 0..3usize, insert), 1..3);
    proptest!(ProptestConfig::with_cases(1000), |(edits in edits)| {
        let mut text = text.clone();
        for (at, removed, inserted) in edits {
            let start = text.floor_char_boundary(at.index(text.len()));
            text.replace_range(start..text.ceil_char_boundary(start + removed), &inserted);
        }
        match folder.check(&text) {
            Ok(system) => prop_assert!(system.pack(&mut TestParts::new()).is_ok()),
            Err(error) => prop_assert!(error.to_string().contains("system.toml:"), "{error}"),
        }
    });
}
