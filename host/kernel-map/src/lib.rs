//! Works out what to watch in a stock arm64 Linux `Image`, from the file alone if it has BTF.
//!
//! The file is hostile. Whatever is inferred from it is confirmed a second way, and a kernel that
//! cannot be understood is refused: a wrong map would mean false alarms or unwatched code.
//!
//! Every position here is an offset from the Image's first byte, which holds whatever the load
//! address and KASLR turn out to be.
//!
//! Start at `map`, which runs the analysis. `image`, `code`, `kallsyms`, `pointers` and `types`
//! read the file. `kernel` holds what they found, and each other module finds one kind of thing
//! from it. `modules` makes the records of the kernel's modules.

#![forbid(unsafe_code)]

mod allocators;
mod code;
mod debug_info;
mod dwarf;
mod error;
mod hooks;
// This and `types` are open to the fuzzer, whose small kernel cannot get as far as its BTF.
#[doc(hidden)]
pub mod image;
mod jump_labels;
mod kallsyms;
mod kernel;
mod landmarks;
mod layouts;
mod map;
mod modules;
mod pointers;
mod rules;
#[cfg(feature = "synthetic")]
#[doc(hidden)]
pub mod synthetic;
mod tables;
mod tracing;
#[doc(hidden)]
pub mod types;
mod variables;

pub use self::debug_info::DebugInfo;
pub use self::error::Error;
pub use self::hooks::{default_security_modules, hooks};
pub use self::map::KernelMap;
pub use self::modules::{Catalogued, Loader, ModuleError, ModuleFile};
pub use self::rules::Rules;
