//! Finds variables in a kernel that lists only its code.

use crate::{Error, Kernel};

/// An export holds the distances to its value, its name and its namespace.
const EXPORT_SIZE: u64 = 12;

impl Kernel<'_> {
    /// The variable `name`, which the kernel exports to modules.
    pub fn exported(&self, name: &'static str) -> Result<u64, Error> {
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
        (self.symbols.get(name).or_else(inferred)).ok_or(Error::Unlisted(name))
    }

    /// The variable `name`, which `fits` by what the Image holds there. Where it is not listed, it
    /// is the only one of the `candidates` that does.
    pub fn variable(
        &self,
        name: &'static str,
        candidates: impl IntoIterator<Item = u64>,
        fits: impl Fn(u64) -> bool,
    ) -> Result<u64, Error> {
        let fits = |&at: &u64| self.is_variable(at) && fits(at);
        let inferred = || sole(candidates.into_iter().filter(fits));
        (sole(self.symbols.all(name).filter(fits)).or_else(inferred)).ok_or(Error::Unlisted(name))
    }

    /// The places from which `functions` load `size` bytes.
    pub fn loaded_by(&self, functions: &[&str], size: u64) -> Vec<u64> {
        let loads = self.references(functions).loads.into_iter();
        let loads = loads.filter(|load| load.size == size);
        loads.map(|load| load.start).collect()
    }

    /// Those that some function of each group loads.
    pub fn loaded_by_both(&self, groups: [&[&str]; 2], size: u64) -> Vec<u64> {
        let [mut first, second] = groups.map(|functions| self.loaded_by(functions, size));
        first.retain(|at| second.contains(at));
        first
    }

    pub fn is_variable(&self, at: u64) -> bool {
        (self.watched.end()..self.image.size_in_memory()).contains(&at)
    }
}

/// The value of every candidate, if there are some and they agree.
fn sole(mut candidates: impl Iterator<Item = u64>) -> Option<u64> {
    let first = candidates.next()?;
    candidates.all(|other| other == first).then_some(first)
}
