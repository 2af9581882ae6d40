//! `opens SIZE...` prints the median nanoseconds to open a file, to map one of each size as code, and
//! to run a program.

use std::fs::{self, File};
use std::num::NonZero;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

const ROUNDS: usize = 21;

fn median(mut work: impl FnMut(usize) -> io::Result<()>) -> io::Result<u128> {
    let time = |round| {
        let start = Instant::now();
        work(round).map(|()| start.elapsed().as_nanos())
    };
    let mut times = (0..ROUNDS).map(time).collect::<io::Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[ROUNDS / 2])
}

/// Does what a loader does to a library.
#[allow(unsafe_code)]
fn load(name: String) -> io::Result<()> {
    let file = File::open(format!("/tmp/{name}"))?;
    let length = NonZero::<usize>::MIN;
    let code = ProtFlags::PROT_READ | ProtFlags::PROT_EXEC;
    // SAFETY: the kernel picks an unused address, and nothing uses the mapping before it is removed.
    unsafe {
        let page = mmap(None, length, code, MapFlags::MAP_PRIVATE, file, 0)?;
        Ok(munmap(page, length.get())?)
    }
}

fn main() -> io::Result<()> {
    // Linux goes on with its boot in the background for a while.
    thread::sleep(Duration::from_secs(30));
    for size in env::args().skip(1) {
        let size = size.parse().expect("a size");
        for round in 0..ROUNDS {
            let mut bytes = vec![0; size];
            fs::write(format!("/tmp/{size}-same-{round}"), &bytes)?;
            bytes[0] = round as u8 + 1;
            fs::write(format!("/tmp/{size}-own-{round}"), &bytes)?;
        }
        thread::sleep(Duration::from_millis(100));
        let extended = median(|round| load(format!("{size}-own-{round}")))?;
        let new = median(|round| load(format!("{size}-same-{round}")))?;
        let cached = median(|_| load(format!("{size}-own-0")))?;
        println!("extended/{size} {extended}\nnew/{size} {new}\ncached/{size} {cached}");
    }
    let open = median(|_| File::open("/bin/busybox").map(drop))?;
    let exec = median(|_| Command::new("/bin/true").status().map(drop))?;
    println!("open {open}\nexec {exec}");
    Ok(())
}
