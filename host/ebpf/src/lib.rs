//! eBPF without a compiler: an [`assembler`], and the system calls for maps and programs.
//!
//! The proxy's gate and the agent's hooks are short, and each is written for the kernel at hand.
//! The numbers and the layouts of the calls' arguments are those of `linux/bpf.h`.

pub mod assembler;
mod map;
mod program;
mod syscall;

pub use self::map::{Block, InodeStorage, Map};
pub use self::program::{Kind, Program, has_tcx_program};
