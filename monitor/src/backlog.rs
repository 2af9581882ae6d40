//! When the measurement list is copied to a release's card. `bartizan-update` has the
//! [format and the reason](bartizan_update::backlog).

use core::mem;
use core::time::Duration;

use bartizan_abi::update::Outcome;
use bartizan_update::backlog::{MAX_BATCH, OnCard};

use crate::release::machine;
use crate::{Instant, Platform};

/// How often the list is copied, if it has grown. A power cut loses the entries since. A shorter time
/// would wear the card for each of the programs that start together.
const PERIOD: Duration = Duration::from_secs(1);
/// How long a copy may take before the card says that it is behind. A cut then needs an operator, so
/// this leaves time for the programs of a busy second. With [`PERIOD`] and the wait for one claim, it
/// has to fit in [`POWER_OFF_DELAY`](bartizan_abi::board::POWER_OFF_DELAY).
const GRACE: Duration = Duration::from_millis(500);
/// How long a reset waits for the card to catch up. Nothing is checked meanwhile.
const RESET_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Copier {
    /// When the next copy begins, or when the one in hand should have.
    due: Instant,
    is_failing: bool,
    awaits_card: bool,
}

impl Copier {
    pub fn new(now: Instant) -> Self {
        Self {
            due: now,
            is_failing: false,
            awaits_card: false,
        }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// Whether Linux has kept it from the card.
    pub fn awaits_card(&self) -> bool {
        self.awaits_card
    }

    /// Stores one batch, if that is due.
    pub fn tend(&mut self, backlog: &mut OnCard<'_>, platform: &mut impl Platform) {
        let now = platform.now();
        if now < self.due {
            return;
        }
        let stored = store(backlog, self.due + GRACE <= now, platform);
        self.awaits_card = stored == Err(Outcome::BUSY);
        match stored {
            Err(Outcome::BUSY) => return,
            Err(error) if !mem::replace(&mut self.is_failing, true) => {
                platform.log(format_args!("cannot store the measurements: {error}"));
            }
            Err(_) => {}
            Ok(_) => self.is_failing = false,
        }
        if stored != Ok(true) {
            self.due = platform.now() + PERIOD;
        }
    }

    /// Stores all that is left before a reset, or else that there is a gap.
    pub fn finish(&mut self, backlog: &mut OnCard<'_>, platform: &mut impl Platform) {
        let began = platform.now();
        self.due = self.due.min(began);
        while self.due <= began {
            let is_last = began + RESET_TIMEOUT <= platform.now();
            self.tend(backlog, platform);
            if is_last && !self.awaits_card {
                return;
            }
        }
    }
}

/// Stores at most one batch, and returns whether the list has more.
fn store(
    backlog: &mut OnCard<'_>,
    is_late: bool,
    platform: &mut impl Platform,
) -> Result<bool, Outcome> {
    let list = &mut [0; MAX_BATCH];
    let length = backlog.wanted().map_or(Some(0), |wanted| {
        let state = platform.read_state().filter(|state| state.lost == 0)?;
        if state.bytes <= wanted {
            return Some(0);
        }
        platform.read_list(wanted, list)
    });
    let list = length.map(|length| &list[..length]);
    backlog.store(list, is_late, machine(platform))
}
