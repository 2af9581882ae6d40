//! What a domain can ask of the hypervisor, and how two domains share a channel.
//!
//! [`call`] has the calling convention. [`control`] requests are messages, so that Linux can make
//! them from user space through a virtio port. [`policy`] and [`measure`] add calls and requests of
//! their own. Every argument is hostile to the hypervisor, which checks it.

pub mod board;
pub mod call;
pub mod channel;
pub mod control;
pub mod download;
pub mod hooks;
pub mod measure;
pub mod policy;
pub mod supervision;
