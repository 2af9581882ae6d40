//! The sample sandbox. It counts primes for as long as it has a core, and answers each line that
//! arrives on one of its channels, or on its console, with one line.

#![no_std]
#![no_main]

mod primes;
mod requests;

use bartizan_client::Channel;
use bartizan_client::abi::image::MAX_CHANNELS;
use bartizan_guest::{channels, console, println};
use heapless::Vec;
use primes::Primes;
use requests::{ANSWER_MAX, Line};

bartizan_guest::entry!(main);

fn main() {
    let ends = channels::all().map(|end| (end.open(), Line::default()));
    let mut ends: Vec<_, MAX_CHANNELS> = ends.collect();
    let (mut typed, mut primes) = (Line::default(), Primes::default());
    println!("ready");
    loop {
        primes.search();
        for (channel, line) in &mut ends {
            serve(channel, line, &primes);
        }
        while let Some(byte) = console::read() {
            if let Some(answer) = typed.push(byte, &primes) {
                println!("{answer}");
            }
        }
    }
}

/// Answers one request at most, and only reads it once any answer would fit. So an end that sends
/// without pause, or never reads, holds up nobody else.
fn serve(channel: &mut Channel, line: &mut Line, primes: &Primes) {
    let mut byte = [0];
    for _ in 0..ANSWER_MAX {
        if channel.room() <= ANSWER_MAX || channel.read(&mut byte) == 0 {
            break;
        }
        if let Some(answer) = line.push(byte[0], primes) {
            channel.write(answer.as_bytes());
            channel.write(b"\n");
            break;
        }
    }
}
