//! The error of the key ring and of all that uses it.

use std::fmt::{self, Display};

/// A result whose error is an [`Error`].
pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a key or its file cannot be used. It never quotes a secret.
#[derive(Clone, Debug)]
pub struct Error {
    /// What is wrong.
    pub message: String,
    /// How to mend it.
    pub help: Option<String>,
}

impl Error {
    pub(crate) fn help(self, help: impl Display) -> Self {
        let help = Some(help.to_string());
        Self { help, ..self }
    }

    /// Says what was being done.
    pub(crate) fn context(self, context: impl Display) -> Self {
        let message = format!("{context}: {}", self.message);
        Self { message, ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        match &self.help {
            Some(help) => write!(f, "\n  = help: {help}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] from a format string.
macro_rules! error {
    ($($format:tt)*) => {
        $crate::error::Error { message: format!($($format)*), help: None }
    };
}
pub(crate) use error;
