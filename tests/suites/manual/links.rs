//! Whatever a page points at exists. These tests need no QEMU.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::page::{self, Page, root};

/// The starts of paths that the manual names in a user's own folders, a card or a release archive.
/// Any other relative path is taken for one in the repository.
const OUTSIDE_THE_REPOSITORY: [&str; 6] = [
    "boot/",
    "keys/",
    "lib/bartizan",
    "share/",
    "src/main.rs",
    "target/",
];

/// The links of the page at `path` that lead to no file, or to no heading in their file.
fn broken_links(path: &Path) -> Result<Vec<String>> {
    let mut broken = Vec::new();
    for link in Page::read(path)?.links {
        if link.contains("://") {
            continue;
        }
        let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
        let target = match file {
            "" => path.to_owned(),
            _ => path.with_file_name(file),
        };
        let resolves = target.exists()
            && (anchor.is_empty() || Page::read(&target)?.anchors.contains(&anchor.to_owned()));
        if !resolves {
            broken.push(link);
        }
    }
    Ok(broken)
}

/// The repository paths that the page at `path` has between backticks, and that do not exist.
fn missing_paths(path: &Path) -> Result<Vec<String>> {
    let mut spans = Page::read(path)?.code_spans;
    spans.retain(|span| is_repository_path(span) && !root().join(span).exists());
    Ok(spans)
}

fn is_repository_path(span: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/._-".contains(letter);
    // The manual writes placeholders in capitals.
    let is_placeholder = |part: &str| part.len() > 1 && part.chars().all(char::is_uppercase);
    span.contains('/')
        && !span.starts_with('/')
        && span.chars().all(is_plain)
        && !span.split(['/', '.', '-']).any(is_placeholder)
        && !OUTSIDE_THE_REPOSITORY.iter().any(|it| span.starts_with(it))
}

/// Fails with whatever `faults` finds in any page.
fn assert_no_page_has(faults: fn(&Path) -> Result<Vec<String>>) -> Result<()> {
    let pages = page::find_all(root())?;
    assert!(pages.contains(&root().join("docs/tutorial.md")));
    let mut report = String::new();
    for path in pages {
        for fault in faults(&path)? {
            report += &format!("\n{}: {fault}", path.strip_prefix(root())?.display());
        }
    }
    assert!(report.is_empty(), "these do not exist:{report}");
    Ok(())
}

#[test]
fn every_relative_link_and_anchor_resolves() -> Result<()> {
    assert_no_page_has(broken_links)
}

#[test]
fn every_repository_path_between_backticks_exists() -> Result<()> {
    assert_no_page_has(missing_paths)
}

#[test]
fn the_index_lists_every_page() -> Result<()> {
    let docs = root().join("docs");
    let index = Page::read(&docs.join("README.md"))?;
    for path in page::find_all(&docs)? {
        let name = path.strip_prefix(&docs)?.to_str().context("not UTF-8")?;
        let is_listed = index.links.iter().any(|link| link == name);
        assert!(is_listed || name == "README.md", "the index lacks {name}");
    }
    Ok(())
}

#[test]
fn a_broken_link_anchor_or_path_is_noticed() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("page.md");
    let text = "# The `[keys]` table\n\n\
        [a](page.md#the-keys-table) [b](#the-keys-table) [c](#gone) ![d](gone.svg)\n\n\
        `abi/Cargo.toml` `abi/gone.rs` `gone/` `boards/NAME/system.toml` `/dev/gone`";
    fs::write(&path, text)?;
    assert_eq!(broken_links(&path)?, ["#gone", "gone.svg"]);
    assert_eq!(missing_paths(&path)?, ["abi/gone.rs", "gone/"]);
    Ok(())
}
