//! Bartizan's board-independent EL2 kernel.
//!
//! Each folder is one mechanism. They are declared below from the bottom up, and a module imports
//! only those that come before it; `tests/layers.rs` holds them to that.
//!
//! The mechanisms are safe Rust. They reach hardware only through the traits of [`platform`], so
//! they run in host tests against a fake one. `arch` and `drivers` implement those traits, and
//! `arch` has all the `unsafe` code. A board implements `boot::Board`, and makes a binary with
//! `entry!`.
//!
//! # Following an exit
//!
//! Each physical core runs [`main_loop`] with its interrupts masked. It takes a work item from
//! [`sched`], which is to run a [`vcpu`] or to reset a domain ([`lifecycle`]). A guest's exit comes
//! back as an ordinary return, and [`vcpu`] passes it to a handler. Cores ask things of each other
//! by changing shared state and sending a *kick*, which is an SGI that no guest can mask.
//!
//! # Lock order
//!
//! Locks nest in these orders only, so no two cores can wait for each other:
//!
//! - a domain's message buffer, before any below, since a whole request is handled inside it;
//! - ports, then a UART, then a transmit queue or a distributor, so that a device's line changes in
//!   the same order as its state;
//! - a distributor, then the GIC's configuration registers, which domains share;
//! - a download store, then the scaler, the measurement log or a transmit queue, so that a core
//!   which is lent during an install loads the new program;
//! - the enforcement's, then the scaler or a stage 2, so that no reset comes between the check of a
//!   boot and its protection;
//! - the scaler, then a core's sample or the state of a virtual core that is not running, so that
//!   the virtual core stays where it is.
//!
//! Any of those but a transmit queue may be held around an access check. A check can take an audit
//! queue, and within that the policy's bank, a monitor's alarms or a transmit queue.
//!
//! A board's register filter has a lock of its own, inside which no other is taken. That of its
//! pins is only tried, except by a domain's reset.
//!
//! Three locks are held across long work and around any of the above: a running virtual core's
//! state, a pager, and the loading of a policy. No core ever waits for one of them. The scaler gives
//! the first two to one core at a time, and the third is only tried. A pager keeps its domain's stage 2
//! for one job or while it is cleared, and only a policy's load can wait for that.
//!
//! While it runs, a real-time domain's core only [tries](domain::Domain::lock_promptly) its UART, its
//! transmit queue and its stage 2, which other domains' cores take too.

#![cfg_attr(not(any(test, feature = "testing")), no_std)]

// Data and logic that know nothing of domains at run time.
pub mod ids;

pub mod memory;
pub mod vgic;

pub mod config;

// The hardware: what the mechanisms need of it, and how AArch64 and the devices provide that.
pub mod platform;

#[cfg(target_os = "none")]
pub mod arch;

pub mod lock;

#[cfg(target_os = "none")]
pub mod drivers;

// A domain: the permits that guard it, its emulated devices, and the state that its cores share.
pub mod access;

pub mod vdev;

pub mod domain;

// The services. Each handler takes only the parts that it needs.
pub mod policy;

pub mod ipc;

pub mod introspect;
pub mod measure;
pub mod pager;

// All those parts, put together.
pub mod state;

// What a physical core does.
pub mod sched;

pub mod lifecycle;

pub mod hypercall;

pub mod vcpu;

pub mod main_loop;

// From the firmware to that loop.
#[cfg(target_os = "none")]
pub mod boot;

// For tests. There, every atomic and lock is one whose interleavings can be searched.
#[cfg(test)]
extern crate bartizan_interleave as core;
#[cfg(test)]
extern crate bartizan_interleave as spin;
#[cfg(test)]
mod fake;
#[cfg(test)]
mod interleavings;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
