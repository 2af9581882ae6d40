//! The Pi's Cortex-A72 is plain Armv8.0 with CRC32. QEMU's has AES and SHA too, and would run them.

use std::collections::BTreeMap;

use bartizan::toolchain::Target;
use bartizan::workspace;
use bartizan_tests::Result;
use disarm64::{InsnOpcode, decoder};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

/// Why the Pi cannot run `word`.
fn objection(word: u32) -> Option<String> {
    let Some(instruction) = decoder::decode(word) else {
        return Some(format!("{word:#010x} is no instruction"));
    };
    let feature = format!("{:?}", instruction.definition().feature_set);
    let present = ["V8", "FP", "SIMD", "CRC"].contains(&feature.as_str());
    (!present).then(|| format!("`{instruction}` needs {feature}"))
}

/// Every instruction in an ELF file, with its address.
fn instructions(elf: &object::File) -> Result<Vec<(u64, u32)>> {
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
    let (ldxr, crc32x) = (0xC85F_7C20, 0x9AC2_4C20);
    assert_eq!([ldxr, crc32x].map(objection), [None, None]);
}

#[test]
fn no_firmware_for_the_pi_holds_an_instruction_that_its_cores_lack() -> Result<()> {
    let mut scanned = Vec::new();
    for package in workspace::packages()? {
        let within = |folder| package.manifest.starts_with(workspace::root().join(folder));
        let is_firmware = package.target.is_some_and(|target| target != Target::Linux);
        if !is_firmware
            || !["boards/raspi4", "monitor-payloads"]
                .into_iter()
                .any(within)
        {
            continue;
        }
        for name in &package.binaries {
            let file = std::fs::read(workspace::build(&package.name, name)?)?;
            let words = instructions(&object::File::parse(&*file)?)?;
            assert!(!words.is_empty(), "{name} has no code");
            for (address, word) in words {
                assert_eq!(objection(word), None, "{name}, at {address:#x}");
            }
            scanned.push(name.clone());
        }
    }
    for name in ["raspi4-gicv2", "monitor-runtime", "kernel-integrity"] {
        assert!(scanned.iter().any(|scanned| scanned == name), "{scanned:?}");
    }
    Ok(())
}
