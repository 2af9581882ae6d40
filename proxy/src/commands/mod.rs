//! The subcommands. They use only what the library exports.

pub mod check;
pub mod operate;
pub mod serve;
pub mod shut;
pub mod splice;
