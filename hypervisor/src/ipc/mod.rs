//! Traffic between domains: doorbells, channels, a monitor's mailbox and another domain's console.
//!
//! Each transfer passes the access check. A core copies only on behalf of the domain that it is
//! running, through that domain's own buffer, and moves at most one buffer each way in a step. So no
//! domain's traffic can hold up another's core.

pub mod channel;
pub mod console;
pub mod doorbell;
pub mod mailbox;
pub mod ring;
#[cfg(test)]
mod tests;
