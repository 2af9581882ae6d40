//! Debian packages: the files that one installs, and the scripts that dpkg runs for it.

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use bartizan_attestation::printable;
use object::ReadCache;
use object::read::archive::ArchiveFile;

use crate::archive::{self, Content, End};
use crate::budget::Budget;
use crate::expand;
use crate::listing::Listing;
use crate::region::Region;
use crate::tree::Tree;

/// A package has three members, and perhaps signatures.
const MAX_MEMBERS: usize = 16;
const MAX_CONTROL: u64 = 1 << 20;

pub fn list(package: &Region, budget: &mut Budget) -> Result<Listing> {
    let control = member(package, "control.tar")?;
    let data = member(package, "data.tar")?;
    let scripts = unpack(&control, budget).context("its control.tar")?;
    let fields = control_file(&control, &scripts)?;
    let field = |name: &str| {
        let mut pairs = fields.lines().filter_map(|line| line.split_once(':'));
        let found = pairs.find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.trim())
    };
    let name = field("Package").context("its control file names no package")?;
    let architecture = field("Architecture").context("its control file names no architecture")?;

    let mut listing = Listing::from(unpack(&data, budget).context("its data.tar")?.into_files());
    // dpkg keeps all that comes with the control file, under the package's name.
    let mut prefix = format!("/var/lib/dpkg/info/{name}");
    if field("Multi-Arch") == Some("same") {
        prefix = format!("{prefix}:{architecture}");
    }
    for (path, digest) in scripts.into_files() {
        if let Some(name) = path.strip_prefix(b"/").filter(|name| name != b"control") {
            let path = [prefix.as_bytes(), b".", name].concat();
            budget.name(&path)?;
            listing.files.push((path, digest));
        }
    }
    if !["arm64", "all"].contains(&architecture) {
        let architecture = printable(architecture.as_bytes());
        let note = format!("listed, but it is for {architecture} and not arm64");
        listing.notes.push(note);
    }
    Ok(listing)
}

/// The member that has `name`, with or without the suffix of a compression.
fn member(package: &Region, name: &str) -> Result<Region> {
    const DAMAGED: &str = "it is a damaged Debian package";
    let cache = ReadCache::new(package.clone());
    let archive = ArchiveFile::parse(&cache).context(DAMAGED)?;
    for member in archive.members().take(MAX_MEMBERS) {
        let member = member.context(DAMAGED)?;
        if member.name().starts_with(name.as_bytes()) {
            let (offset, length) = member.file_range();
            return Ok(package.part(offset, length)?);
        }
    }
    bail!("{DAMAGED}: it has no {name}")
}

fn unpack(member: &Region, budget: &mut Budget) -> Result<Tree> {
    let tar = expand::contents(member)?;
    Tree::of(archive::members(tar, End::Marked, budget)?)
}

/// The text of the control file, which is in `member` and has been listed in `tree`.
fn control_file(member: &Region, tree: &Tree) -> Result<String> {
    let Some(Content::File(file)) = tree.get(b"/control") else {
        bail!("it has no control file");
    };
    ensure!(
        file.length <= MAX_CONTROL,
        "its control file is larger than 1MiB"
    );
    let mut tar = expand::contents(member)?;
    io::copy(&mut tar.by_ref().take(file.offset), &mut io::sink())?;
    let mut text = Vec::new();
    tar.take(file.length).read_to_end(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into())
}
