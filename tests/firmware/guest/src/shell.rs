//! Reading commands from the console, and taking them apart.

use core::ops::Range;

use bartizan_guest::console::{self, pl011};
use bartizan_guest::gic::State;
use bartizan_guest::{machine, println};
use heapless::String;

use crate::gic::{self, gic, uart};

/// Sleeps until a whole line has been typed.
pub fn read_line() -> String<2048> {
    let (uart, intid) = uart();
    gic::start_afresh();
    gic().set(State::Enabled, intid);
    uart.write(pl011::IMSC, pl011::INT_RX | pl011::INT_RT);
    println!("ready");

    let mut line = String::new();
    loop {
        match console::read() {
            Some(b'\r' | b'\n') => break,
            Some(byte) => line.push(byte.into()).expect("the line is too long"),
            None => {
                aarch64_cpu::asm::wfi();
                let gic = machine().gic;
                gic.acknowledge().inspect(|&interrupt| gic.end(interrupt));
            }
        }
    }
    uart.write(pl011::IMSC, 0);
    line
}

/// What is left of a command.
pub struct Words<'a>(&'a str);

impl<'a> Words<'a> {
    pub fn new(command: &'a str) -> Self {
        Self(command.trim())
    }

    /// The next word, which is empty if there is none.
    pub fn word(&mut self) -> &'a str {
        let (word, rest) = self.0.split_once(' ').unwrap_or((self.0, ""));
        self.0 = rest.trim_start();
        word
    }

    /// The next word as a number, decimal or with `0x`.
    pub fn number(&mut self) -> usize {
        let word = self.word();
        let (digits, radix) = word.strip_prefix("0x").map_or((word, 10), |hex| (hex, 16));
        usize::from_str_radix(digits, radix).unwrap_or_else(|_| panic!("{word:?} is no number"))
    }

    /// A start and a length.
    pub fn range(&mut self) -> Range<usize> {
        let start = self.number();
        start..start + self.number()
    }

    pub fn rest(&self) -> &'a str {
        self.0
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        Some(self.word()).filter(|word| !word.is_empty())
    }
}
