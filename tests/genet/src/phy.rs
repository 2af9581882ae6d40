//! The Model B's PHY, a BCM54213PE, with a gigabit link that is always up.

const ADDRESS: u32 = 1;
const START_BUSY: u32 = 1 << 29;
const READ_FAIL: u32 = 1 << 28;
const READ: u32 = 2 << 26;

/// In BMCR: a reset and a new negotiation, both of which are over at once.
const SELF_CLEARING: u16 = 1 << 15 | 1 << 9;

pub struct Phy([u16; 32]);

impl Phy {
    pub const fn new() -> Self {
        Self([0; 32])
    }

    /// What `UMAC_MDIO_CMD` holds after `command` is written to it, if that starts a transfer.
    pub fn transfer(&mut self, command: u32) -> Option<u32> {
        if command & START_BUSY == 0 {
            return None;
        }
        let register = (command >> 16 & 0x1F) as usize;
        let result = match (command >> 21 & 0x1F, command & READ != 0) {
            (ADDRESS, true) => self.read(register).into(),
            (ADDRESS, false) => {
                self.0[register] = command as u16;
                0
            }
            _ => READ_FAIL | 0xFFFF,
        };
        Some(command & 0x0FFF_0000 | result)
    }

    fn read(&self, register: usize) -> u16 {
        match register {
            0 => self.0[0] & !SELF_CLEARING,
            1 => 0x796D,  // BMSR: the link is up, and negotiated
            2 => 0x600D,  // who made it
            3 => 0x84A2,  // and what it is
            5 => 0xC5E1,  // the other end has every speed up to 100 Mb/s
            10 => 0x3800, // and 1 Gb/s
            14 => 0,      // it has no further devices
            15 => 0x3000, // this end has 1 Gb/s too
            _ => self.0[register],
        }
    }
}
