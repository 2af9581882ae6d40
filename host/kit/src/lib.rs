//! Writes a kit: what the author of a bare-metal domain's program builds against.
//!
//! Every address and interrupt in it is read from the device tree that the domain boots with, so a new
//! kind of device needs no code here. The C sources are those of `guests/client`.

#![forbid(unsafe_code)]

mod header;
mod machine;
mod source;
mod zephyr;

use anyhow::Result;
use bartizan_pack::Preview;

use crate::machine::Machine;

/// The program that the kit's Makefile builds.
pub const PROGRAM: &str = "guest.elf";

/// One file of a kit.
pub struct File {
    /// Its path within the kit.
    pub name: &'static str,
    /// What it holds.
    pub bytes: Vec<u8>,
    /// Whether it is only a start, which its author is to change and no later kit replaces.
    pub is_authors: bool,
}

macro_rules! client {
    ($path:literal) => {
        include_str!(concat!("../../../guests/client/", $path))
    };
}

/// The files of the kit for `domain`.
pub fn files(domain: &Preview) -> Result<Vec<File>> {
    let machine = Machine::read(domain)?;
    let file = |name, text: &str| File {
        name,
        bytes: text.into(),
        is_authors: false,
    };
    let authors = |name, text| File {
        is_authors: true,
        ..file(name, text)
    };
    Ok(vec![
        File {
            bytes: domain.tree.clone(),
            ..file("domain.dtb", "")
        },
        file("domain.dts", &source::decompile(domain, &machine.tree)),
        file("zephyr.overlay", &zephyr::overlay(domain, &machine)),
        file("zephyr.conf", &zephyr::conf(domain, &machine)),
        file("link.ld", &linker_script(domain)),
        file(
            "include/bartizan_domain.h",
            &header::write(domain, &machine)?,
        ),
        file(
            "include/bartizan_channel.h",
            client!("include/bartizan_channel.h"),
        ),
        file(
            "include/bartizan_watchdog.h",
            client!("include/bartizan_watchdog.h"),
        ),
        file(
            "include/bartizan_runtime.h",
            client!("kit/bartizan_runtime.h"),
        ),
        file("start.S", client!("kit/start.S")),
        file("runtime.c", client!("kit/runtime.c")),
        authors("main.c", client!("kit/main.c")),
        authors("Makefile", client!("kit/Makefile")),
    ])
}

fn linker_script(domain: &Preview) -> String {
    format!(
        "/* {} */\n\n\
         /* The device tree and any initramfs lie above this. */\n\
         MEMORY\n{{\n    RAM : ORIGIN = {:#x}, LENGTH = {:#x}\n}}\n\n{}",
        source::heading(domain),
        domain.room.start,
        domain.room.size,
        client!("kit/sections.ld")
    )
}

#[cfg(test)]
mod tests;
