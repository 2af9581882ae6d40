//! `bartizan attest allow-list`: prints the files of some sources as `sha256sum` would.
//!
//! Nothing is printed until every source has been read, so a failure never leaves part of a list.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bartizan_attestation::AllowList;

/// Print an allow-list of every file in some folders, images, archives or packages
#[derive(clap::Args)]
pub struct Args {
    /// A folder, a disk image, a tar, an initramfs, a .deb, a container image or another allow-list
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Of a disk with a partition table, list only this partition [default: all]
    #[arg(long, value_name = "NUMBER")]
    partition: Vec<u32>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut files = BTreeSet::new();
    for source in &args.sources {
        let name = source.display();
        let listing = bartizan_sources::list(source, &args.partition)
            .with_context(|| format!("cannot use {name}"))?;
        for note in listing.notes {
            writeln!(io::stderr(), "{name}: {note}")?;
        }
        files.extend(listing.files);
    }
    ensure!(!files.is_empty(), "the sources hold no files");
    let mut out = BufWriter::new(io::stdout().lock());
    for (path, digest) in files {
        out.write_all(&AllowList::line(&digest, &path))?;
    }
    Ok(out.flush()?)
}
