//! Does some work between two marks, at which `tests/counter` logs the instructions so far.
//!
//! `counted network ADDRESS:PORT` has an echo server return messages, `counted disk DEVICE` writes blocks
//! and reads them back, and `counted run PROGRAM ARGUMENT...` runs a program.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Error, Read, Result, Write};
use std::net::TcpStream;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::process::Command;
use std::thread;

use nix::libc::O_DIRECT;

const THREADS: u64 = 4;
/// How often each thread sends a block and gets it back.
const ROUNDS: u64 = 1000;
const BLOCK: usize = 4096;

/// Aligned for direct I/O.
#[repr(align(4096))]
struct Block([u8; BLOCK]);

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    mark();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["network", server] => on_each_thread(|_| network(server))?,
        ["disk", device] => on_each_thread(|thread| disk(device, thread))?,
        ["run", program, ref arguments @ ..] => {
            let status = Command::new(program).args(arguments).status()?;
            if !status.success() {
                return Err(Error::other(format!("{program}: {status}")));
            }
        }
        _ => return Err(Error::other("choose `network`, `disk` or `run`")),
    }
    mark();
    Ok(())
}

fn mark() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it changes no register.
    unsafe {
        std::arch::asm!("movz xzr, #0xba27")
    }
}

fn on_each_thread(work: impl Fn(u64) -> Result<()> + Copy + Send) -> Result<()> {
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|index| scope.spawn(move || work(index))));
        (threads.into_iter()).try_for_each(|thread| thread.join().expect("no thread panics"))
    })
}

fn network(server: &str) -> Result<()> {
    let mut stream = TcpStream::connect(server)?;
    stream.set_nodelay(true)?;
    round_trips(|_, sent, received| {
        stream.write_all(sent)?;
        stream.read_exact(received)
    })
}

fn disk(device: &str, thread: u64) -> Result<()> {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(O_DIRECT);
    let disk = options.open(device)?;
    round_trips(|round, sent, received| {
        let offset = (thread * ROUNDS + round) * BLOCK as u64;
        disk.write_all_at(sent, offset)?;
        disk.read_exact_at(received, offset)
    })
}

/// Only a block's number is checked, since more work at EL0 would flatter a hypervisor's share.
fn round_trips(mut trip: impl FnMut(u64, &[u8], &mut [u8]) -> Result<()>) -> Result<()> {
    let mut sent = Block([0; BLOCK]);
    let mut received = Block([0; BLOCK]);
    for round in 0..ROUNDS {
        let number = (round + 1).to_le_bytes();
        sent.0[..number.len()].copy_from_slice(&number);
        trip(round, &sent.0, &mut received.0)?;
        if !received.0.starts_with(&number) {
            return Err(Error::other("another block came back"));
        }
    }
    Ok(())
}
