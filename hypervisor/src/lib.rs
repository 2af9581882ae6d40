//! The board-independent EL2 kernel.
