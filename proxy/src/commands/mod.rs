//! The subcommands. They use only what the library exports.

pub mod check;
pub mod enrol;
pub mod operate;
pub mod serve;
mod show;
pub mod shut;
pub mod splice;
