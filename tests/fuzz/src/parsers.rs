//! What comes in files and messages.

use std::sync::LazyLock;

use bartizan_abi::identity::Identity;
use bartizan_abi::image::{Span, System};
use bartizan_abi::mailbox::{ToAgent, ToMonitor};
use bartizan_abi::management::ManagementResponse;
use bartizan_abi::measure::Entry;
use bartizan_abi::policy::Piece;
use bartizan_abi::wire::{Report, Request};
use bartizan_attestation::{AllowList, ima};
use bartizan_havc::compile::Policy;
use bartizan_havc::{Class, Table, Type};
use bartizan_hypervisor::config::firmware::Firmware;
use bartizan_hypervisor::config::validate::{memory, validate};
use bartizan_hypervisor::testing::watched_system;
use bartizan_kernel_map::image::Image;
use bartizan_kernel_map::types::Types;
use bartizan_kernel_map::{KernelMap, synthetic};
use bartizan_program::program::Program;
use zerocopy::{FromBytes, IntoBytes};

use crate::damaged;

const MIB: u64 = 1 << 20;

/// The hypervisor's description of its system, and a guest's program.
pub fn boot_image(input: &[u8]) {
    let image = Span::new(2 * MIB, 4 * MIB);
    let firmware = Firmware {
        memory: [Span::new(0, 64 * MIB)].into(),
        ..Firmware::default()
    };
    let system = damaged(watched_system().as_bytes().to_vec(), input);
    let system = System::read_from_bytes(&system).unwrap();
    match validate(&system, image, &firmware) {
        Ok(_) => {
            let spans = Vec::from_iter(
                memory(&system)
                    .map(|(_, span)| span)
                    .chain([image])
                    .filter(|span| span.size > 0),
            );
            for (index, one) in spans.iter().enumerate() {
                assert!(one.end() <= 64 * MIB);
                assert!(
                    spans[..index]
                        .iter()
                        .all(|other| one.end() <= other.start || other.end() <= one.start)
                );
            }
        }
        Err(refusal) => assert!(!refusal.to_string().is_empty()),
    }
    if let Ok(program) = Program::parse_within(input.to_vec(), MIB) {
        let located = program.locate(0x4000_0000, None);
        assert!(
            located
                .segments
                .iter()
                .all(|it| it.bytes.len() as u64 <= it.memory.size)
        );
    }
}

/// Whatever decodes can be encoded, and then decodes to the same.
pub fn wire(input: &[u8]) {
    macro_rules! round_trip {
        ($($kind:ident),+) => {$(
            if let Some(message) = $kind::decode(input) {
                assert_eq!($kind::decode(message.encode(&mut [0; _])), Some(message));
            }
        )+};
    }
    // The transport carries nothing longer.
    if input.len() <= bartizan_abi::wire::MAX_MESSAGE {
        round_trip!(
            Request,
            Report,
            ManagementResponse,
            ToMonitor,
            ToAgent,
            Piece
        );
    }
    let _ = Identity::decode(input);
}

const SANDBOX: &str = include_str!("../../../havc/policies/sandbox.te");
const SMALL: &str = "class door class door { open shut } attribute all; type a, all; type b, all;
    allow { all -b } self:door *; neverallow b ~a:door ~open; permissive a; dontaudit a b:door shut;";

pub fn policies() -> Vec<Vec<u8>> {
    let table = Policy::compile(SMALL).unwrap().bytes().to_vec();
    vec![SANDBOX.into(), SMALL.into(), table]
}

/// A policy's text, whose table must be sound, and a table as a guest might load it.
pub fn policy(input: &[u8]) {
    if let Ok(text) = str::from_utf8(input)
        && let Ok(policy) = Policy::compile(text)
    {
        policy.table().verify(|| ()).unwrap();
    }
    let words = Vec::from_iter(
        input
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_le_bytes(word)),
    );
    if let Ok(table) = Table::new(&words)
        && table.verify(|| ()).is_ok()
    {
        for index in 0..64 {
            table.decide(Type(index % 4), Type(index / 16), Class(index as u8));
            table.permission_names(Class(index as u8));
            table
                .type_name(Type(index))
                .map(|name| table.find_type(name));
        }
    }
}

/// A small kernel with either layout of its symbols. A map of it stays inside the file.
pub fn kernel_symbols(input: &[u8]) {
    static KERNELS: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
        [synthetic::Layout::Old, synthetic::Layout::New]
            .map(|it| synthetic::build(it, synthetic::symbols()))
    });
    let Some((layout, input)) = input.split_first() else {
        return;
    };
    let image = damaged(KERNELS[usize::from(layout % 2)].clone(), input);
    if let Ok(map) = KernelMap::parse(&image) {
        let watched = map.watched();
        assert!(watched.end() <= image.len() as u64);
        assert!(
            map.sites()
                .iter()
                .all(|site| u64::from(site.offset) < watched.size)
        );
    }
}

/// BTF in which a task holds an array of integers, and an enumeration gives its last index.
pub fn types() -> Vec<Vec<u8>> {
    const NAMES: &[u8] = b"\0task_struct\0a\0LAST\0";
    let int = 1 << 24;
    let array = 3 << 24;
    let structure = 4 << 24;
    let enumeration = 6 << 24;
    let types: [&[u32]; 4] = [
        &[0, int, 4, 0],
        &[0, array, 0, 1, 1, 3],
        &[0, enumeration | 1, 4, 15, 2],
        &[1, structure | 1, 12, 13, 2, 0],
    ];
    let types = types.concat();
    let names = NAMES.len() as u32;
    let size = types.as_bytes().len() as u32;
    let header = [0x1_EB9F, 24, 0, size, size, names];
    vec![[header.as_bytes(), types.as_bytes(), NAMES].concat()]
}

pub fn kernel_types(input: &[u8]) {
    let image = [&[0; 56][..], b"ARM\x64\0\0\0\0", input].concat();
    let Ok(btf) = Image::new(&image).and_then(Types::find) else {
        return;
    };
    for path in ["task_struct.a[LAST]", "task_struct.a.a[1].a", "a.a"] {
        let offset = btf.size(path).and_then(|size| btf.field(path, size));
        assert!(offset.unwrap_or(0) <= u32::MAX.into());
    }
}

pub fn lists() -> Vec<Vec<u8>> {
    let digest = [7; _];
    let name = &b"/bin/a b"[..];
    let keylime = format!(
        r#"{{"meta":{{"version":1}},"digests":{{"/a":["{}"]}},"excludes":["/tmp/.*"]}}"#,
        "07".repeat(32)
    );
    let entry = Entry { digest, name };
    let lists = [
        ima::binary_record(&entry),
        ima::text_record(&entry),
        AllowList::line(&digest, name),
    ];
    lists
        .map(|record| record.repeat(2))
        .into_iter()
        .chain([keylime.into()])
        .collect()
}

/// IMA's lists, whose entries survive being written in either form, and allow-lists.
pub fn measurements(input: &[u8]) {
    let _ = AllowList::parse(input);
    let _ = ima::replay(input, |record| {
        let Some(entry) = record.entry() else { return };
        let [binary, text] = [ima::binary_record(&entry), ima::text_record(&entry)].map(|list| {
            ima::replay(&list[..], |_| ())
                .ok()
                .map(|replay| replay.registers)
        });
        assert!(binary.is_some() && (text.is_none() || text == binary));
    });
}
