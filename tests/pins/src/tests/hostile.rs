//! One owner makes random accesses, while the other has its devices at work.

use bartizan_filters::shared::INTERRUPTS_PER_SAMPLE;

use super::*;
use crate::port::{Kind, Port};

const RUNS: u64 = 40;
const STEPS: usize = 600;

struct Random(u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = (self.0.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        (self.0 >> 32) as u32
    }

    fn below(&mut self, limit: usize) -> usize {
        self.next() as usize % limit
    }

    /// An access to a device of `owner`. Most are near to one that the filter would allow.
    fn access(&mut self, owner: &Wiring) -> (usize, Option<u32>) {
        let (port, _) = PORTS[self.below(PORTS.len())];
        let offset = match self.below(8) {
            0 => self.below(0x80) * 4,
            1 => GPIO_PUP_PDN_CNTRL + self.below(4) * 4,
            2 => self.below(6) * 4,
            3..6 if owner.devices & 1 << device_at(port) != 0 => {
                port + [self.below(0x80), self.below(19), 0][self.below(3)] * 4
            }
            _ => GPSET + self.below(10) * 12 + self.below(8) / 7 * 4,
        };
        let value = match self.below(6) {
            0 => return (offset, None),
            1 => self.next(),
            2 => self.next() & owner.pins,
            3 => (self.next() % 8) << (self.below(10) * 3),
            4 => 1 << self.below(32),
            _ => 0,
        };
        (offset, Some(value))
    }
}

/// All that the chip holds for the pins and ports that `hostile` lacks.
fn others_state(chip: &Chip, hostile: &Wiring) -> (Vec<[u32; 2]>, [u64; 8], Vec<Port>) {
    let gpio = &chip.gpio;
    let foreign = !u64::from(hostile.pins);
    let pins = (0..58).filter(|pin| foreign >> pin & 1 != 0);
    let mut bits = [gpio.latch; 8];
    bits[1] = gpio.events;
    bits[2..].copy_from_slice(&gpio.detectors);
    let ports = PORTS.iter().zip(&chip.ports);
    let ports = ports.filter(|((start, _), _)| hostile.devices & 1 << device_at(*start) == 0);
    (
        pins.map(|pin| [gpio.function(pin), gpio.pull(pin)])
            .collect(),
        bits.map(|bits| bits & foreign),
        ports.map(|(_, port)| port.clone()).collect(),
    )
}

/// A rig in which `victim` has done whatever `seed` says, and has had edges on its pins.
fn at_work(victim: &Wiring, seed: u64) -> Rig {
    let mut rig = Rig::new();
    let mut random = Random(seed);
    for _ in 0..200 {
        let (offset, stored) = random.access(victim);
        let _ = access(&rig.filter, &mut rig.chip, victim, offset, stored);
        let pin = random.below(28);
        if victim.pins >> pin & 1 != 0 {
            rig.chip.gpio.apply(pin, random.below(2) == 0);
        }
    }
    rig
}

/// What an owner sees in each register of the pins.
fn view(rig: &mut Rig, owner: &Wiring) -> Vec<Result<Option<u32>, Refusal>> {
    let read = |word: usize| access(&rig.filter, &mut rig.chip, owner, 4 * word, None);
    (0..0x40).map(read).collect()
}

#[test]
fn no_sequence_of_accesses_changes_or_reveals_what_is_anothers() {
    for seed in 0..RUNS {
        let [hostile, victim] = [[linux(), rtos()], [rtos(), linux()]][seed as usize % 2];
        // The victim does something else in each, so whatever the hostile owner reads must agree.
        let mut rigs = [seed + RUNS, seed + 2 * RUNS].map(|seed| at_work(&victim, seed));
        let before = others_state(&rigs[0].chip, &hostile);
        let seen = view(&mut rigs[0], &victim);
        let mut random = Random(seed);
        let mut allowed = 0;
        for step in 0..STEPS {
            let (offset, stored) = random.access(&hostile);
            let was = rigs[0].chip.clone();
            let make = |rig: &mut Rig| access(&rig.filter, &mut rig.chip, &hostile, offset, stored);
            let [one, other] = rigs.each_mut().map(make);
            let at = format!("seed {seed}, step {step}: {offset:#x}, {stored:x?}");
            assert_eq!(one, other, "{at}");
            assert!(one.is_ok() || rigs[0].chip == was, "{at}");
            allowed += usize::from(one.is_ok());
            if step % 100 == 99 {
                for rig in &mut rigs {
                    rig.filter.reset(&mut rig.chip, &hostile);
                }
            }

            let chip = &rigs[0].chip;
            assert_eq!(others_state(chip, &hostile), before, "{at}");
            assert_eq!(chip.strays, 0, "{at}");
            for pin in (0..28).filter(|pin| hostile.pins >> pin & 1 != 0) {
                let function = chip.gpio.function(pin) as u8;
                assert!(function <= 1 || function == hostile.functions[pin], "{at}");
            }
        }
        assert_eq!(view(&mut rigs[0], &victim), seen, "seed {seed}");
        assert!(allowed > STEPS / 3, "only {allowed} got through");
    }
}

