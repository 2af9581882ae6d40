//! What every other format is built from. Nothing here depends on the rest of the crate.

pub(crate) mod codec;
pub mod detail;
mod limits;
pub(crate) mod list;
mod name;
mod span;

pub use limits::*;
pub use name::unpadded;
pub use span::Span;
