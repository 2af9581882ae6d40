//! A ring of past samples in the spare RAM, which is far more than a local pool holds.

#![allow(unsafe_code)]

use bartizan_guest::machine;

use crate::Sample;

const PAGE: u64 = 4096;

/// A sample, with what shows that it is the right one and whole.
#[derive(Clone, Copy, PartialEq)]
struct Entry {
    number: u64,
    speed: i64,
    drive: i64,
    check: u64,
}

impl Entry {
    fn new(number: u64, speed: i64, drive: i64) -> Self {
        Self {
            number,
            speed,
            drive,
            check: !number ^ speed.rotate_left(16) as u64 ^ drive.rotate_left(40) as u64,
        }
    }
}

pub struct History {
    /// Spread over the pages, so that even a short history takes many.
    entries: &'static mut [Entry],
    recorded: u64,
    audits: u64,
}

impl History {
    const IN_A_PAGE: u64 = PAGE / size_of::<Entry>() as u64;

    /// Takes the longest run of spare RAM.
    ///
    /// # Safety
    /// Nothing else may use spare RAM.
    pub unsafe fn take() -> Self {
        let ram = machine().spare_ram().max_by_key(ExactSizeIterator::len);
        let ram = ram.expect("there is no spare RAM");
        let length = ram.len() / size_of::<Entry>();
        Self {
            // SAFETY: the range is whole pages that are the caller's, and any bits make an entry.
            entries: unsafe { core::slice::from_raw_parts_mut(ram.start as *mut Entry, length) },
            recorded: 0,
            audits: 0,
        }
    }

    /// Eight entries go in one page, and the next eight in the next.
    fn slot(&mut self, number: u64) -> &mut Entry {
        let pages = self.entries.len() as u64 / Self::IN_A_PAGE;
        let page = number / 8 % pages;
        let lap = number / 8 / pages;
        let place = (lap * 8 + number % 8) % Self::IN_A_PAGE;
        &mut self.entries[(page * Self::IN_A_PAGE + place) as usize]
    }

    pub fn record(&mut self, sample: &Sample) {
        *self.slot(self.recorded) = Entry::new(self.recorded, sample.speed, sample.drive);
        self.recorded += 1;
    }

    /// Reads back one of the entries that are still kept, and panics if it is wrong.
    pub fn audit(&mut self) {
        const STRIDE: u64 = 7919;
        let kept = self.recorded.min(self.entries.len() as u64);
        self.audits += 1;
        let number = self.recorded - 1 - self.audits.wrapping_mul(STRIDE) % kept;
        let entry = *core::hint::black_box(self.slot(number));
        let expected = Entry::new(number, entry.speed, entry.drive);
        assert!(entry == expected, "sample {number} is damaged");
    }
}
