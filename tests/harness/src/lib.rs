//! The harness: boots systems on the real firmware in QEMU, for the suites, the benchmarks and the demo.
//!
//! A test describes its system with a [`Boot`], and drives the [`Machine`] that it gets. Whatever it
//! needs is built or fetched on first use. If that fails, so does the test.

mod boot;
pub mod browser;
pub mod card;
pub mod genet;
mod kernel;
pub mod machine;
pub mod modules;
pub mod namespace;
pub mod nginx;
pub mod openssl;
pub mod promotion;
pub mod proxy;
pub mod site;
pub mod tunnel;
mod turn;
pub mod workload;

use std::path::{Path, PathBuf};

pub use anyhow::Result;
use bartizan_workspace as workspace;

pub use boot::{Boot, INTERLEAVED, NO_CIPHER_TESTS};
pub use kernel::{UNUSED_CALL, kernel_map, kernel_symbol, watched_address};
pub use machine::Machine;
pub use turn::Turn;

/// Arguments for `bartizan run` with which a slow host cannot shut the gate.
pub const LONG_PROXY_TIMEOUTS: [&str; 2] =
    ["--proxy=--timeout=120s", "--proxy=--max-check-age=120s"];

/// The path of a workspace binary, built for the target that its package names.
pub fn binary(package: &str, name: &str) -> Result<PathBuf> {
    workspace::build(package, name)
}

/// An ELF file whose one segment holds `image` at `address`.
pub fn elf(image: &[u8], address: u64) -> Vec<u8> {
    const HEADERS: u64 = 64 + 56;
    let executable = 2;
    let aarch64 = 183;
    let load = 1;
    let everything = 7;
    let size = image.len() as u64;
    let words: [u64; 15] = [
        u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"),
        0,
        executable | aarch64 << 16 | 1 << 32,
        address,             // e_entry
        64,                  // e_phoff
        0,                   // e_shoff
        64 << 32 | 56 << 48, // e_ehsize, e_phentsize
        1,                   // e_phnum
        load | everything << 32,
        HEADERS, // p_offset
        address, // p_vaddr
        address, // p_paddr
        size,    // p_filesz
        size,    // p_memsz
        8,       // p_align
    ];
    [words.map(u64::to_le_bytes).as_flattened(), image].concat()
}

/// The command lines that name `folder`, as those of a run's QEMU, proxy and cleanup guard do.
pub fn processes_using(folder: &Path) -> Result<Vec<String>> {
    let all = bartizan_process::command::output(
        std::process::Command::new("ps").args(["-A", "-ww", "-o", "args="]),
    )?;
    let folder = folder.to_string_lossy();
    let using = all.lines().filter(|line| line.contains(&*folder));
    Ok(using.map(str::to_owned).collect())
}
