//! The `bpf` system call.

#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;

/// # Safety
///
/// `attributes` must be what `command` takes, and each address in it must be valid for all that the
/// command reads or writes there.
pub unsafe fn bpf<T>(command: u32, attributes: &mut T) -> nix::Result<i32> {
    // SAFETY: the attributes have the length that is given; the caller answers for their contents.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    Errno::result(result as i32)
}

pub fn address<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.cast::<u8>().expose_provenance() as u64
}

/// Likewise, for a command that makes something.
///
/// # Safety
///
/// As for [`bpf`], and `command` must return a new descriptor.
pub unsafe fn create<T>(command: u32, attributes: &mut T) -> nix::Result<OwnedFd> {
    // SAFETY: the caller answers for the attributes, and nothing else knows of the descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}
