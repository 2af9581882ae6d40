//! Works out what to watch in a stock arm64 Linux `Image`, from the file alone.
//!
//! The file is hostile. Whatever is inferred from it is confirmed a second way, and a kernel that
//! cannot be understood is refused: a wrong map would mean false alarms or unwatched code.
//!
//! Every position here is an offset from the Image's first byte, which holds whatever the load
//! address and KASLR turn out to be.

#![forbid(unsafe_code)]

mod code;
mod image;
mod jump_labels;
mod kallsyms;
mod landmarks;

use bartizan_abi::image::Span;
use bartizan_abi::monitor::integrity::{self, Header, Site};
use zerocopy::IntoBytes;

use crate::image::Image;
use crate::kallsyms::Symbols;

/// Why a kernel cannot be watched.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file has no arm64 Linux header.
    #[error("not an uncompressed, little-endian arm64 Linux Image")]
    NotAnImage,
    /// The file has no symbol table that holds together.
    #[error("no symbol table found: the kernel must be whole and built with CONFIG_KALLSYMS")]
    NoSymbols,
    /// The symbol table lacks something that every supported kernel has.
    #[error("the kernel has no symbol `{0}`")]
    MissingSymbol(&'static str),
    /// Something is not where, or not what, the symbols imply.
    #[error("cannot find the kernel's {0}; Linux 6.1 and 6.12 are known to work")]
    Unrecognised(&'static str),
}

/// What a kernel never changes once it has booted, and the exceptions.
#[derive(Debug)]
pub struct KernelMap {
    symbols: Symbols,
    watched: Span,
    code_size: u64,
    sites: Vec<Site>,
}

impl KernelMap {
    /// Analyses an uncompressed arm64 `Image`.
    pub fn parse(file: &[u8]) -> Result<Self, Error> {
        let image = Image::new(file)?;
        let mut symbols = Symbols::read(image)?;
        let watched = landmarks::sealed_range(image, &symbols)?;
        symbols.infer("swapper_pg_dir", watched.end());
        if let Some(table) = landmarks::system_call_table(image, &symbols, watched) {
            symbols.infer("sys_call_table", table);
        }
        let mut sites = Vec::new();
        if let Some(table) = jump_labels::Table::find(image, &symbols, watched)? {
            symbols.infer("__start___jump_table", table.span.start);
            symbols.infer("__stop___jump_table", table.span.end());
            sites = table.sites(watched)?;
        }
        Ok(Self {
            code_size: symbols.require("_etext")? - watched.start,
            symbols,
            watched,
            sites,
        })
    }

    /// The offset of a symbol, or of the first if several share the name.
    ///
    /// A kernel without `CONFIG_KALLSYMS_ALL` lists only its code. `sys_call_table`,
    /// `swapper_pg_dir` and the jump table's bounds are known even then.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.get(name)
    }

    /// The offsets of the code and read-only data: whole pages.
    pub fn watched(&self) -> Span {
        self.watched
    }

    /// The instructions in [`Self::watched`] that a healthy kernel rewrites, in rising order.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// The settings for `kernel-integrity`, when the Image is loaded at `address`.
    pub fn settings(&self, address: u64) -> Vec<u8> {
        let start = address.saturating_add(self.watched.start);
        let header = Header {
            magic: integrity::MAGIC,
            version: integrity::VERSION,
            sites: self.sites.len() as u32,
            watched: Span::new(start, self.watched.size),
            code_size: self.code_size,
        };
        [header.as_bytes(), self.sites.as_bytes()].concat()
    }

    /// How many bytes of workspace `kernel-integrity` needs for this kernel.
    pub fn workspace(&self) -> u64 {
        self.watched.size
    }
}
