//! Finds variables in a kernel that lists only its code.
//!
//! A variable that is not listed is accepted only if exactly one candidate fits.

use crate::error::Error;
use crate::kernel::Kernel;

/// An export holds the distances to its value, its name and its namespace.
const EXPORT_SIZE: u64 = 12;

/// The variable `name`, which the kernel exports to modules.
pub fn exported(kernel: &Kernel, name: &'static str) -> Result<u64, Error> {
    let inferred = || {
        let wanted = [name.as_bytes(), b"\0"].concat();
        let is_named = |entry: u64| {
            let string = kernel.image.relative(entry + 4);
            let string = string.and_then(|at| kernel.image.tail(at));
            string.is_some_and(|string| string.starts_with(&wanted))
        };
        // Other tables refer to the string too, but only an export has an empty namespace.
        let has_no_namespace = |entry: u64| {
            let namespace = kernel.image.relative(entry + 8);
            namespace.and_then(|at| kernel.image.u8(at)) == Some(0)
        };
        let data = kernel.watched.start + kernel.code_size..kernel.watched.end() - EXPORT_SIZE;
        let entries = data.step_by(4);
        let entries = entries.filter(|&entry| is_named(entry) && has_no_namespace(entry));
        let values = entries.filter_map(|entry| kernel.image.relative(entry));
        sole(values.filter(|&at| is_variable(kernel, at)))
    };
    (kernel.symbols.get(name).or_else(inferred)).ok_or(Error::Unlisted(name))
}

/// The variable `name`, which `fits` by what the Image holds there. Where it is not listed, it
/// is the only one of the `candidates` that does.
pub fn variable(
    kernel: &Kernel,
    name: &'static str,
    candidates: impl IntoIterator<Item = u64>,
    fits: impl Fn(u64) -> bool,
) -> Result<u64, Error> {
    let fits = |&at: &u64| is_variable(kernel, at) && fits(at);
    let inferred = || sole(candidates.into_iter().filter(fits));
    (sole(kernel.symbols.all(name).filter(fits)).or_else(inferred)).ok_or(Error::Unlisted(name))
}

/// The places from which `functions` load `size` bytes.
pub fn loaded_by(kernel: &Kernel, functions: &[&str], size: u64) -> Vec<u64> {
    let loads = kernel.xrefs(functions).loads.into_iter();
    let loads = loads.filter(|load| load.size == size);
    loads.map(|load| load.start).collect()
}

/// Those that some function of each group loads.
pub fn loaded_by_both(kernel: &Kernel, groups: [&[&str]; 2], size: u64) -> Vec<u64> {
    let [mut first, second] = groups.map(|functions| loaded_by(kernel, functions, size));
    first.retain(|at| second.contains(at));
    first
}

/// Whether `at` lies among the kernel's writable data.
pub fn is_variable(kernel: &Kernel, at: u64) -> bool {
    (kernel.watched.end()..kernel.image.size_in_memory()).contains(&at)
}

/// The value of every candidate, if there are some and they agree.
fn sole(mut candidates: impl Iterator<Item = u64>) -> Option<u64> {
    let first = candidates.next()?;
    candidates.all(|other| other == first).then_some(first)
}
