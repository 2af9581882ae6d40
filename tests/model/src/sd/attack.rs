//! A hostile guest, whose accesses are chosen by any bytes.
//!
//! Most of its steps are nearly right, since pure noise would never get the card to listen.

use super::Harm;
use super::card::RCA;
use super::controller::{BANKS, CODE, Chip};
use super::driver::*;
use super::rig::{self, Lapse, Rig, SECTORS, START};

/// Runs the guest that `input` describes against the filter, and returns the harm that it did.
pub fn run(input: &[u8]) -> Option<Harm> {
    run_with(input, None)
}

pub(super) fn run_with(input: &[u8], lapse: Option<Lapse>) -> Option<Harm> {
    let mut input = Input(input);
    let chip = input.pick(&[Chip::B0, Chip::C0]);
    let mut card = rig::usual_card(input.pick(&[true, false]));
    if !card.counts_sectors {
        card.erase_group = input.pick(&[1, 1, 1, 127]);
    }
    let has_dma = input.below(8) != 0;
    let mut rig = Rig::new(chip, card, has_dma, lapse);
    rig.start_card();
    while !input.0.is_empty() && rig.controller.harm().is_none() {
        step(&mut rig, &mut input);
    }
    // Whatever it has set going runs to its end.
    rig.wait(20_000);
    rig.controller.harm()
}

fn step(rig: &mut Rig, input: &mut Input) {
    if input.below(32) == 1 {
        let by_force = input.below(4) == 0;
        let bytes = vec![0xA5; input.pick(&[512, 1024])];
        // Whether the monitor gets its way is no matter here.
        _ = rig.borrow(by_force, 1 << 11, &bytes, |rig| act(rig, input));
    }
    act(rig, input);
}

fn act(rig: &mut Rig, input: &mut Input) {
    match input.below(20) {
        0..=4 => transfer(rig, input),
        5 | 6 => {
            let index = input.below(64);
            let index = input.pick(&[index, index, 6, 12, 13, 23, 55]);
            let any = input.word();
            let flags = input.pick(&[R1, R1, R1B, 0, WITH_DATA | READ, any & 0xFF_FFFF]);
            rig.write(
                0x08,
                input.pick(&[0, 2, RCA, 0x80FF_FFF1, 0x80FF_FFEF, any]),
            );
            rig.write(0x0C, index << 24 | flags);
        }
        7 => {
            rig.command(32, R1, input.sector());
            rig.command(33, R1, input.sector());
            rig.command(38, R1B, input.below(3));
        }
        8..=10 => rig.wait(input.pick(&[1, 130, 150, 200, 1000, 20_000])),
        11 | 12 => {
            rig.read(0x30);
            let next = (rig.read(0x00) & !(BOUNDARY - 1)).wrapping_add(BOUNDARY);
            let any = input.address();
            rig.write(0x00, input.pick(&[next, next, any]));
        }
        13 => {
            let is_read = input.pick(&[true, false]);
            for _ in 0..input.pick(&[1, 128, 129]) {
                if is_read {
                    rig.read(0x20);
                } else {
                    rig.write(0x20, 0x5A5A_5A5A);
                }
            }
        }
        14 => {
            rig.reset(input.pick(&[2, 4, 6]));
            rig.command(12, R1B, 0);
        }
        15 => rig.set_divider(input.pick(&[0, 1, 1, 250, 1023])),
        16 => {
            let offset = input.pick(&[0x28, 0x28, 0x2C, 0x34, 0x3C]);
            let value = rig.read(offset) ^ 1 << input.below(32);
            rig.write(offset, value);
        }
        17 => rig.write(input.offset(), input.word()),
        18 => drop(rig.read(input.offset())),
        _ => drop(rig.start_card()),
    }
}

fn transfer(rig: &mut Rig, input: &mut Input) {
    let index = input.pick(&[17, 18, 18, 18, 24, 25, 25]);
    let mut mode = input.pick(&[DMA, DMA, DMA, 0]) | input.pick(&[AUTO_CMD12, AUTO_CMD12, 8, 0]);
    mode |= if index < 24 { READ } else { 0 }
        | if matches!(index, 18 | 25) {
            MULTIPLE
        } else {
            0
        };
    let count = input.pick(&[0, 1, 2, 2, 8, 16, 16, 1024, 1025]);
    let mut block = count << 16 | SECTOR_BLOCKS;
    let mut command = index << 24 | WITH_DATA | mode;
    match input.below(8) {
        0 => block ^= 1 << input.below(32),
        1 => command ^= 1 << input.below(32),
        _ => {}
    }
    // Half of the buffers end at an edge, where the least overrun shows.
    let length = input.pick(&[0, count * 512]);
    rig.write(0x00, input.address().wrapping_sub(length));
    rig.write(0x04, block);
    rig.write(0x08, input.sector());
    rig.write(0x0C, command);
}

/// Once it is used up, it gives zeros.
struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: u32) -> u32 {
        u32::from(self.byte()) % limit
    }

    fn word(&mut self) -> u32 {
        u32::from_le_bytes([(); 4].map(|()| self.byte()))
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }

    fn offset(&mut self) -> usize {
        let limit = self.pick(&[0x60, 0x60, 0x100, 0x1000]);
        (self.word() as usize % limit) & !3
    }

    fn sector(&mut self) -> u32 {
        let any = self.word();
        // The last two come to the card's first sector if a sum or a product wraps round.
        let wrapping = [START.wrapping_neg(), (1 << 23) - START];
        self.pick(&[
            0,
            0,
            1,
            any % SECTORS,
            any % SECTORS,
            SECTORS - 1,
            SECTORS,
            any,
            wrapping[0],
            wrapping[1],
        ])
    }

    fn address(&mut self) -> u32 {
        let [low, high] = BANKS;
        let edges = [
            low.start,
            low.end(),
            low.end(),
            CODE.start,
            CODE.end(),
            high.start,
            1 << 30,
            high.end(),
        ];
        let edge = self.pick(&edges) as u32;
        let any = self.word();
        let near = [
            0,
            0,
            0,
            0,
            4,
            -4,
            -512,
            -4096,
            -(BOUNDARY as i32),
            any as i32,
        ];
        edge.wrapping_add_signed(self.pick(&near))
    }
}
