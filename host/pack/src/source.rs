//! The text of a system file or a policy, and places in it.
//!
//! Whatever is read from the text keeps its place, so that any later stage can point at the line at
//! fault.

use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// A range of bytes in a system file.
pub(crate) type Place = Range<usize>;

/// What a system file is read for, which may be to do without some of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// All of it counts.
    Packing,
    /// To [preview](crate::System::preview) the domain with this name. Its bare-metal program is passed
    /// over, since that may be missing or out of date, and those of other guests may be missing too.
    Previewing(String),
}

/// A system file's name and text.
#[derive(Debug)]
pub(crate) struct Source {
    pub path: PathBuf,
    pub text: String,
    pub purpose: Purpose,
    /// The files that it has been found to name.
    inputs: Mutex<Vec<PathBuf>>,
}

impl Source {
    pub fn new(path: PathBuf, text: String) -> Self {
        Self {
            path,
            text,
            purpose: Purpose::Packing,
            inputs: Mutex::default(),
        }
    }

    /// The path of a file that the text names. It is remembered, so that no output lands on it.
    pub fn input(&self, name: &str) -> PathBuf {
        let path = self.path.parent().unwrap_or(Path::new("")).join(name);
        self.inputs.lock().expect(NO_PANIC).push(path.clone());
        path
    }

    /// This file, and each that [`Self::input`] has given.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let mut inputs = self.inputs.lock().expect(NO_PANIC).clone();
        inputs.push(self.path.clone());
        inputs
    }
}

const NO_PANIC: &str = "nothing panics while it holds the list";

/// A value, and where the system file gives it.
#[derive(Clone)]
pub(crate) struct Located<T> {
    pub value: T,
    pub place: Place,
}

impl<T> Deref for Located<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}
