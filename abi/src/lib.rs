//! Every format that crosses a trust boundary in Bartizan, defined once and versioned.
//!
//! All integers are little-endian.

#![no_std]
#![forbid(unsafe_code)]

#[path = "hypercall/call.rs"]
pub mod call;
#[path = "hypercall/channel.rs"]
pub mod channel;
#[path = "hypercall/control.rs"]
pub mod control;
#[path = "wire/crash.rs"]
pub mod crash;
#[path = "base/detail.rs"]
pub mod detail;
#[path = "wire/management.rs"]
pub mod errand;
#[path = "files/identity.rs"]
pub mod identity;
#[path = "boot/image.rs"]
pub mod image;
#[path = "monitor/integrity/mod.rs"]
pub mod integrity;
#[path = "boot/machine.rs"]
pub mod machine;
#[path = "wire/mailbox.rs"]
pub mod mailbox;
#[path = "hypercall/measure.rs"]
pub mod measure;
#[path = "monitor/config.rs"]
pub mod monitor;
#[path = "boot/pager.rs"]
pub mod pager;
#[path = "files/payload.rs"]
pub mod payload;
#[path = "hypercall/policy.rs"]
pub mod policy;
#[path = "files/signed.rs"]
pub mod signed;
#[path = "wire/message.rs"]
pub mod wire;
