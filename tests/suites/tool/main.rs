//! The host's side: `bartizan run` as a user meets it, and the harness that other suites trust.

mod fetch;
mod files;
mod harness;
mod kit;
mod release;
mod run;
