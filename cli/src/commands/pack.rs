//! The `pack` command, which writes a boot image and its reference values.
//!
//! Reference values that lie beside an image are always that image's.

use std::path::Path;

use anyhow::{Result, ensure};
use bartizan_files::SHARED;
use bartizan_pack::System;

use crate::output::{Kind, OTHER_OUTPUT, Outputs, Overwrite};
use crate::parts::Sources;
use crate::{keys, progress};

/// Packs `system` into the file `output`.
pub fn run(system: &mut System, output: &Path, sources: &Sources, flag: Overwrite) -> Result<()> {
    for (ending, owner) in [
        ("reference", "the reference values"),
        ("lock", "a lock file"),
    ] {
        ensure!(
            output.extension().is_none_or(|end| end != ending),
            "that name is for {owner}; choose another with --output"
        );
    }
    let mut outputs = Outputs::new(flag);
    outputs.packs(system, sources);
    let reference_path = output.with_extension("reference");
    let target = outputs.claim(output, Kind::BootImage, OTHER_OUTPUT)?;
    let reference = outputs.claim_reference(system, &reference_path, OTHER_OUTPUT)?;

    let image = sources.pack(system)?;
    outputs.withdraw_outdated_reference(&reference_path, &image);
    outputs.add(&target, SHARED, image.bytes())?;
    outputs.add_reference(reference.as_ref(), &image)?;
    outputs.commit()?;

    let size = image.bytes().len();
    progress(
        "Packed",
        format_args!("{} ({size} bytes)", output.display()),
    );
    if reference.is_some() {
        progress("Wrote", reference_path.display());
    }
    keys::note_development(system);
    Ok(())
}
