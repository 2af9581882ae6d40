//! Reads a Markdown page into the parts that the tests check.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// The root of the checkout.
pub fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

/// The parts of one page, each in the page's order.
#[derive(Default)]
pub struct Page {
    /// Where its links and pictures lead.
    pub links: Vec<String>,
    /// The anchors of its headings.
    pub anchors: Vec<String>,
    /// What it has between backticks.
    pub code_spans: Vec<String>,
    pub code_blocks: Vec<CodeBlock>,
}

/// A fenced block of code.
pub struct CodeBlock {
    pub language: String,
    pub text: String,
    /// The last code span before the block. If the block shows a file, this is that file's name.
    pub caption: Option<String>,
}

impl Page {
    pub fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path);
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        let mut page = Self::default();
        // The text since the start of the latest heading or code block.
        let mut content = String::new();
        let mut language = String::new();
        for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. }) => content.clear(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&content)),
                Event::Start(Tag::CodeBlock(kind)) => {
                    content.clear();
                    if let CodeBlockKind::Fenced(name) = kind {
                        language = name.into_string();
                    }
                }
                Event::End(TagEnd::CodeBlock) => page.code_blocks.push(CodeBlock {
                    language: std::mem::take(&mut language),
                    text: std::mem::take(&mut content),
                    caption: page.code_spans.last().cloned(),
                }),
                Event::Text(text) => content += &text,
                Event::Code(text) => {
                    content += &text;
                    page.code_spans.push(text.into_string());
                }
                _ => {}
            }
        }
        Ok(page)
    }
}

/// A heading's anchor, as the common Git hosts make it.
fn anchor(heading: &str) -> String {
    let mut anchor = heading.to_lowercase().replace(' ', "-");
    anchor.retain(|letter| letter.is_alphanumeric() || matches!(letter, '-' | '_'));
    anchor
}

/// Every Markdown file under `folder`, apart from those that are hidden or built.
pub fn find_all(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        let name = name.to_string_lossy();
        if name.starts_with('.') || name == "target" {
            continue;
        }
        if entry.file_type()?.is_dir() {
            pages.extend(find_all(&entry.path())?);
        } else if name.ends_with(".md") {
            pages.push(entry.path());
        }
    }
    Ok(pages)
}
