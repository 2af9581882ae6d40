//! Replacing a sandbox's program at run time.

#![allow(unsafe_code)]

use bartizan_abi::control::Refusal::{self, Malformed, NotStopped, TooLarge};
use bartizan_abi::control::operation::{DOWNLOAD, INSTALL};
use bartizan_abi::control::state::FRESH;
use bartizan_abi::control::{MAX_SEGMENTS, Request};
use bartizan_abi::image::{Load, MAX_DOMAINS, Span};
use bartizan_abi::machine::RAM;
use bartizan_client::control::{Error, request};
use zerocopy::IntoBytes;

use super::remote::{self, Remote};
use super::transitions::tally;
use super::{control, poll_until};
use crate::check::{Checks, Outcome, checks, same};

/// In order: each leaves the next the program that it expects.
pub const CHECKS: Checks = checks![
    hostile_segments_are_refused_and_leave_the_old_program,
    a_download_runs_and_only_a_finished_one_replaces_it,
];

const CODE_SIZE: usize = 32;
const DATA: u64 = RAM + 0x8_0000;
/// More than one message holds, so that the data comes in a later one than the code.
const FILE_SIZE: usize = 4200;
const DATA_OFFSET: usize = FILE_SIZE - 16;
const ENTRY: u64 = RAM + 0x1000;
const CODE: Load = segment(ENTRY, 0, CODE_SIZE as u64);
const SEGMENTS: [Load; 2] = [CODE, segment(DATA, DATA_OFFSET as u64, 16)];

core::arch::global_asm!(
    include_str!("downloads.S"),
    DATA_HIGH = const RAM,
    DATA_LOW = const DATA - RAM,
    SIZE = const CODE_SIZE,
);

// SAFETY: `downloads.S` defines it with this size.
unsafe extern "C" {
    safe static reporter: [u8; CODE_SIZE];
}

const fn segment(guest: u64, offset: u64, size: u64) -> Load {
    let file = Span::new(offset, size);
    Load { guest, file }
}

/// What the base can see of every domain, but for the time.
fn everything() -> [Option<(u32, u32, u64)>; MAX_DOMAINS] {
    core::array::from_fn(|domain| {
        let status = control().status(domain as u32).ok()?;
        Some((status.state, status.cores, status.boots))
    })
}

/// Makes a request that must be refused for `reason`, and change nothing.
#[track_caller]
fn refused(request: Request, data: &[u8], reason: Refusal) -> Outcome {
    poll_until("every domain with a core to boot", || {
        let mut domains = everything().into_iter().flatten();
        domains.all(|(state, cores, _)| state != FRESH || cores == 0)
    })?;
    let before = everything();
    let response = control().request(&request, data).map(drop);
    same(response, Err(Error::Refused(reason)))?;
    same(everything(), before)
}

/// Downloads a program that stores `value` at `address`. Inlined, its buffers would fill the stack.
#[inline(never)]
fn download(sandbox: u32, value: u64, address: u64) -> Outcome {
    let mut file = [0xFF; FILE_SIZE];
    file[..CODE_SIZE].copy_from_slice(&reporter);
    file[DATA_OFFSET..].copy_from_slice([value, address].as_bytes());
    same(control().download(sandbox, &file), Ok(()))
}

fn hostile_segments_are_refused_and_leave_the_old_program() -> Outcome {
    let mut host = Remote::on("host", 1)?;
    host.run(tally, 0)?;
    let index = host.index;
    let status = host.status();
    download(index, 0, 0)?;
    let install = |entry| request(INSTALL, index, 0, entry);
    refused(install(ENTRY), SEGMENTS.as_bytes(), NotStopped)?;
    host.reclaim(1)?;

    let end = RAM + status.program_room;
    let size = FILE_SIZE as u64;
    let hostile: [(Load, Refusal); 9] = [
        (segment(end - 8, 0, 16), TooLarge),
        (segment(status.program_room + 2 * RAM, 0, 16), TooLarge),
        (segment(RAM - 8, 0, 16), TooLarge),
        (segment(bartizan_abi::machine::UART, 0, 4), TooLarge),
        (segment(u64::MAX - 7, 0, 16), TooLarge),
        (segment(DATA, size - 8, 16), Malformed),
        (segment(DATA, status.download_max, 16), Malformed),
        (segment(DATA, u64::MAX - 7, 16), Malformed),
        (segment(DATA, 16, u64::MAX - 7), Malformed),
    ];
    for (load, reason) in hostile {
        refused(install(ENTRY), [CODE, load].as_bytes(), reason)?;
    }
    for entry in [0, end, u64::MAX - 3] {
        refused(install(entry), SEGMENTS.as_bytes(), Malformed)?;
    }
    let too_many = [CODE; MAX_SEGMENTS + 1];
    for data in [&[], &SEGMENTS.as_bytes()[..40], too_many.as_bytes()] {
        refused(install(ENTRY), data, Malformed)?;
    }

    let part = |sent| request(DOWNLOAD, index, 0, sent);
    for sent in [size - 1, size + 1, u64::MAX] {
        refused(part(sent), &[0], Malformed)?;
    }
    for sent in (0..status.download_max).step_by(2048) {
        same(
            control().request(&part(sent), &[0xFF; 2048]).map(drop),
            Ok(()),
        )?;
    }
    refused(part(status.download_max), &[0], TooLarge)?;

    host.lend(1)?;
    same(host.run(tally, 0)?, 2)?;
    drop(host);
    same(Remote::on("host", 1)?.run(tally, 0)?, 1)
}

fn a_download_runs_and_only_a_finished_one_replaces_it() -> Outcome {
    let mut host = Remote::on("host", 1)?;
    let address = host.run(|_| Ok(remote::progress().as_ptr() as u64), 0)?;
    let index = host.index;
    host.reclaim(1)?;
    let shows = |value| poll_until("the program", || host.progress(0) == value);
    // Three, so that each half of the store is used again.
    for value in 1..=3 {
        download(index, value, address)?;
        same(control().install(index, ENTRY, &SEGMENTS), Ok(()))?;
        // This one is whole, but is never installed.
        download(index, 99, address)?;
        host.lend(1)?;
        shows(value)?;
        host.reclaim(1)?;
    }
    Ok(())
}
