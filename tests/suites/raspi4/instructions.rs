//! The Pi's Cortex-A72 is plain Armv8.0 with CRC32. QEMU's has AES and SHA too, and would run them.

use std::collections::BTreeMap;

use bartizan_harness::Result;
use bartizan_workspace as workspace;
use bartizan_workspace::toolchain::Target;
use disarm64::{InsnOpcode, decoder};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

/// The folders whose firmware no card for the Pi holds. All other firmware is scanned.
const NOT_FOR_THE_PI: [&str; 3] = ["boards/qemu-virt", "secure-pager/worker-crypto", "tests"];

/// Why the Pi cannot run `word`.
fn objection(word: u32) -> Option<String> {
    let Some(instruction) = decoder::decode(word) else {
        return Some(format!("{word:#010x} is no instruction"));
    };
    let feature = format!("{:?}", instruction.definition().feature_set);
    let present = ["V8", "FP", "SIMD", "CRC"].contains(&feature.as_str());
    (!present).then(|| format!("`{instruction}` needs {feature}"))
}

/// The instructions in a program, with their addresses.
fn instructions(file: &[u8]) -> Result<Vec<(u64, u32)>> {
    if file.starts_with(b"\x7FELF") {
        in_elf(&object::File::parse(file)?)
    } else {
        Ok(in_flat_binary(file))
    }
}

/// Such a file does not say what is code. The linker scripts put that first, so this takes all up to
/// the last `ret`, but for an Image's header and the constants that `ldr` finds among the code.
fn in_flat_binary(file: &[u8]) -> Vec<(u64, u32)> {
    const RET: u32 = 0xD65F_03C0;
    const LDR_LITERAL_64: u32 = 0x58;
    let words = file.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    let mut code = Vec::from_iter((0u64..).step_by(4).zip(words));
    let last = code.iter().rposition(|&(_, word)| word == RET);
    code.truncate(last.map_or(0, |last| last + 1));

    let mut data = Vec::new();
    if file.get(56..60) == Some(b"ARM\x64") {
        data.push(4..64);
    }
    for &(address, word) in &code {
        if word >> 24 == LDR_LITERAL_64 {
            // Bits 5 to 23 are a signed distance in words.
            let distance = (word << 8).cast_signed() >> 13;
            let constant = address.wrapping_add_signed(4 * i64::from(distance));
            data.push(constant..constant + 8);
        }
    }
    code.retain(|(address, _)| !data.iter().any(|range| range.contains(address)));
    code
}

fn in_elf(elf: &object::File) -> Result<Vec<(u64, u32)>> {
    let mut found = Vec::new();
    for section in elf.sections().filter(|s| s.kind() == SectionKind::Text) {
        // The assembler marks where data, `$d`, and code, `$x`, begin.
        let symbols = elf
            .symbols()
            .filter(|s| s.section_index() == Some(section.index()));
        let marks: BTreeMap<_, _> = symbols
            .filter_map(|symbol| Some((symbol.address(), symbol.name().ok()?.strip_prefix('$')?)))
            .collect();
        let addresses = (section.address()..).step_by(4);
        for (address, word) in addresses.zip(section.data()?.as_chunks().0) {
            let mark = marks.range(..=address).next_back();
            if !mark.is_some_and(|(_, mark)| mark.starts_with('d')) {
                found.push((address, u32::from_le_bytes(*word)));
            }
        }
    }
    Ok(found)
}

#[test]
fn the_scan_knows_what_the_pi_lacks() {
    let aese = 0x4E28_4820;
    let pmull = 0x0EE2_E020;
    let sha1c = 0x5E02_0020;
    let sha256h = 0x5E02_4020;
    let ldadd = 0xF820_0041;
    let cas = 0xC8A0_7C41;
    let ldapr = 0xF8BF_C020;
    for word in [aese, pmull, sha1c, sha256h, ldadd, cas, ldapr] {
        assert!(
            objection(word).is_some_and(|why| why.contains("needs")),
            "{word:#x}"
        );
    }
    let ldxr = 0xC85F_7C20;
    let crc32x = 0x9AC2_4C20;
    assert_eq!([ldxr, crc32x].map(objection), [None, None]);
}

#[test]
fn the_scan_finds_the_cipher_in_the_worker_for_other_boards() -> Result<()> {
    let worker = workspace::build("bartizan-pager-worker-crypto", "pager-worker-crypto")?;
    let words = instructions(&std::fs::read(worker)?)?;
    let mut objections = words.into_iter().filter_map(|(_, word)| objection(word));
    assert!(objections.any(|why| why.contains("aese")));
    Ok(())
}

#[test]
fn no_firmware_for_the_pi_holds_an_instruction_that_its_cores_lack() -> Result<()> {
    let mut scanned = Vec::new();
    for package in workspace::packages()? {
        let within = |folder| package.manifest.starts_with(workspace::root().join(folder));
        let is_firmware = package.target.is_some_and(|target| target != Target::Linux);
        if !is_firmware || NOT_FOR_THE_PI.into_iter().any(within) {
            continue;
        }
        for name in &package.binaries {
            let file = std::fs::read(workspace::build(&package.name, name)?)?;
            let words = instructions(&file)?;
            assert!(!words.is_empty(), "{name} has no code");
            for (address, word) in words {
                assert_eq!(objection(word), None, "{name}, at {address:#x}");
            }
            scanned.push(name.clone());
        }
    }
    for name in [
        "raspi4-gicv2",
        "monitor-runtime",
        "kernel-integrity",
        "pager-worker",
        "sample-rtos",
        "sample-sandbox",
    ] {
        assert!(scanned.iter().any(|scanned| scanned == name), "{scanned:?}");
    }
    Ok(())
}
