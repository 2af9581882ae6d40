//! Debian's Linux on the real firmware, behind the real proxy, with faults injected.
//!
//! A log line only tells a test when to look. What it then asserts on is the packets beyond the
//! gate, or the state of Linux.

mod attestation;
mod boot;
mod device;
mod everyday;
mod exec;
mod heartbeat;
mod hostile_relay;
mod kernel_gate;
mod paging;
mod payloads;
mod raspi4;
mod reboot;
mod scaling;
mod schedule;
mod supervision;
mod tamper;
mod tunnel;
mod ways;
