//! The safe levels of the PL061's pins. One domain has the whole controller mapped.

use bartizan_abi::image::Wiring;
use bartizan_hypervisor::platform::SharedDevices;

use crate::GPIO;

/// The address selects the pins, and this one selects all eight.
const GPIODATA: usize = 0x3FC;
const GPIODIR: usize = 0x400;
const GPIOIE: usize = 0x410;
const GPIOIC: usize = 0x41C;
const PINS: usize = 8;

/// The machine's pins.
pub struct Pl061;

impl SharedDevices for Pl061 {
    fn reset(owner: &Wiring) {
        if owner.pins == 0 {
            return;
        }
        let outputs = (0..PINS).filter(|&pin| owner.functions[pin] == Wiring::OUTPUT);
        GPIO.write(GPIOIE, 0);
        // A level takes effect only on a pin that is an output, before or after.
        GPIO.write(GPIODATA, owner.high);
        GPIO.write(GPIODIR, outputs.fold(0, |all, pin| all | 1 << pin));
        GPIO.write(GPIODATA, owner.high);
        GPIO.write(GPIOIC, (1 << PINS) - 1);
    }
}
