//! What `pack` hands to the hypervisor, and the machine that guests are built for.
//!
//! Start with [`image`], which has the layout of the whole boot image and exports its parts. `pack`
//! works out every address, so that the hypervisor has only to check them.

mod domain;
pub mod image;
pub mod machine;
mod mapping;
pub mod measure;
pub mod pager;
mod planning;
pub mod policy;
mod wiring;
