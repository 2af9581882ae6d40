//! The result of reading one source.

use bartizan_attestation::files::Found;

/// What a source holds.
#[derive(Debug, Default)]
pub struct Listing {
    /// Its regular files.
    pub files: Vec<Found>,
    /// What the user should know, such as which parts were listed and which were not. Each is one
    /// line that is safe to print.
    pub notes: Vec<String>,
}

impl From<Vec<Found>> for Listing {
    fn from(files: Vec<Found>) -> Self {
        let notes = Vec::new();
        Self { files, notes }
    }
}
