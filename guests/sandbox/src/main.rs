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
use requests::{LINE_MAX, Line};

bartizan_guest::entry!(main);

fn main() {
    let ends = channels::all().map(|end| (end.open(), Line::default()));
    let mut ends: Vec<_, MAX_CHANNELS> = ends.collect();
    let mut typed = Line::default();
    let mut primes = Primes::default();
    println!("ready");
    loop {
        primes.search();
        for (channel, line) in &mut ends {
            serve(channel, line, &primes);
        }
        while let Some(byte) = console::read() {
            if let Some(response) = typed.push(byte, &primes) {
                println!("{response}");
            }
        }
    }
}

/// Answers one request at most, and only reads it once any response would fit. So an end that sends
/// without pause, or never reads, holds up nobody else.
fn serve(channel: &mut Channel, line: &mut Line, primes: &Primes) {
    let mut byte = [0];
    for _ in 0..LINE_MAX {
        if channel.room() <= LINE_MAX || channel.read(&mut byte) == 0 {
            break;
        }
        if let Some(response) = line.push(byte[0], primes) {
            channel.write(response.as_bytes());
            channel.write(b"\n");
            break;
        }
    }
}
