//! The requests that the sandbox understands, each a line of text.

use core::fmt::{self, Write};
use core::mem;

use heapless::{String, Vec};

use crate::primes::{Primes, least_factor};

/// The longest request or response, without its line end.
pub const LINE_MAX: usize = 256;
/// Keeps a factorisation to half a million divisions.
const FACTOR_MAX: u64 = 1_000_000_000_000;
const REQUESTS: &str = "count, largest, factor NUMBER, echo TEXT";

type Response = String<LINE_MAX>;

/// A request that is still arriving.
#[derive(Default)]
pub struct Line {
    bytes: Vec<u8, LINE_MAX>,
    is_too_long: bool,
}

impl Line {
    /// Adds a byte, and returns the response if it ends a request.
    pub fn push(&mut self, byte: u8, primes: &Primes) -> Option<Response> {
        if !matches!(byte, b'\r' | b'\n') {
            self.is_too_long |= self.bytes.push(byte).is_err();
            return None;
        }
        let line = mem::take(self);
        let mut text = Response::new();
        let written = match str::from_utf8(&line.bytes).map(str::trim) {
            _ if line.is_too_long => {
                write!(text, "error: a request has {LINE_MAX} bytes at most")
            }
            Err(_) => write!(text, "error: a request is UTF-8 text"),
            Ok("") => return None,
            Ok(request) => respond(request, primes, &mut text),
        };
        written.expect("every answer fits");
        Some(text)
    }
}

fn respond(request: &str, primes: &Primes, text: &mut Response) -> fmt::Result {
    match request.split_once(' ').unwrap_or((request, "")) {
        ("count", "") => write!(text, "{}", primes.count),
        ("largest", "") => write!(text, "{}", primes.largest),
        ("echo", words) => text.write_str(words),
        ("factor", number) => match number.trim().parse() {
            Ok(number @ 2..=FACTOR_MAX) => factor(number, text),
            _ => write!(text, "error: factor takes a number from 2 to {FACTOR_MAX}"),
        },
        ("help", "") => text.write_str(REQUESTS),
        _ => write!(text, "error: the requests are {REQUESTS}"),
    }
}

fn factor(mut number: u64, text: &mut Response) -> fmt::Result {
    write!(text, "{number}:")?;
    while number > 1 {
        let factor = least_factor(number);
        write!(text, " {factor}")?;
        number /= factor;
    }
    Ok(())
}
