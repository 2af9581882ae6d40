//! A tcx program, which runs before any tc filter and so can take frames past the gate.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::libc;

const BPF_PROG_LOAD: i64 = 5;
const BPF_LINK_CREATE: i64 = 28;
const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
pub const INGRESS: u32 = 46;
pub const EGRESS: u32 = 47;
/// `r0 = TCX_PASS; exit`.
static PASS: [u64; 2] = [0xB7, 0x95];

/// Gives a command the start of its `bpf_attr`, in 64-bit words.
#[allow(unsafe_code)]
fn create(command: i64, attributes: &[u64]) -> io::Result<OwnedFd> {
    let size = size_of_val(attributes);
    // SAFETY: both commands only read, from these bytes and the statics that they point to.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size) };
    let fd = nix::errno::Errno::result(result as i32)?;
    // SAFETY: the kernel has just made the descriptor, and nothing else knows of it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Has one `side` of an interface pass every frame, until the result is dropped.
pub fn pass_everything(interface: &str, side: u32) -> Result<OwnedFd> {
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let attributes = [
        pair(BPF_PROG_TYPE_SCHED_CLS, PASS.len() as u32),
        PASS.as_ptr().expose_provenance() as u64,
        c"MIT".as_ptr().expose_provenance() as u64,
    ];
    let program = create(BPF_PROG_LOAD, &attributes)?;
    let index = nix::net::if_::if_nametoindex(interface)?;
    let attributes = [
        pair(program.as_raw_fd().cast_unsigned(), index),
        pair(side, 0),
    ];
    create(BPF_LINK_CREATE, &attributes).context("tcx takes Linux 6.6")
}
