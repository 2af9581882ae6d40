//! The error for a file that no domain could run.

use std::fmt::{self, Display};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why a file is not a program.
#[derive(Clone, Debug)]
pub struct Error {
    /// A clause that calls the file "it".
    pub message: String,
    /// How to mend it.
    pub help: Option<&'static str>,
}

impl Error {
    pub(crate) fn help(self, help: &'static str) -> Self {
        let help = Some(help);
        Self { help, ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.help.map_or(Ok(()), |help| write!(f, "; {help}"))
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
