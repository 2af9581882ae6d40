//! Loading programs, and attaching them to the kernel's hooks.
//!
//! The kernel keeps a program for as long as it is attached.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fs, io};

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::libc;

use crate::assembler::Instruction;
use crate::syscall::{address, bpf, create};

const BPF_PROG_LOAD: u32 = 5;
const BPF_OBJ_GET_INFO_BY_FD: u32 = 15;
const BPF_PROG_QUERY: u32 = 16;
const BPF_RAW_TRACEPOINT_OPEN: u32 = 17;
const BPF_LSM_MAC: u32 = 27;
const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;
const BPF_PROG_TYPE_KPROBE: u32 = 2;
const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
const BPF_PROG_TYPE_LSM: u32 = 29;
const BPF_F_SLEEPABLE: u32 = 1 << 4;
const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
const PERF_EVENT_IOC_SET_BPF: u32 = 0x4004_2408;
/// Holds the number by which `perf_event_open` knows kprobes.
const KPROBE_TYPE: &str = "/sys/bus/event_source/devices/kprobe/type";
/// Linux takes hooks only under a licence that is compatible with its own, and spells MIT so.
const LICENCE: &CStr = c"Dual MIT/GPL";
/// Room for the verifier's account of a program that it refuses.
const LOG_SIZE: usize = 16 << 20;

#[repr(C)]
#[derive(Default)]
struct LoadProgram {
    prog_type: u32,
    insn_cnt: u32,
    insns: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log_buf: u64,
    kern_version: u32,
    prog_flags: u32,
    prog_name: [u8; 16],
    prog_ifindex: u32,
    expected_attach_type: u32,
    /// The program's own types, functions and lines.
    unused: [u32; 9],
    attach_btf_id: u32,
}

#[repr(C)]
struct OpenTracepoint {
    name: u64,
    prog_fd: u32,
    padding: u32,
}

/// The first version of `perf_event_attr` that has both of a kprobe's fields.
#[repr(C)]
#[derive(Default)]
struct PerfEvent {
    kind: u32,
    size: u32,
    unused: [u64; 6],
    kprobe_func: u64,
    probe_offset: u64,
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

/// Where a program is to run.
#[derive(Clone, Copy)]
pub enum Kind {
    /// In a filter of tc.
    Classifier,
    /// At a kprobe.
    Kprobe,
    /// At an LSM hook.
    Lsm {
        /// The ID of the hook's stub in the kernel's BTF.
        stub: u32,
        /// Whether the program calls helpers that may sleep.
        sleeps: bool,
    },
}

/// A program that the kernel has verified.
pub struct Program {
    fd: OwnedFd,
    /// The number by which a dump of tc's filters names it.
    pub id: u32,
}

impl Program {
    /// Has the kernel verify and compile `instructions`.
    pub fn load(kind: Kind, instructions: &[Instruction]) -> Result<Self> {
        // A log slows the verifier down, so one is made only of a program that has failed.
        let fd = load(kind, instructions, &mut []).or_else(|_| {
            let mut log = vec![0; LOG_SIZE];
            load(kind, instructions, &mut log).map_err(|error| {
                let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
                let log = log.to_string_lossy();
                // The last line has only statistics.
                let cause = log.lines().nth_back(1).unwrap_or("no reason given");
                anyhow!("the kernel refuses an eBPF program: {cause}: {error}")
            })
        })?;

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

    /// The number by which tc names it.
    pub fn fd(&self) -> i32 {
        self.fd.as_raw_fd()
    }

    /// Attaches a [`Kind::Lsm`] to its hook, until the result is closed.
    pub fn attach(&self) -> io::Result<OwnedFd> {
        let mut attributes = OpenTracepoint {
            name: 0,
            prog_fd: self.fd().cast_unsigned(),
            padding: 0,
        };
        // SAFETY: the only address is null, and the command makes a descriptor.
        Ok(unsafe { create(BPF_RAW_TRACEPOINT_OPEN, &mut attributes) }?)
    }

    /// Has a [`Kind::Kprobe`] run on every core as `function` starts, until the result is closed.
    pub fn probe(&self, function: &CStr) -> Result<OwnedFd> {
        let kind = fs::read_to_string(KPROBE_TYPE).context(KPROBE_TYPE)?;
        let attributes = PerfEvent {
            kind: kind.trim().parse().context(KPROBE_TYPE)?,
            size: size_of::<PerfEvent>() as u32,
            kprobe_func: address(function.as_ptr()),
            ..PerfEvent::default()
        };
        // The event has to name a core, but its program runs whichever core hits the probe.
        let [any_process, core, no_group]: [libc::c_int; _] = [-1, 0, -1];
        // SAFETY: the attributes have the length that they give, and the name ends in a zero.
        let fd = Errno::result(unsafe {
            libc::syscall(
                libc::SYS_perf_event_open,
                &raw const attributes,
                any_process,
                core,
                no_group,
                PERF_FLAG_FD_CLOEXEC,
            )
        })? as libc::c_int;
        // SAFETY: the kernel has just made the descriptor, and nothing else knows of it.
        let event = unsafe { OwnedFd::from_raw_fd(fd) };
        // SAFETY: both descriptors are open, and this request takes a plain integer.
        Errno::result(unsafe { libc::ioctl(fd, PERF_EVENT_IOC_SET_BPF as _, self.fd()) })?;
        Ok(event)
    }
}

fn load(kind: Kind, instructions: &[Instruction], log: &mut [u8]) -> nix::Result<OwnedFd> {
    let mut attributes = LoadProgram {
        insn_cnt: instructions.len() as u32,
        insns: address(instructions),
        license: address(LICENCE.as_ptr()),
        ..LoadProgram::default()
    };
    match kind {
        Kind::Classifier => attributes.prog_type = BPF_PROG_TYPE_SCHED_CLS,
        Kind::Kprobe => attributes.prog_type = BPF_PROG_TYPE_KPROBE,
        Kind::Lsm { stub, sleeps } => {
            attributes.prog_type = BPF_PROG_TYPE_LSM;
            attributes.expected_attach_type = BPF_LSM_MAC;
            attributes.attach_btf_id = stub;
            attributes.prog_flags = if sleeps { BPF_F_SLEEPABLE } else { 0 };
        }
    }
    if !log.is_empty() {
        attributes.log_level = 1;
        attributes.log_size = log.len() as u32;
        attributes.log_buf = address(log.as_mut_ptr());
    }
    // SAFETY: the instructions and the log have the lengths given, the licence ends in a zero, and
    // the command makes a descriptor.
    unsafe { create(BPF_PROG_LOAD, &mut attributes) }
}
