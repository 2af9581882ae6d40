//! `bartizan kit`: writes the folder in which a domain's program is built. It builds and fetches nothing.
//!
//! A file is the command's to replace if the folder's checksums have it, or if it is already what would
//! be written. The checksums go in last, so a run that was cut short can be repeated.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bartizan_card::sums::Sums;
use bartizan_files::{SHARED, create_folder};
use bartizan_pack::System;
use bartizan_process::progress;

use crate::defaults;
use crate::output::{self, Kind, Outputs, Overwrite};

const SUMS: &str = "kit.sha256";
const REMEDY: &str = "choose another folder with --output";

/// Which domain, and where to.
#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Args {
    /// The system file
    #[arg(default_value = defaults::SYSTEM_FILE)]
    system: PathBuf,
    /// A bare-metal domain in it, whose program need not exist yet
    domain: String,
    /// The folder to write [default: DOMAIN.kit, beside the system file]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
}

/// Runs the command.
pub fn run(args: &Args) -> Result<()> {
    let domain = System::preview(&args.system, &args.domain)?;
    let usual = args.system.with_file_name(format!("{}.kit", domain.name));
    let folder = args.output.as_ref().unwrap_or(&usual);
    let mut files = bartizan_kit::files(&domain)?;
    files.retain(|file| !file.is_authors || folder.join(file.name).symlink_metadata().is_err());

    let mut outputs = Outputs::new(args.overwrite);
    outputs.reads([&args.system]);
    let old = Sums::load(&folder.join(SUMS));
    let mut claimed = Vec::new();
    for file in &files {
        let path = folder.join(file.name);
        let is_listed = matches!(&old, Ok(Some(sums)) if sums.lists_file(file.name, &path));
        let is_ours = is_listed || output::holds(&path, &file.bytes);
        claimed.push(outputs.claim(&path, Kind::Judged { is_ours }, REMEDY)?);
    }
    let is_ours = old.is_ok();
    let sums = outputs.claim(&folder.join(SUMS), Kind::Judged { is_ours }, REMEDY)?;

    for (file, target) in files.iter().zip(&claimed) {
        let parent = target.path.parent().unwrap_or(folder);
        create_folder(parent, 0o777)
            .with_context(|| format!("cannot create {}", parent.display()))?;
        // An unchanged file keeps its time, so that nothing is built again for it.
        if !output::holds(&target.path, &file.bytes) {
            outputs.add(target, SHARED, &file.bytes)?;
        }
    }
    let generated = files.iter().filter(|file| !file.is_authors);
    let new = Sums::of(generated.map(|file| (file.name, &file.bytes[..])));
    outputs.add(&sums, SHARED, &new.encode())?;
    outputs.commit()?;

    let program = folder.join(bartizan_kit::PROGRAM);
    let (folder, program) = (folder.display(), program.display());
    progress(
        "Wrote",
        format_args!("{folder}, where `make` builds {program}"),
    );
    Ok(())
}
