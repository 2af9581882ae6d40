//! Where this copy of the tool finds Bartizan's own programs, and how it builds those that it lacks.
//!
//! | The tool came from | Its firmware | Its cache |
//! |---|---|---|
//! | A [release] archive | `../lib/bartizan` | The user's |
//! | `cargo install --git` | Built from Cargo's copy of the source | The user's |
//! | A checkout | Built there | `target/bartizan` |

#![forbid(unsafe_code)]

mod packages;
mod places;
pub mod release;
pub mod toolchain;

pub use packages::{
    Package, build, build_all, build_tracer, metadata, package, packages, selection,
};
pub use places::{cache_dir, cargo, root, target_dir};
