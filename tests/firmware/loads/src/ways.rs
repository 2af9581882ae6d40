//! `ways WAY FILE…` does what a shell cannot to run a file's code, and prints `RAN` if Linux let it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::{env, ptr};

use nix::kmod::init_module;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, mprotect};

/// Runs each of `programs` from one memfd, and shows what the last one prints.
fn from_memfd(programs: &[&str]) -> io::Result<()> {
    let memfd = File::from(memfd_create(c"ways", MFdFlags::empty())?);
    let mut output = Vec::new();
    for program in programs {
        memfd.write_all_at(&fs::read(program)?, 0)?;
        std::thread::sleep(std::time::Duration::from_millis(50));
        let path = format!("/proc/self/fd/{}", memfd.as_raw_fd());
        output = Command::new(path).output()?.stdout;
    }
    io::stdout().write_all(&output)
}

/// Maps `file` with each of these protections in turn.
#[allow(unsafe_code)]
fn map(file: &File, first: ProtFlags, then: ProtFlags) -> io::Result<()> {
    let length = NonZero::<usize>::MIN;
    // SAFETY: the kernel picks an unused address, and nothing reads or runs what is there.
    unsafe {
        let page = mmap(None, length, first, MapFlags::MAP_PRIVATE, file, 0)?;
        Ok(mprotect(page, length.get(), then)?)
    }
}

/// Gets memory for code as .NET does, from a memfd of 2 TiB that is called `name`.
fn jit(name: &str, code: ProtFlags) -> io::Result<()> {
    let memfd = File::from(memfd_create(name, MFdFlags::empty())?);
    memfd.set_len(2 << 40)?;
    map(&memfd, ProtFlags::PROT_NONE, code)?;
    map(&memfd, code, code)
}

/// Gets memory for code from huge pages, of which there need be none.
#[allow(unsafe_code)]
fn huge_pages(code: ProtFlags) -> io::Result<()> {
    let length = NonZero::new(2 << 20).expect("it is not zero");
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_HUGETLB | MapFlags::MAP_NORESERVE;
    for first in [code, ProtFlags::PROT_READ] {
        // SAFETY: the kernel picks an unused address, and nothing reads or runs what is there.
        unsafe {
            mprotect(
                mmap_anonymous(None, length, first, flags)?,
                length.get(),
                code,
            )?
        };
    }
    Ok(())
}

/// Copies `from` over `to` through a mapping. Each byte is read first, so that no write faults and
/// tmpfs does not notice it.
#[allow(unsafe_code)]
fn poke(from: &str, to: &str) -> io::Result<()> {
    let bytes = fs::read(from)?;
    let file = File::options().read(true).write(true).open(to)?;
    assert_eq!(file.metadata()?.len(), bytes.len() as u64);
    let length = NonZero::new(bytes.len()).expect("a program has bytes");
    let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the mapping is new, and as long as the file and as `bytes`.
    unsafe {
        let start = mmap(None, length, protection, MapFlags::MAP_SHARED, file, 0)?.cast::<u8>();
        for (index, &byte) in bytes.iter().enumerate() {
            let place = start.add(index).as_ptr();
            if ptr::read_volatile(place) != byte {
                ptr::write_volatile(place, byte);
            }
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let code = ProtFlags::PROT_READ | ProtFlags::PROT_EXEC;
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        // As an interpreter, it is given `--` and the script.
        [] | ["--", _] => {}
        ["memfd", ref programs @ ..] => return from_memfd(programs),
        ["poke", from, to] => return poke(from, to),
        ["map", path] => map(&File::open(path)?, code, code)?,
        ["protect", path] => map(&File::open(path)?, ProtFlags::PROT_READ, code)?,
        ["jit", name] => jit(name, code)?,
        ["huge"] => huge_pages(code)?,
        ["module", path] => init_module(&fs::read(path)?, c"")?,
        _ => panic!("there is no such way"),
    }
    println!("RAN");
    Ok(())
}
