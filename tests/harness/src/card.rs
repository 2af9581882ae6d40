//! Linux on the Pi with a disk on its card, by either way of moving data.

use std::path::Path;

use anyhow::Result;
use bartizan_pack::Board;

use crate::Boot;

/// How the controller moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfers {
    /// As the hypervisor that ships does under QEMU.
    Pio,
    /// As on a board. It takes the hypervisor of `tests/firmware/raspi4-sdma`.
    Sdma,
}

impl Transfers {
    /// Its name on the console.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pio => "PIO",
            Self::Sdma => "SDMA",
        }
    }
}

/// A boot of the system in `text`, with the file `disk` as its card's third partition.
pub fn boot(text: &str, disk: &Path, transfers: Transfers) -> Result<Boot> {
    let boot = Boot::new(text).options(|options| options.disk = Some(disk.to_owned()));
    Ok(boot.own_board(board(transfers)?))
}

/// The Pi, with the hypervisor that moves data by `transfers`.
pub fn board(transfers: Transfers) -> Result<&'static Board> {
    if transfers == Transfers::Pio {
        return Ok(Board::find("raspi4")?);
    }
    let mut board = Board::parse(
        "raspi4",
        include_str!("../../../boards/raspi4/board.toml"),
        "",
    )?;
    board.firmware.package = "bartizan-raspi4-sdma".to_owned();
    board.firmware.binaries[0].name = "raspi4-sdma".to_owned();
    Ok(Box::leak(Box::new(board)))
}
