//! The `bpf` system call: hash maps with typed entries, and programs for tc.
//!
//! The numbers and the layouts of the arguments are those of `linux/bpf.h`. The kernel keeps a map
//! or a program for as long as a filter uses it, so both outlive the proxy.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::assembler::Instruction;

const BPF_MAP_CREATE: u32 = 0;
const BPF_MAP_LOOKUP_ELEM: u32 = 1;
const BPF_MAP_UPDATE_ELEM: u32 = 2;
const BPF_MAP_DELETE_ELEM: u32 = 3;
const BPF_PROG_LOAD: u32 = 5;
const BPF_OBJ_GET_INFO_BY_FD: u32 = 15;
const BPF_PROG_QUERY: u32 = 16;
const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;
const BPF_MAP_TYPE_HASH: u32 = 1;
const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
const BPF_F_NO_PREALLOC: u32 = 1;
/// Room for the verifier's account of a program that it refuses.
const LOG_SIZE: usize = 1 << 20;

#[repr(C)]
struct CreateMap {
    map_type: u32,
    key_size: u32,
    value_size: u32,
    max_entries: u32,
    map_flags: u32,
}

#[repr(C)]
struct Element {
    map_fd: u32,
    padding: u32,
    key: u64,
    value: u64,
}

#[repr(C)]
struct LoadProgram {
    prog_type: u32,
    insn_cnt: u32,
    insns: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log_buf: u64,
}

#[repr(C)]
struct GetInfo {
    bpf_fd: u32,
    info_len: u32,
    info: u64,
}

#[repr(C)]
#[derive(Default)]
struct Query {
    target_ifindex: u32,
    attach_type: u32,
    query_flags: u32,
    attach_flags: u32,
    prog_ids: u64,
    count: u32,
    padding: u32,
    /// Three more addresses and the revision, which the kernel writes whatever the length given.
    rest: [u64; 4],
}

/// # Safety
///
/// `attributes` must be what `command` takes, and each address in it must be valid for all that the
/// command reads or writes there.
unsafe fn bpf<T>(command: u32, attributes: &mut T) -> nix::Result<i32> {
    // SAFETY: the attributes have the length that is given; the caller answers for their contents.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    Errno::result(result as i32)
}

fn address<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.cast::<u8>().expose_provenance() as u64
}

/// Whether an interface has a tcx program on either side. From Linux 6.6 those run before any tc
/// filter, and may pass a frame without showing it to the filters.
pub fn has_tcx_program(index: u32) -> io::Result<bool> {
    for attach_type in [BPF_TCX_INGRESS, BPF_TCX_EGRESS] {
        let mut query = Query {
            target_ifindex: index,
            attach_type,
            ..Query::default()
        };
        // SAFETY: every address is null, so the kernel writes only to the query itself.
        match unsafe { bpf(BPF_PROG_QUERY, &mut query) } {
            Ok(_) if query.count > 0 => return Ok(true),
            // A kernel without tcx does not know the type, and early ones with it say `ENOENT` of
            // an interface that never had a program.
            Ok(_) | Err(Errno::EINVAL | Errno::ENOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(false)
}

/// A hash map that the proxy shares with its programs.
pub struct Map<K, V>(OwnedFd, PhantomData<(K, V)>);

impl<K: IntoBytes + Immutable, V: FromBytes + IntoBytes + Immutable> Map<K, V> {
    /// An empty map, which takes memory for an entry only when it gets one.
    pub fn new(max_entries: usize) -> io::Result<Self> {
        let mut attributes = CreateMap {
            map_type: BPF_MAP_TYPE_HASH,
            key_size: size_of::<K>() as u32,
            value_size: size_of::<V>() as u32,
            max_entries: max_entries as u32,
            map_flags: BPF_F_NO_PREALLOC,
        };
        // SAFETY: the attributes hold no address, and the result is a descriptor that nothing owns.
        let fd = unsafe { OwnedFd::from_raw_fd(bpf(BPF_MAP_CREATE, &mut attributes)?) };
        Ok(Self(fd, PhantomData))
    }

    /// The number by which a program names it.
    pub fn fd(&self) -> i32 {
        self.0.as_raw_fd()
    }

    fn element(&self, key: &K, value: u64) -> Element {
        Element {
            map_fd: self.fd().cast_unsigned(),
            padding: 0,
            key: address(key),
            value,
        }
    }

    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::new_zeroed();
        let mut attributes = self.element(key, address(&raw mut value));
        // SAFETY: the map was made with the sizes of these two, and any bytes make a `V`.
        match unsafe { bpf(BPF_MAP_LOOKUP_ELEM, &mut attributes) } {
            Ok(_) => Ok(Some(value)),
            Err(Errno::ENOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn insert(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the map was made with the sizes of these two, which the kernel only reads.
        unsafe { bpf(BPF_MAP_UPDATE_ELEM, &mut self.element(key, address(value))) }?;
        Ok(())
    }

    /// Removes an entry, if it is there.
    pub fn remove(&self, key: &K) -> io::Result<()> {
        // SAFETY: the map was made with the size of the key, which the kernel only reads.
        match unsafe { bpf(BPF_MAP_DELETE_ELEM, &mut self.element(key, 0)) } {
            Ok(_) | Err(Errno::ENOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// A program that the kernel has verified.
pub struct Program {
    fd: OwnedFd,
    /// The number by which a dump of tc's filters names it.
    pub id: u32,
}

impl Program {
    pub fn load(instructions: &[Instruction]) -> Result<Self> {
        let mut log = vec![0_u8; LOG_SIZE];
        let mut attributes = LoadProgram {
            prog_type: BPF_PROG_TYPE_SCHED_CLS,
            insn_cnt: instructions.len() as u32,
            insns: address(instructions),
            license: address(c"MIT OR Apache-2.0".as_ptr()),
            log_level: 1,
            log_size: LOG_SIZE as u32,
            log_buf: address(log.as_mut_ptr()),
        };
        // SAFETY: the instructions and the log have the lengths given, and the licence ends in a
        // zero.
        let loaded = unsafe { bpf(BPF_PROG_LOAD, &mut attributes) };
        let fd = loaded.with_context(|| {
            let log = String::from_utf8_lossy(&log);
            // The last line has only statistics.
            let cause = log.trim_end_matches('\0').lines().nth_back(1);
            format!(
                "the kernel refuses the gate's program: {}",
                cause.unwrap_or("no reason given")
            )
        })?;
        // SAFETY: the kernel has just made the descriptor, and nothing else knows of it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };

        // A `bpf_prog_info` starts with the type and the ID.
        let mut info = [0_u32; 2];
        let mut attributes = GetInfo {
            bpf_fd: fd.as_raw_fd().cast_unsigned(),
            info_len: size_of_val(&info) as u32,
            info: address(&raw mut info),
        };
        // SAFETY: the kernel writes no more than the length given, and these fields hold no
        // address.
        unsafe { bpf(BPF_OBJ_GET_INFO_BY_FD, &mut attributes) }?;
        Ok(Self { fd, id: info[1] })
    }

    pub fn fd(&self) -> i32 {
        self.fd.as_raw_fd()
    }
}
