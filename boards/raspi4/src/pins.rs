//! The console's pins. Those of domains are [shared](crate::shared).

use crate::GPIO;

/// Three bits for each pin, ten pins to a word.
const FUNCTIONS: usize = 0x00;
const INPUT: u32 = 0b000;
const ALT0: u32 = 0b100;
const ALT3: u32 = 0b111;

/// Two bits for each pin, sixteen pins to a word.
const PULLS: usize = 0xE4;
const NO_PULL: u32 = 0b00;
const PULL_UP: u32 = 0b01;

const TRANSMIT: usize = 14;
const RECEIVE: usize = 15;
/// In ALT3 these join the same UART to the Bluetooth chip.
const BLUETOOTH: [usize; 4] = [30, 31, 32, 33];

/// Moves the first PL011 to the header, wherever the firmware left it.
pub fn connect_console() {
    for field in BLUETOOTH.map(Field::function) {
        if field.read() == ALT3 {
            field.write(INPUT);
        }
    }
    // With nothing plugged in, a floating input would type at random.
    for (pin, pull) in [(TRANSMIT, NO_PULL), (RECEIVE, PULL_UP)] {
        Field::pull(pin).write(pull);
        Field::function(pin).write(ALT0);
    }
}

/// One pin's bits in a register.
struct Field {
    register: usize,
    shift: usize,
    mask: u32,
}

impl Field {
    fn function(pin: usize) -> Self {
        Self {
            register: FUNCTIONS + pin / 10 * 4,
            shift: pin % 10 * 3,
            mask: 0b111,
        }
    }

    fn pull(pin: usize) -> Self {
        Self {
            register: PULLS + pin / 16 * 4,
            shift: pin % 16 * 2,
            mask: 0b11,
        }
    }

    fn read(&self) -> u32 {
        GPIO.read(self.register) >> self.shift & self.mask
    }

    fn write(&self, value: u32) {
        let others = GPIO.read(self.register) & !(self.mask << self.shift);
        GPIO.write(self.register, others | value << self.shift);
    }
}
