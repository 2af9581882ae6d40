//! Every format that crosses a trust boundary in Bartizan, defined once and versioned.
//!
//! All integers are little-endian.

#![no_std]
#![forbid(unsafe_code)]

pub mod call;
pub mod channel;
pub mod control;
pub mod crash;
pub mod detail;
pub mod errand;
pub mod identity;
pub mod image;
pub mod integrity;
pub mod machine;
pub mod mailbox;
pub mod measure;
pub mod monitor;
pub mod pager;
pub mod payload;
pub mod policy;
pub mod signed;
pub mod wire;
