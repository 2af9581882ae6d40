//! Builds a tiny Image with the parts that the analysis reads.

pub const STEXT: usize = 0x1_0000;
const SECONDARY_STARTUP: usize = STEXT + 0x100;
const JUMP_LABEL_INIT: usize = STEXT + 0x200;
const DO_EL0_SVC: usize = STEXT + 0x300;
const HANDLERS: usize = STEXT + 0x400;
/// Three jump labels, each of which leads eight words on. The last is in init code.
pub const LABELS: [usize; 3] = [STEXT + 0x804, STEXT + 0x800, INIT + 0x10];
const ETEXT: usize = 0x1_2000;
pub const SYS_CALL_TABLE: usize = ETEXT + 0x40;
pub const JUMP_TABLE: usize = ETEXT + 0x108;
pub const KALLSYMS: usize = ETEXT + 0x200;
const IDMAP: usize = 0x1_8000;
pub const SWAPPER: usize = 0x1_9000;
const INIT: usize = 0x2_0000;
const RELOCATIONS: usize = INIT + 0x100;

/// The table of traceable functions, and the two functions that it lists.
pub const TRACE_TABLE: usize = INIT + 0x200;
pub const TRACEABLE: [usize; 2] = [STEXT + 0x908, STEXT + 0x928];
const FTRACE_INIT: usize = STEXT + 0x500;
const LINKED: u32 = 0xFFFF_8000;

pub const NOP: u32 = 0xD503_201F;
pub const BRANCH: u32 = 0x1400_0008;

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// Offsets first, as in 6.1.
    Old,
    /// Offsets last, as in 6.12.
    New,
    /// Likewise, but aligned to four, and each counts from its own place, as in 7.0.
    Relative,
}

pub fn symbols() -> Vec<(String, usize)> {
    let named = [
        ("_stext", STEXT),
        ("secondary_startup", SECONDARY_STARTUP),
        ("jump_label_init", JUMP_LABEL_INIT),
        ("do_el0_svc", DO_EL0_SVC),
        ("__arm64_sys_io_setup", HANDLERS),
        ("__arm64_sys_io_destroy", HANDLERS + 8),
        ("_etext", ETEXT),
        ("_sinittext", INIT),
        ("primary_entry", INIT + 4),
    ];
    let named = named.map(|(name, at)| (name.to_owned(), at));
    // Enough for a second marker, and one name whose length takes two bytes.
    let fillers = (0..300).map(|number| (format!("f{number}"), STEXT + 0x1000 + 4 * number));
    let long = ("x".repeat(200), STEXT + 0x1F00);
    named.into_iter().chain(fillers).chain([long]).collect()
}

pub fn put(image: &mut [u8], at: usize, words: &[u32]) {
    for (index, word) in words.iter().enumerate() {
        image[at + 4 * index..][..4].copy_from_slice(&word.to_le_bytes());
    }
}

/// A function that forms each address in turn, with ADRP and ADD.
pub fn refer(image: &mut [u8], function: usize, addresses: &[usize]) {
    for (index, &address) in addresses.iter().enumerate() {
        let pages = (address / 4096 - function / 4096) as u32;
        let adrp = 0x9000_0001 | (pages & 3) << 29 | (pages >> 2) << 5;
        let add = 0x9100_0021 | (address as u32 & 0xFFF) << 10;
        put(image, function + 8 * index, &[adrp, add]);
    }
}

pub fn build(layout: Layout, mut symbols: Vec<(String, usize)>) -> Vec<u8> {
    let mut image = vec![0; INIT + 0x1000];
    put(
        &mut image,
        0,
        &[0xFA40_5A4D, 0x1400_0000 | (INIT as u32 / 4)],
    );
    // Its pages are 4 KiB.
    image[24] = 1 << 1;
    image[56..60].copy_from_slice(b"ARM\x64");

    refer(&mut image, SECONDARY_STARTUP, &[SWAPPER, IDMAP]);
    refer(&mut image, DO_EL0_SVC, &[ETEXT, SYS_CALL_TABLE]);
    refer(
        &mut image,
        JUMP_LABEL_INIT,
        &[ETEXT, JUMP_TABLE, JUMP_TABLE + 48],
    );
    for (index, (label, word)) in LABELS.into_iter().zip([NOP, BRANCH, NOP]).enumerate() {
        let entry = JUMP_TABLE + 16 * index;
        let distance = label.wrapping_sub(entry) as u32;
        put(
            &mut image,
            entry,
            &[distance, distance.wrapping_add(32 - 4)],
        );
        put(&mut image, label, &[word]);
    }
    for call in 0..2 {
        let [place, value] = [SYS_CALL_TABLE, HANDLERS].map(|first| (first + 8 * call) as u32);
        let relocation = [place, LINKED, 1027, 0, value, LINKED];
        put(&mut image, RELOCATIONS + 24 * call, &relocation);
    }

    symbols.sort_by_key(|(_, at)| *at);
    let table = kallsyms(layout, &symbols);
    image[KALLSYMS..][..table.len()].copy_from_slice(&table);
    image
}