#[test]
fn nothing_that_a_polled_owner_does_reaches_the_holder_or_takes_more_of_its_core() {
    let mut wasted_in_all = 0;
    for seed in 0..RUNS {
        let mut rig = Rig::new();
        let mut random = Random(seed);
        rig.write(&rtos(), GPREN, 1 << 22);
        let mut wasted = 0;
        for step in 0..STEPS {
            let (offset, stored) = random.access(&linux());
            let _ = access(&rig.filter, &mut rig.chip, &linux(), offset, stored);
            let pin = random.below(28);
            if linux().pins >> pin & 1 != 0 {
                rig.pulse(pin);
            }
            let is_own = random.below(10) == 0;
            if is_own {
                rig.pulse(22);
            }

            let at = format!("seed {seed}, step {step}");
            let (more, is_interrupted) = rig.take_interrupts();
            assert_eq!(is_interrupted, is_own, "{at}");
            assert_eq!(rig.read(&rtos(), GPEDS), u32::from(is_own) << 22, "{at}");
            rig.write(&rtos(), GPEDS, 1 << 22);
            assert!(rig.chip.lines().iter().all(|(_, is_high)| !is_high), "{at}");
            wasted += more;
            assert!(wasted <= INTERRUPTS_PER_SAMPLE, "{at}");
            if step % 50 == 49 {
                rig.sample();
                wasted_in_all += std::mem::take(&mut wasted);
            }
        }
    }
    assert!(wasted_in_all > 100, "Linux's pins were seldom armed");
}

#[test]
fn a_polled_port_behaves_as_it_would_with_a_line_of_its_own() {
    let mut raised = [0; 3];
    for seed in 0..RUNS {
        let mut rig = Rig::new();
        let mut alone = rig.chip.clone();
        let mut random = Random(seed);
        for step in 0..STEPS {
            let (offset, stored) = random.access(&linux());
            let Some(index) = PORTS
                .iter()
                .position(|(start, _)| *start == offset & !0x1FF)
            else {
                continue;
            };
            let at = format!("seed {seed}, step {step}: {offset:#x}, {stored:x?}");
            let expected = alone.ports[index].access(PORTS[index].1, offset & 0x1FF, stored);
            let outcome = access(&rig.filter, &mut rig.chip, &linux(), offset, stored);
            assert_eq!(outcome.is_ok(), expected.is_some(), "{at}");
            assert!(
                stored.is_some() || outcome.unwrap_or(None) == expected,
                "{at}"
            );

            // The causes that the far end of a bus decides.
            let cause = match PORTS[index].1 {
                Kind::Uart => 0,
                Kind::I2c => random.next() & 0b1100,
                Kind::Spi => random.next() & 1 << 19,
            };
            for chip in [&mut alone, &mut rig.chip] {
                chip.ports[index].status ^= cause;
            }
            let high = alone.lines().into_iter().filter(|(_, is_high)| *is_high);
            let high = Vec::from_iter(high.map(|(intid, _)| intid));
            assert_eq!(rig.polled_lines(), high, "{at}");
            for (count, intid) in raised.iter_mut().zip([153, 149, 150]) {
                *count += u32::from(high.contains(&intid));
            }
        }
    }
    assert!(raised.iter().all(|&count| count > 50), "{raised:?}");
}
