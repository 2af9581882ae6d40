//! Channels between two domains that map them.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

use bartizan_abi::call::{CHANNEL_RING, Error};
use bartizan_abi::channel::{READ, WRITTEN};
use bartizan_abi::image::MAX_CHANNELS;
use bartizan_client::Channel;
use bartizan_guest::channels::{self, End};

use super::handover::write_to;
use super::poll_until;
use super::remote::{Job, Remote, listen_to, sleep_until};
use crate::check::{Checks, Outcome, checks, same};
use crate::gic;
use crate::hostile::memory::touch;
use crate::psci;

pub const CHECKS: Checks = checks![
    a_stream_arrives_whole_through_a_small_ring,
    the_other_half_is_read_only_and_a_stranger_maps_neither,
    a_strangers_ring_is_denied,
    a_stream_outlives_a_restart_of_either_end,
    a_ring_waits_for_a_sandbox_that_has_no_core,
    a_channel_recovers_from_hostile_counters,
];

pub const EXAMPLE_CHECKS: Checks = checks![
    the_c_guest_shouts_back_and_recovers_from_hostile_counters,
    the_sample_answers_and_its_count_continues,
];

/// The channel between `a` and `b`.
fn pair() -> End {
    channels::find("pair").expect("there is no such channel")
}

/// The byte at `position` in a stream. Its period divides no ring's size.
fn letter(position: u64) -> u8 {
    b'a' + (position % 23) as u8
}

/// The argument of [`send`] and [`expect`].
fn part(start: u32, length: u32) -> u64 {
    u64::from(start) << 32 | u64::from(length)
}

fn positions(part: u64) -> core::ops::Range<u64> {
    part >> 32..(part >> 32) + (part & 0xFFFF_FFFF)
}

/// Writes as much as fits of the letters at `positions`, and drops those from it.
fn write_letters(channel: &mut Channel, positions: &mut core::ops::Range<u64>) {
    let bytes: heapless::Vec<_, 1500> = positions.clone().take(1500).map(letter).collect();
    positions.start += channel.write(&bytes) as u64;
}

/// A job that writes part of the stream, and sleeps when there is no room.
fn send(part: u64) -> Outcome<u64> {
    let mut channel = pair().open();
    let mut positions = positions(part);
    listen_to(&pair());
    while !positions.is_empty() {
        sleep_until(|| channel.room() > 0);
        write_letters(&mut channel, &mut positions);
    }
    Ok(0)
}

/// A job that reads part of the stream, and sleeps when nothing waits.
fn expect(part: u64) -> Outcome<u64> {
    let mut channel = pair().open();
    let mut positions = positions(part);
    listen_to(&pair());
    while !positions.is_empty() {
        sleep_until(|| channel.waiting() > 0);
        let mut bytes = [0; 1100];
        let most = positions.clone().take(bytes.len()).count();
        let length = channel.read(&mut bytes[..most]);
        for (&byte, position) in bytes[..length].iter().zip(&mut positions) {
            same((position, byte), (position, letter(position)))?;
        }
    }
    Ok(0)
}

fn a_stream_arrives_whole_through_a_small_ring() -> Outcome {
    let mut a = Remote::on("a", 1)?;
    let mut b = Remote::on("b", 2)?;
    for (first, second) in [(send as Job, expect as Job), (expect, send)] {
        a.begin(first, part(0, 100_000));
        b.run(second, part(0, 100_000))?;
        a.finish()?;
    }
    Ok(())
}

fn the_other_half_is_read_only_and_a_stranger_maps_neither() -> Outcome {
    let read: Job = |address| {
        touch("read", address as usize);
        Ok(0)
    };
    for name in ["a", "b"] {
        let mut end = Remote::on(name, 1)?;
        let start = end.run(|_| Ok(pair().halves()[1].start as u64), 0)?;
        let last = end.run(|_| Ok(pair().halves()[1].end as u64 - 8), 0)?;
        end.run(read, last)?;
        drop(end);
        let own = 2 * start - last - 8;
        for (name, job, address) in [
            (name, write_to as Job, start),
            (name, write_to, last),
            (name, read, last + 8),
            ("wide", read, own),
            ("wide", read, start),
        ] {
            Remote::on(name, 1)?.faults_in(job, address)?;
        }
    }
    Ok(())
}

fn a_strangers_ring_is_denied() -> Outcome {
    let mut a = Remote::on("a", 1)?;
    let mut stranger = Remote::on("wide", 2)?;
    let index = a.run(|_| Ok(pair().index().into()), 0)?;
    let ring: Job = |index| {
        Ok(psci::call(CHANNEL_RING, [index, 0, 0])
            .unsigned_abs()
            .into())
    };
    a.begin(
        |_| {
            listen_to(&pair());
            super::remote::count(0)?;
            gic::nothing_waits().map(|()| 0)
        },
        0,
    );
    a.advances(0)?;
    same(-(stranger.run(ring, index)? as i64), Error::Denied as i64)?;
    for index in [MAX_CHANNELS as u64, 1 << 32 | index, u64::MAX] {
        same(stranger.run(ring, index)? != 0, true)?;
    }
    a.finish().map(drop)
}

