//! `bartizan pack`: writes a boot image and its reference values.
//!
//! Reference values that lie beside an image are always that image's.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bartizan_files::SHARED;
use bartizan_pack::System;
use bartizan_parts::Sources;
use bartizan_process::progress;

use crate::output::{Kind, OTHER_OUTPUT, Outputs, Overwrite};
use crate::{defaults, trust};

/// What to pack, and where to.
#[derive(clap::Args)]
pub struct Args {
    /// The system file
    #[arg(default_value = defaults::SYSTEM_FILE)]
    system: PathBuf,
    /// Where to write the image [default: the system file's path, ending in .img]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    sources: Sources,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let mut system = System::load(&args.system)?;
    let usual = args.system.with_extension("img");
    let output = args.output.as_ref().unwrap_or(&usual);
    for (ending, owner) in [
        ("reference", "the reference values"),
        ("lock", "a lock file"),
    ] {
        ensure!(
            output.extension().is_none_or(|end| end != ending),
            "that name is for {owner}; choose another with --output"
        );
    }
    let mut outputs = Outputs::new(args.overwrite);
    outputs.packs(&system, &args.sources);
    let reference_path = output.with_extension("reference");
    let target = outputs.claim(output, Kind::BootImage, OTHER_OUTPUT)?;
    let reference = outputs.claim_reference(&system, &reference_path, OTHER_OUTPUT)?;

    let image = args.sources.pack(&mut system)?;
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
    trust::note_development(&system);
    Ok(())
}
