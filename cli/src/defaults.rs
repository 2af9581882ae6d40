//! What the commands use when they are not told.

/// The system file.
pub const SYSTEM_FILE: &str = "bartizan.toml";
/// The board.
pub const BOARD: &str = "qemu-virt";
