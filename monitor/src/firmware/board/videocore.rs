//! The Pi's firmware, through its mailbox's property channel: the fuses, and the flag for a trial.

use core::time::Duration;

use bartizan_update::Row;
use zerocopy::{IntoBytes, transmute};
use zeroize::Zeroize;

use super::Physical;
use crate::mmio::{Register, share_with_device};
use crate::{hypervisor, timer};

const ANSWER: u64 = 0x00;
const ANSWERS: u64 = 0x18;
const REQUEST: u64 = 0x20;
const REQUESTS: u64 = 0x38;
const EMPTY: u32 = 1 << 30;
const FULL: u32 = 1 << 31;
const PROPERTY_CHANNEL: u32 = 8;
/// The VideoCore's alias of the first GiB that bypasses its cache.
const UNCACHED: u32 = 0xC000_0000;
const SUCCESS: u32 = 1 << 31;

const GET_CUSTOMER_OTP: u32 = 0x3_0021;
const GET_PRIVATE_KEY: u32 = 0x3_0081;
/// Turns one of those into the tag that burns.
const SET: u32 = 0x8000;
const SET_REBOOT_FLAGS: u32 = 0x3_8064;
const TRYBOOT: u32 = 1 << 0;
const NOTIFY_REBOOT: u32 = 0x3_0048;
const SET_CRYPTO_KEY_STATUS: u32 = 0x3_8090;
const DEVICE_KEY: u32 = 1;
const READ_LOCKED: u32 = 1 << 8;

/// The words before a tag's value: the size, the code, the tag, and its two lengths.
const HEADER: usize = 5;
/// A first row and a count, and eight rows.
const ROWS: usize = 10;

/// One cache line, so that cleaning it touches nothing else.
#[repr(align(64))]
struct Message([u32; 16]);

pub struct VideoCore {
    registers: u64,
    physical: Physical,
    /// The firmware may yet answer a request that has timed out, so this is not on the stack.
    message: Message,
}

fn tag_of(row: Row) -> u32 {
    match row {
        Row::Key => GET_PRIVATE_KEY,
        Row::Counter => GET_CUSTOMER_OTP,
    }
}

impl VideoCore {
    pub fn new(registers: u64, physical: Physical) -> Self {
        Self {
            registers,
            physical,
            message: Message([0; _]),
        }
    }

    pub fn read(&mut self, row: Row) -> Option<[u8; 32]> {
        let mut value = [0, 8, 0, 0, 0, 0, 0, 0, 0, 0];
        // A firmware that lacks the tag answers with nothing, which must not pass for blank fuses.
        let is_whole = self.call(tag_of(row), &mut value)? >= size_of::<[u32; ROWS]>();
        let [_, _, rows @ ..] = value;
        value.zeroize();
        is_whole.then_some(transmute!(rows))
    }

    pub fn burn(&mut self, row: Row, bits: &[u8; 32]) -> Option<()> {
        let mut value = [0, 8, 0, 0, 0, 0, 0, 0, 0, 0];
        value[2..].as_mut_bytes().copy_from_slice(bits);
        let burnt = self.call(tag_of(row) | SET, &mut value);
        value.zeroize();
        burnt.map(drop)
    }

    pub fn lock_key(&mut self) -> Option<()> {
        self.call(SET_CRYPTO_KEY_STATUS, &mut [DEVICE_KEY, READ_LOCKED])
            .map(drop)
    }

    pub fn try_spare(&mut self) -> Option<()> {
        self.call(SET_REBOOT_FLAGS, &mut [TRYBOOT])?;
        self.call(NOTIFY_REBOOT, &mut []).map(drop)
    }

    /// Sends one tag, leaves the answer in `value`, and returns that answer's length.
    fn call(&mut self, tag: u32, value: &mut [u32]) -> Option<usize> {
        const TIMEOUT: Duration = Duration::from_secs(5);
        let register = |offset| Register::at(self.registers + offset);
        let deadline = timer::now() + TIMEOUT;
        let wait_while = |queue, flag| {
            while register(queue).read() & flag != 0 {
                (timer::now() < deadline).then(hypervisor::relax)?;
            }
            Some(())
        };
        while register(ANSWERS).read() & EMPTY == 0 {
            register(ANSWER).read();
        }

        let words = &mut self.message.0;
        let length = size_of_val(value) as u32;
        words.fill(0);
        words[..HEADER].copy_from_slice(&[size_of::<Message>() as u32, 0, tag, length, 0]);
        words[HEADER..][..value.len()].copy_from_slice(value);
        let request = self.physical.of(&raw const *words) as u32 | UNCACHED | PROPERTY_CHANNEL;
        share_with_device(words);
        wait_while(REQUESTS, FULL)?;
        register(REQUEST).write(request);
        loop {
            wait_while(ANSWERS, EMPTY)?;
            if register(ANSWER).read() == request {
                break;
            }
        }
        share_with_device(words);
        value.copy_from_slice(&words[HEADER..][..value.len()]);
        let answered = (words[1] == SUCCESS).then_some((words[4] & !SUCCESS) as usize);
        words.zeroize();
        answered
    }
}