fn a_stream_outlives_a_restart_of_either_end() -> Outcome {
    // Each job runs in a boot of its own.
    for (name, job, start, length) in [
        ("a", send as Job, 0, 3000),
        ("b", expect, 0, 1000),
        ("a", send, 3000, 2000),
        ("b", expect, 1000, 4000),
    ] {
        Remote::on(name, 1)?.run(job, part(start, length))?;
    }
    Ok(())
}

fn a_ring_waits_for_a_sandbox_that_has_no_core() -> Outcome {
    let mut a = Remote::on("a", 1)?;
    let mut b = Remote::fresh("b");
    a.begin(
        |_| {
            listen_to(&pair());
            super::remote::count(0)?;
            gic::handle(pair().doorbell()).map(|()| 0)
        },
        0,
    );
    a.advances(0)?;
    b.switch(1)?;
    b.run(|_| same(pair().open().ring(), Ok(())).map(|()| 0), 0)?;
    a.lend(2)?;
    a.finish().map(drop)
}

/// One of the counters in the half that `end` writes.
#[allow(unsafe_code)]
fn counter(end: &End, offset: usize) -> &'static AtomicU32 {
    // SAFETY: it is an aligned field of a header that is mapped.
    unsafe { AtomicU32::from_ptr((end.halves()[0].start + offset) as *mut u32) }
}

/// Distances by which a counter can be made senseless, in a ring of 4 KiB.
const LEAPS: [u32; 3] = [4097, 1 << 31, u32::MAX];

fn a_channel_recovers_from_hostile_counters() -> Outcome {
    let mut a = Remote::on("a", 1)?;
    let mut b = Remote::on("b", 2)?;
    let lie: Job = |leap| {
        counter(&pair(), WRITTEN).fetch_add(leap as u32, SeqCst);
        counter(&pair(), READ).fetch_sub(leap as u32, SeqCst);
        Ok(0)
    };
    let read: Job = |_| Ok(pair().open().read(&mut [0; 8192]) as u64);
    let write: Job = |_| Ok(pair().open().write(&[0; 8192]) as u64);
    for leap in LEAPS {
        a.run(lie, leap.into())?;
        same([b.run(write, 0)?, b.run(read, 0)?, a.run(read, 0)?], [0; 3])?;
        for (first, second) in [(send as Job, expect as Job), (expect, send)] {
            a.begin(first, part(0, 5000));
            b.run(second, part(0, 5000))?;
            a.finish()?;
        }
    }
    Ok(())
}

fn the_c_guest_shouts_back_and_recovers_from_hostile_counters() -> Outcome {
    let end = channels::find("c").expect("there is no such channel");
    for leap in LEAPS {
        let mut guest = Remote::on("c", 1)?;
        let channel = &mut guest.channel;
        counter(&end, WRITTEN).fetch_add(leap, SeqCst);
        same(channel.ring(), Ok(()))?;
        poll_until("the reader to skip ahead", || channel.room() > 0)?;

        let mut unsent = 0..20_000;
        let mut unseen = 0..20_000;
        let mut is_right = true;
        poll_until("the whole stream", || {
            write_letters(channel, &mut unsent);
            let mut bytes = [0; 700];
            let length = channel.read(&mut bytes);
            for (&byte, position) in bytes[..length].iter().zip(&mut unseen) {
                is_right &= byte == letter(position).to_ascii_uppercase();
            }
            unseen.is_empty()
        })?;
        same((is_right, channel.waiting()), (true, 0))?;
    }
    Ok(())
}

#[track_caller]
fn ask(sample: &mut Remote, request: &[u8]) -> Outcome<heapless::String<300>> {
    same(sample.channel.write(request), request.len())?;
    let mut answer = heapless::String::new();
    let mut byte = [0];
    while byte != *b"\n" {
        poll_until("an answer", || sample.channel.read(&mut byte) == 1)?;
        same(answer.push(byte[0].into()).is_ok(), true)?;
    }
    answer.pop();
    Ok(answer)
}

fn the_sample_answers_and_its_count_continues() -> Outcome {
    let mut sample = Remote::on("sample", 1)?;
    let mut too_long = [b'x'; 1000];
    too_long[999] = b'\n';
    for (request, start) in [
        (&b"echo two  words\r\n"[..], "two  words"),
        (b"\nfactor 600851475143\n", "600851475143: 71 839 1471 6857"),
        (b"factor 549755813888\n", "549755813888: 2 2 2 2"),
        (b"factor 1\n", "error: factor takes"),
        (b"\xFF\n", "error: a request is UTF-8"),
        (&too_long, "error: a request has"),
        (b"dance\n", "error: the requests are"),
    ] {
        let answer = ask(&mut sample, request)?;
        same(answer.get(..start.len()), Some(start))?;
    }
    let mut last = 0;
    for (from, to) in [(1, 2), (2, 1), (1, 2)] {
        let count = ask(&mut sample, b"count\n")?.parse().unwrap_or(0_u64);
        same((count, count > last), (count, true))?;
        last = count;
        sample.reclaim(from)?;
        sample.lend(to)?;
    }
    Ok(())
}
