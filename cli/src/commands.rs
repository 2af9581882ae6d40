//! One module for each subcommand. Each has the type that its flags are parsed into, and a `run`.

pub mod attest;
pub mod bundle;
pub mod check;
pub mod completions;
pub mod enrol;
pub mod image;
pub mod init;
pub mod install_agent;
pub mod key;
pub mod kit;
pub mod lock;
pub mod pack;
pub mod payload;
pub mod policy;
pub mod program;
pub mod roll_back;
pub mod run;
pub mod update;
