//! Finds the functions that Linux records as having allocated each kind of code.
//!
//! An allocation's record holds a return address. Which function that is in depends on the version
//! and on what the compiler inlined, so it is read from the calls in the Image.

use bartizan_abi::image::Span;
use bartizan_abi::integrity::Feature;

use crate::code::{Xrefs, call_target};
use crate::error::Error;
use crate::kernel::Kernel;

const UNRECOGNISED: Error = Error::Unrecognised("allocators of code");

/// This makes the record, with whatever address it is given.
const RECORDER: [&str; 2] = ["__vmalloc_node_range", "__vmalloc_node_range_noprof"];
/// These allocate code. One that calls the recorder itself gives it its own return address.
const ALLOCATORS: [&str; 5] = [
    "execmem_alloc",
    "execmem_alloc_rw",
    "module_alloc",
    "bpf_jit_alloc_exec",
    "alloc_insn_page",
];
/// This records its caller too, but most of those want data.
const GENERAL_ALLOCATOR: [&str; 2] = ["vmalloc", "vmalloc_noprof"];
/// A function that shows that a kernel has the feature.
const SIGNS: [(Feature, &str); 3] = [
    (Feature::Kprobes, "register_kprobe"),
    (Feature::Bpf, "bpf_jit_binary_alloc"),
    (Feature::Modules, "load_module"),
];
/// How many calls may lie between an allocator and the function whose name shows its purpose.
const MAX_DEPTH: usize = 4;
/// Bounds the callers that are followed, of which a hostile file can have any number.
const MAX_CALLERS: usize = 16;

/// For each feature, the offsets of its functions, then zeros.
pub fn find<const N: usize>(kernel: &Kernel) -> Result<[[Span; N]; 4], Error> {
    let symbols = &kernel.symbols;
    let calling = |names: &[&str], callees: &[&str]| {
        let mut functions = symbols.functions(names);
        let callees = symbols.functions(callees);
        functions.retain(|&function| {
            let calls = Xrefs::of(kernel.image, &[function]).calls;
            callees.iter().any(|callee| calls.contains(&callee.start))
        });
        functions
    };
    let mut recorded = callers(kernel, &calling(&ALLOCATORS, &RECORDER))?;
    recorded.extend(calling(&ALLOCATORS, &GENERAL_ALLOCATOR));
    // Kprobes call theirs through a pointer.
    if !calling(&["alloc_insn_page"], &RECORDER).is_empty() {
        recorded.extend(symbols.functions(&["__get_insn_slot"]));
    }

    if recorded.len() > 4 * N {
        return Err(UNRECOGNISED);
    }

    let mut found = [[Span::new(0, 0); N]; 4];
    for function in recorded {
        // What no feature explains is left out, and so whatever it allocates is unknown code.
        if let Some(feature) = purpose(kernel, function)? {
            let free = found[feature as usize].iter_mut().find(|it| it.size == 0);
            *free.ok_or(UNRECOGNISED)? = Span::new(kernel.offset(function.start), function.size);
        }
    }
    let is_missing = |(feature, sign): (Feature, &str)| {
        found[feature as usize][0].size == 0 && symbols.has_function(sign)
    };
    if SIGNS.into_iter().any(is_missing) {
        return Err(UNRECOGNISED);
    }
    Ok(found)
}

/// The feature that `function` works for, by its name or those of its nearest callers.
fn purpose(kernel: &Kernel, function: Span) -> Result<Option<Feature>, Error> {
    let by_name = |function: &Span| match kernel.symbols.around(function.start)?.0 {
        "load_module" => Some(Feature::Modules),
        "alloc_insn_page" | "__get_insn_slot" => Some(Feature::Kprobes),
        name => name.starts_with("bpf_").then_some(Feature::Bpf),
    };
    let mut generation = vec![function];
    for _ in 0..=MAX_DEPTH {
        let mut features = Vec::from_iter(generation.iter().filter_map(by_name));
        features.dedup();
        match features[..] {
            [] => generation = callers(kernel, &generation)?,
            [feature] => return Ok(Some(feature)),
            // Its records would not show whose the code is.
            _ => return Err(UNRECOGNISED),
        }
    }
    Ok(None)
}

/// The functions in the watched code that call any of `callees`.
fn callers(kernel: &Kernel, callees: &[Span]) -> Result<Vec<Span>, Error> {
    let code = kernel.image.bytes(kernel.watched.start, kernel.code_size);
    let words = code.unwrap_or_default().as_chunks().0.iter();
    let mut found = Vec::new();
    for (&word, at) in words.zip((kernel.watched.start..).step_by(4)) {
        if let Some(target) = call_target(at, u32::from_le_bytes(word))
            && (callees.iter().take(MAX_CALLERS)).any(|callee| callee.start == target)
        {
            found.extend(kernel.symbols.around(at).map(|(_, function)| function));
        }
    }
    found.dedup();
    if found.len() > MAX_CALLERS {
        return Err(UNRECOGNISED);
    }
    Ok(found)
}