/// A kernel whose entry and start-up code are among the constants, and unlisted.
pub fn with_unlisted_entry() -> Vec<u8> {
    const ENTRY: usize = IDMAP - 0x1000 + 0x68;
    let mut symbols = symbols();
    symbols.retain(|(name, _)| name != "primary_entry" && name != "secondary_startup");
    symbols.push(("record_mmu_state".into(), INIT + 8));
    let mut image = build(Layout::New, symbols);
    let words = |from: usize, to: usize| (to - from) as u32 / 4;
    put(&mut image, 4, &[0x1400_0000 | words(4, ENTRY)]);
    put(&mut image, ENTRY, &[0x9400_0000 | words(ENTRY, INIT + 8)]);
    refer(&mut image, ENTRY + 0x100, &[SWAPPER, IDMAP]);
    image
}

/// A kernel with a function tracer. Its table starts with the zeros of dropped functions, and its
/// pointers are in place, as packed relocations leave them. With `pointers`, each function has two
/// more NOPs before it.
pub fn with_tracer(pointers: bool, more: &[(&str, usize)]) -> Vec<u8> {
    let named = [
        ("ftrace_init", FTRACE_INIT),
        ("ftrace_caller", STEXT + 0x600),
        ("first", TRACEABLE[0]),
        ("second", TRACEABLE[1]),
    ];
    let named = named
        .iter()
        .chain(more)
        .map(|&(name, at)| (name.into(), at));
    let mut image = build(Layout::New, symbols().into_iter().chain(named).collect());
    refer(&mut image, FTRACE_INIT, &[TRACE_TABLE + 40, TRACE_TABLE]);
    for (index, function) in TRACEABLE.into_iter().enumerate() {
        let entry = function - if pointers { 8 } else { 0 };
        put(
            &mut image,
            TRACE_TABLE + 24 + 8 * index,
            &[entry as u32, LINKED],
        );
        put(&mut image, function - 8, &[NOP; 4]);
    }
    put(&mut image, STEXT + 0x610, &[NOP]);
    image
}

fn kallsyms(layout: Layout, symbols: &[(String, usize)]) -> Vec<u8> {
    let mut offsets = vec![];
    let mut names = vec![];
    let mut markers = vec![];
    for (number, (name, at)) in symbols.iter().enumerate() {
        offsets.extend(((at - STEXT) as u32).to_le_bytes());
        if number % 256 == 0 {
            markers.extend((names.len() as u32).to_le_bytes());
        }
        let compressed = format!("T{name}").replace("__arm64_", "\x01");
        match compressed.len() {
            short @ ..0x80 => names.push(short as u8),
            long => names.extend([long as u8 | 0x80, (long >> 7) as u8]),
        }
        names.extend(compressed.bytes());
    }
    let mut tokens = vec![];
    let mut index = vec![];
    for token in 0..=u8::MAX {
        index.extend((tokens.len() as u16).to_le_bytes());
        match token {
            0 | 1 => tokens.extend(b"__arm64_\0"),
            _ => tokens.extend([token, 0]),
        }
    }
    let decoy = (b'0'..=b'9').flat_map(|digit| [digit, 0]).collect();
    let base = vec![0; 8];
    let count = (symbols.len() as u64).to_le_bytes().to_vec();
    let mut parts = match layout {
        Layout::Old => [decoy, offsets, base, count, names, markers, tokens, index],
        Layout::New => [decoy, count, names, markers, tokens, index, offsets, base],
        Layout::Relative => {
            let count = count[..4].to_vec();
            [decoy, count, names, markers, tokens, index, vec![], vec![]]
        }
    };
    let is_relative = matches!(layout, Layout::Relative);
    for part in &mut parts {
        part.resize(
            part.len().next_multiple_of(if is_relative { 4 } else { 8 }),
            0,
        );
    }
    let mut table = parts.concat();
    for (_, at) in symbols.iter().filter(|_| is_relative) {
        table.extend((at.wrapping_sub(KALLSYMS + table.len()) as u32).to_le_bytes());
    }
    table
}
