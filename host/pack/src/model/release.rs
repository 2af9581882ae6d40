//! What `[release]` says.

use std::path::PathBuf;
use std::time::Duration;

use crate::source::Place;

/// A numbered release: signed, with its identity beside the slots, and updated over the network.
pub struct Release {
    /// The system's name.
    pub name: String,
    /// Above 0, and higher in each release.
    pub version: u64,
    /// Once it is committed, no release with a lower level runs again.
    pub security: u32,
    /// The names of the other systems that it may replace.
    pub replaces: Vec<String>,
    /// How long it has, on trial, to be admitted.
    pub deadline: Duration,
    /// Its root file system.
    pub root: Option<Root>,
    pub(crate) place: Place,
}

/// A root file system that goes forward and back with its release.
#[derive(Clone)]
pub struct Root {
    /// Its image.
    pub path: PathBuf,
    /// That file's length.
    pub length: u64,
    /// The most that a new card has room for in each of its two slots, in whole MiB.
    pub slot: u64,
    /// Whether its files are added to the allow-list.
    pub is_listed: bool,
}
