//! Fetches what Bartizan takes from Debian, without root and without changing this machine.
//!
//! [`debian`] resolves and downloads packages into the [`cache`]. [`linux`] finds a guest's kernel and
//! BusyBox in them, and [`host`] finds programs for this machine. A [`lock`] file pins a system to exact
//! packages. No package is unpacked before it has matched a digest from a signed list or a lock file.

#![forbid(unsafe_code)]

pub mod cache;
pub mod debian;
pub mod host;
pub mod linux;
pub mod lock;
