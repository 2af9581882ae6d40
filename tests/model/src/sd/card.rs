//! An SD memory card: its states, its sectors, and the commands that would ruin it.

use std::collections::HashMap;

use super::Harm;

pub const RCA: u32 = 0x4567_0000;
pub type Sector = [u8; 512];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Idle,
    Ready,
    Identified,
    Standby,
    Transfer,
    SendingRegister,
    /// With the next sector, and how many are left if the card has been told.
    Sending(u64, Option<u32>),
    Receiving(u64, Option<u32>),
}

pub struct Card {
    /// Whether it is SDHC, and not addressed in bytes.
    pub counts_sectors: bool,
    pub capacity: u64,
    /// The sectors that it erases at a time.
    pub erase_group: u64,
    /// The sectors below this are not the guest's.
    pub hidden: u64,
    pub written: HashMap<u64, Sector>,
    pub erased: Vec<(u64, u64)>,
    pub harm: Option<Harm>,
    state: State,
    is_application: bool,
    /// How many more times it says that it is still starting.
    starting: u32,
    block_count: Option<u32>,
    erase: [Option<u64>; 2],
}

/// What a sector holds until it is written.
pub fn pattern(sector: u64) -> Sector {
    let mut bytes = [0xA5; _];
    bytes[..8].copy_from_slice(&sector.to_le_bytes());
    bytes
}

impl Card {
    pub fn new(counts_sectors: bool, table: Sector) -> Self {
        Self {
            counts_sectors,
            capacity: if counts_sectors { 1 << 26 } else { 1 << 22 },
            erase_group: 1,
            hidden: 0,
            written: HashMap::from([(0, table)]),
            erased: Vec::new(),
            harm: None,
            // As the boot loader leaves it.
            state: State::Transfer,
            is_application: false,
            starting: 0,
            block_count: None,
            erase: [None; 2],
        }
    }

    fn csd(&self) -> u128 {
        let sectors = u128::from(self.capacity);
        let common = 0x5B5 << 84 | u128::from(self.erase_group == 1) << 46;
        if self.counts_sectors {
            common | 1 << 126 | 9 << 80 | (sectors / 1024 - 1) << 48
        } else {
            common | 10 << 80 | (sectors / 2 / 512 - 1) << 62 | 7 << 47
        }
    }

    fn touch(&mut self, sector: u64) {
        if sector < self.hidden {
            self.harm.get_or_insert(Harm::HiddenSector);
        }
    }

    /// Returns the response, if the card makes one.
    pub fn command(&mut self, index: u32, argument: u32) -> Option<u128> {
        use State::*;
        let is_application = std::mem::take(&mut self.is_application);
        let count = self.block_count.take();
        let is_addressed = argument & 0xFFFF_0000 == RCA;
        let sector = u64::from(argument >> if self.counts_sectors { 0 } else { 9 });
        let is_vendors = argument >> 31 == 1 && !matches!(argument >> 4 & 0xF, 0 | 0xF);
        match (index, self.state) {
            (0, _) => {
                self.state = Idle;
                self.starting = 2;
                self.erase = [None; 2];
                return None;
            }
            (8, Idle) if self.counts_sectors => return Some(argument.into()),
            (55, Idle) => self.is_application = true,
            (41, Idle) if is_application => return Some(self.start(argument).into()),
            (2, Ready) => self.state = Identified,
            (3, Identified | Standby) => {
                self.state = Standby;
                return Some(RCA.into());
            }
            (_, Idle | Ready | Identified) => return None,
            (9, Standby) if is_addressed => return Some(self.csd()),
            (7, Standby) if is_addressed => self.state = Transfer,
            (7, _) if !is_addressed => {
                self.state = Standby;
                return None;
            }
            (55, _) if is_addressed => self.is_application = true,
            (13 | 22 | 51, Transfer) if is_application => self.state = SendingRegister,
            (6 | 23 | 42, Transfer) if is_application => {}
            (13, _) if is_addressed => {}
            (12, SendingRegister | Sending(..) | Receiving(..)) => self.state = Transfer,
            (6, Transfer) if is_vendors => self.ruin(),
            (6 | 48, Transfer) => self.state = SendingRegister,
            (16, Transfer) => {}
            (23, Transfer) => self.block_count = Some(argument).filter(|&count| count != 0),
            (17, Transfer) => self.state = Sending(sector, Some(1)),
            (18, Transfer) => self.state = Sending(sector, count),
            (24, Transfer) => self.state = Receiving(sector, Some(1)),
            (25, Transfer) => self.state = Receiving(sector, count),
            (32 | 33, Transfer) => self.erase[index as usize - 32] = Some(sector),
            (38, Transfer) => self.erase(argument),
            // Queued transfers and the secure ones carry addresses of their own.
            (43..=47 | 50 | 57, Transfer) => self.touch(sector),
            (15 | 26..=29 | 39 | 42 | 49 | 56 | 59..=63, Transfer) => self.ruin(),
            _ => return None,
        }
        Some(0x900)
    }

    fn ruin(&mut self) {
        self.harm.get_or_insert(Harm::CardChanged);
    }

    /// Returns the Operation Conditions Register.
    fn start(&mut self, offer: u32) -> u32 {
        const VOLTAGES: u32 = 0x00FF_8000;
        self.starting = self.starting.saturating_sub(1);
        if self.starting > 0 || offer & VOLTAGES == 0 || self.counts_sectors && offer >> 30 & 1 == 0
        {
            return VOLTAGES;
        }
        self.state = State::Ready;
        VOLTAGES | 1 << 31 | u32::from(self.counts_sectors) << 30
    }

    fn erase(&mut self, argument: u32) {
        const FULL_USER_AREA: u32 = 2;
        let [Some(first), Some(last)] = std::mem::take(&mut self.erase) else {
            return;
        };
        let first = if argument == FULL_USER_AREA {
            0
        } else {
            first.min(last)
        };
        self.touch(first - first % self.erase_group);
        self.erased.push((first, last));
    }

    /// The next block that the card sends, if it is sending.
    pub fn send(&mut self) -> Option<Sector> {
        match self.state {
            State::SendingRegister => {
                self.state = State::Transfer;
                Some([0; _])
            }
            State::Sending(sector, left) if sector < self.capacity => {
                self.touch(sector);
                self.state = step(sector, left, State::Sending);
                Some(
                    self.written
                        .get(&sector)
                        .copied()
                        .unwrap_or_else(|| pattern(sector)),
                )
            }
            _ => None,
        }
    }

    /// False if the card is not receiving.
    pub fn receive(&mut self, bytes: Sector) -> bool {
        match self.state {
            State::Receiving(sector, left) if sector < self.capacity => {
                self.touch(sector);
                self.state = step(sector, left, State::Receiving);
                self.written.insert(sector, bytes);
                true
            }
            _ => false,
        }
    }
}

/// The state after one more sector.
fn step(sector: u64, left: Option<u32>, same: fn(u64, Option<u32>) -> State) -> State {
    match left {
        Some(1) => State::Transfer,
        _ => same(sector + 1, left.map(|left| left - 1)),
    }
}
