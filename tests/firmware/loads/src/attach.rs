//! `attach lsm|fentry FUNCTION MILLISECONDS` attaches a BPF program that does nothing to a function
//! of the kernel, says `attached`, and takes it away after that time.

use std::time::Duration;
use std::{env, fs, io, thread};

use nix::libc;

/// Commands of `bpf(2)`.
const PROG_LOAD: i64 = 5;
const RAW_TRACEPOINT_OPEN: i64 = 17;
/// `r0 = 0; exit`.
static PROGRAM: [u64; 2] = [0xB7, 0x95];

/// Makes the call with a `bpf_attr` that is zero but for these 32-bit words, given by byte offset.
#[allow(unsafe_code)]
fn bpf(command: i64, fields: &[(usize, u32)]) -> io::Result<u32> {
    let mut attributes = [0_u32; 32];
    for &(offset, value) in fields {
        attributes[offset / 4] = value;
    }
    let size = size_of_val(&attributes);
    // SAFETY: Linux reads `size` bytes of the array, and checks each address in it. Neither command
    // writes to this process, since no log is asked for.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size) };
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// The ID of the function `name` in the kernel's BTF.
fn type_id(btf: &[u8], name: &str) -> Option<u32> {
    const FUNCTION: u32 = 12;
    let word = |at: usize| Some(u32::from_le_bytes(*btf.get(at..)?.first_chunk()?));
    let section = |at| Some((word(4)? + word(at)?) as usize);
    let mut at = section(8)?;
    let strings = section(16)?;
    let wanted = format!("{name}\0");
    for id in 1.. {
        let own_name = word(at)? as usize;
        let info = word(at + 4)?;
        let kind = info >> 24 & 0x1F;
        let members = info as usize & 0xFFFF;
        if kind == FUNCTION
            && btf
                .get(strings + own_name..)?
                .starts_with(wanted.as_bytes())
        {
            return Some(id);
        }
        at += match kind {
            1 | 14 | 17 => 16,
            3 => 24,
            6 | 13 => 12 + 8 * members,
            4 | 5 | 15 | 19 => 12 + 12 * members,
            _ => 12,
        };
    }
    None
}

fn main() -> io::Result<()> {
    let arguments = Vec::from_iter(env::args());
    let (program_type, attach_type) = match arguments[1].as_str() {
        "lsm" => (29, 27),
        "fentry" => (26, 24),
        other => panic!("there is no kind of program called {other}"),
    };
    let btf = fs::read("/sys/kernel/btf/vmlinux")?;
    let function = type_id(&btf, &arguments[2]).expect("a function of the kernel");
    let code = PROGRAM.as_ptr() as u64;
    let licence = c"GPL".as_ptr() as u64;
    let fields = [
        (0, program_type),
        (4, PROGRAM.len() as u32),
        (8, code as u32),
        (12, (code >> 32) as u32),
        (16, licence as u32),
        (20, (licence >> 32) as u32),
        (68, attach_type),
        (108, function),
    ];
    let program = bpf(PROG_LOAD, &fields)?;
    bpf(RAW_TRACEPOINT_OPEN, &[(8, program)])?;
    println!("attached");
    let time = arguments[3].parse().expect("a number");
    thread::sleep(Duration::from_millis(time));
    Ok(())
}
