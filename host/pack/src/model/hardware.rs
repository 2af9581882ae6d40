//! The hardware that a system is laid out for.

use crate::board::Board;

/// A board, with the choices that it leaves open made.
#[derive(Clone, Copy)]
pub(crate) struct Hardware {
    pub board: &'static Board,
    pub gic: u32,
    pub cores: u32,
    pub memory: u64,
}
