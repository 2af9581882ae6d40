//! The error for an allow-list or a file of reference values that cannot be used.

/// Why a file cannot be used: a clause that calls the file "it".
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self(cause.to_string())
    }
}
