//! The hooks by which Linux's kernel has each program listed before that program runs.
//!
//! A hook is an eBPF program, which can make no hypercall and cannot wait for a process. So the
//! measurer names a page of an eBPF map with [`TRAP_PAGE`], and the hypervisor write-protects that
//! page. A hook stores the virtual address of a [`Question`] there, which traps, and the hypervisor
//! has written the answer by the time that the store retires.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::measure::Digest;

/// The [`control`](crate::control) operation whose argument is the page. It works once in a boot,
/// for as long as the [measurer's port](super::measure::PORT) stays open.
pub const TRAP_PAGE: u16 = 0x201;

/// Asks whether the digest needs no further entry, which takes no name.
pub const IS_LISTED: u64 = 2;

/// What [`Question::answer`] must hold, so that a stray store is not taken for a question.
pub const UNANSWERED: u64 = u64::from_le_bytes(*b"BZHOOK1?");
/// The digest is listed, and its code may run.
pub const YES: u64 = 1;
/// It is not, or it may not.
pub const NO: u64 = 0;

/// The room for the path that follows a [`Question`], with its final zero. An eBPF program has 512
/// bytes of stack.
pub const PATH_ROOM: usize = 352;

/// One request, aligned to eight bytes. A path follows it unless it is [`IS_LISTED`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Question {
    /// [`UNANSWERED`], and then [`YES`] or [`NO`].
    pub answer: u64,
    /// [`IS_LISTED`], or what [`EXTEND`](super::measure::EXTEND) takes.
    pub argument: u64,
    /// The file's.
    pub digest: Digest,
}

/// Stands for code that could not be hashed. No allow-list has it.
pub const UNKNOWN: Digest = [0xFF; _];

/// Where a kernel lets the measurer in. `pack` and the measurer must choose alike, since the monitor
/// is told which of the kernel's words the hooks occupy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hooks {
    /// BPF LSM programs, which can also refuse. On arm64 they attach from Linux 6.4.
    Lsm,
    /// A kprobe on each entry that IMA makes.
    Ima,
}

/// A function that a kernel must have, and the option that builds it.
type Need = (&'static str, &'static str);

const COMMON_NEEDS: [Need; 3] = [
    ("ima_add_template_entry", "CONFIG_IMA"),
    ("array_map_mmap", "CONFIG_BPF_SYSCALL"),
    ("pagemap_read", "CONFIG_PROC_PAGE_MONITOR"),
];
const IMA_NEEDS: [Need; 2] = [
    ("perf_kprobe_init", "CONFIG_KPROBE_EVENTS"),
    ("trace_call_bpf", "CONFIG_BPF_EVENTS"),
];

impl Hooks {
    /// The stubs that [`Self::Lsm`] attaches to.
    pub const STUBS: [&str; 6] = [
        "bpf_lsm_bprm_check_security",
        "bpf_lsm_mmap_file",
        "bpf_lsm_file_mprotect",
        "bpf_lsm_kernel_read_file",
        "bpf_lsm_kernel_load_data",
        "bpf_lsm_locked_down",
    ];
    /// The function that [`Self::Ima`] probes.
    pub const PROBED: &str = "ima_add_template_entry";

    /// The best that a kernel offers, given the functions in its BTF, or an option that it lacks.
    pub fn of(has: impl Fn(&str) -> bool) -> Result<Self, &'static str> {
        let require = |needs: &[Need]| match needs.iter().find(|(function, _)| !has(function)) {
            Some(&(_, option)) => Err(option),
            None => Ok(()),
        };
        require(&COMMON_NEEDS)?;
        if has("register_ftrace_direct") && has(Self::STUBS[0]) {
            return Ok(Self::Lsm);
        }
        require(&IMA_NEEDS).map(|()| Self::Ima)
    }
}
