//! Finds variables in a kernel that lists only its code.

use crate::code::References;
use crate::{Error, Kernel};

const UNLISTED: Error = Error::Needs("CONFIG_KALLSYMS_ALL");
/// An export holds the distances to its value, its name and its namespace.
const EXPORT_SIZE: u64 = 12;

impl Kernel<'_> {
    /// The variable `name`, which the kernel exports to modules.
    pub fn exported(&self, name: &str) -> Result<u64, Error> {
        let inferred = || {
            let wanted = [name.as_bytes(), b"\0"].concat();
            let is_named = |entry: u64| {
                let string = self.image.relative(entry + 4);
                let string = string.and_then(|at| self.image.tail(at));
                string.is_some_and(|string| string.starts_with(&wanted))
            };
            // Other tables refer to the string too, but only an export has an empty namespace.
            let has_no_namespace = |entry: u64| {
                let namespace = self.image.relative(entry + 8);
                namespace.and_then(|at| self.image.u8(at)) == Some(0)
            };
            let data = self.watched.start + self.code_size..self.watched.end() - EXPORT_SIZE;
            let entries = data.step_by(4);
            let entries = entries.filter(|&entry| is_named(entry) && has_no_namespace(entry));
            let values = entries.filter_map(|entry| self.image.relative(entry));
            sole(values.filter(|&at| self.is_variable(at)))
        };
        self.symbols.get(name).or_else(inferred).ok_or(UNLISTED)
    }

    /// The variable `name`: the only one that all of `readers` load with a width of `size` bytes.
    pub fn read_by(&self, name: &str, size: u64, readers: [&str; 2]) -> Result<u64, Error> {
        let inferred = || {
            let loads =
                |reader| Some(References::of(self.image, self.symbols.extent(reader)?).loads);
            let (mut common, second) = (loads(readers[0])?, loads(readers[1])?);
            common.retain(|load| load.size == size && second.contains(load));
            let places = common.iter().map(|load| load.start);
            sole(places.filter(|&at| self.is_variable(at)))
        };
        self.symbols.get(name).or_else(inferred).ok_or(UNLISTED)
    }

    fn is_variable(&self, at: u64) -> bool {
        (self.watched.end()..self.image.size_in_memory()).contains(&at)
    }
}

/// The value of every candidate, if there are some and they agree.
fn sole(mut candidates: impl Iterator<Item = u64>) -> Option<u64> {
    let first = candidates.next()?;
    candidates.all(|other| other == first).then_some(first)
}
