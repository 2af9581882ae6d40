//! Fuzz targets. Each takes any bytes, and panics if the code under it does or breaks a promise.
//!
//! `findings/TARGET/` keeps the inputs that have ever failed, and the tests run them again.

mod devices;
mod parsers;

use arbitrary::{Result, Unstructured};
use bartizan_genet_model::hostile::Rig;

/// Something to fuzz.
pub struct Target {
    /// Its name on the command line.
    pub name: &'static str,
    /// Tries one input.
    pub run: fn(&[u8]),
    /// Sound inputs to start from, where chance would not find them.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

const fn target(name: &'static str, run: fn(&[u8]), seeds: fn() -> Vec<Vec<u8>>) -> Target {
    Target { name, run, seeds }
}

/// Every target.
pub const TARGETS: [Target; 11] = [
    target("boot-image", parsers::boot_image, Vec::new),
    target("calls", devices::calls, Vec::new),
    target("registers", devices::registers, Vec::new),
    target("mailbox", devices::mailbox, Vec::new),
    target("genet", genet, Vec::new),
    target("sd", devices::sd, Vec::new),
    target("wire", parsers::wire, Vec::new),
    target("policy", parsers::policy, parsers::policies),
    target("kernel-symbols", parsers::kernel_symbols, Vec::new),
    target("kernel-types", parsers::kernel_types, parsers::types),
    target("measurements", parsers::measurements, parsers::lists),
];

/// Whatever its owner does, the model of the Pi's Ethernet stays in that owner's RAM.
fn genet(input: &[u8]) {
    let mut rig = Rig::new(None);
    rig.play(input);
    assert_eq!((rig.transfers.escape, rig.controller.bus_errors), (None, 0));
}

/// Takes steps until `input` is used up.
fn each_step(input: &[u8], mut step: impl FnMut(&mut Unstructured<'_>) -> Result<()>) {
    let mut input = Unstructured::new(input);
    while !input.is_empty() && step(&mut input).is_ok() {}
}

/// `bytes`, with the changes that `input` describes.
fn damaged(mut bytes: Vec<u8>, input: &[u8]) -> Vec<u8> {
    each_step(input, |input| {
        let at = input.choose_index(bytes.len())?;
        let length = input.int_in_range(1..=8)?;
        let new = input.bytes(length)?;
        bytes[at..]
            .iter_mut()
            .zip(new)
            .for_each(|(byte, new)| *byte = *new);
        Ok(())
    });
    bytes
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::{fs, io};

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_target_takes_its_seeds_and_some_noise() {
        for target in TARGETS {
            for seed in (target.seeds)() {
                (target.run)(&seed);
            }
            proptest!(ProptestConfig::with_cases(20), |(input: Vec<u8>)| (target.run)(&input));
        }
    }

    /// This goes by the folders, so that renaming a target cannot leave its findings untried.
    #[test]
    fn no_input_that_has_ever_failed_fails_again() -> io::Result<()> {
        let mut tried = 0;
        for folder in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("findings"))? {
            let folder = folder?;
            let name = folder.file_name();
            let Some(target) = TARGETS.iter().find(|target| name == target.name) else {
                panic!("findings/{} is named after no target", name.display());
            };
            for finding in fs::read_dir(folder.path())? {
                (target.run)(&fs::read(finding?.path())?);
                tried += 1;
            }
        }
        assert_ne!(tried, 0, "the findings have gone");
        Ok(())
    }
}
