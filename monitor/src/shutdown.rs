//! A clean shutdown. The proxy hears of it only after a last check, and the agent is answered only
//! once the proxy has stored it. So cutting the power cannot pass for one.

use crate::Instant;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Staying,
    /// It waits for a check that begins no sooner than this.
    Checking(Instant),
    /// The monitor vouches no more for this boot.
    Left {
        /// The proxy has been told, in this session.
        told: bool,
    },
}

/// How far one boot's shutdown has come.
#[derive(Default)]
pub struct Farewell {
    stage: Stage,
    /// The tag of an agent that waits.
    asker: Option<u32>,
    /// The proxy has stored it.
    heard: bool,
}

impl Farewell {
    pub fn begin(&mut self, tag: u32, now: Instant) {
        self.asker = Some(tag);
        if self.stage == Stage::Staying {
            self.stage = Stage::Checking(now);
        }
    }

    /// Notes that there is nothing more to check: one that `began` then has ended, or none can.
    pub fn checked(&mut self, began: Instant) {
        if matches!(self.stage, Stage::Checking(since) if since <= began) {
            self.stage = Stage::Left { told: false };
        }
    }

    /// Whether a check has to begin.
    pub fn needs_check(&self) -> bool {
        matches!(self.stage, Stage::Checking(_))
    }

    pub fn has_left(&self) -> bool {
        matches!(self.stage, Stage::Left { .. })
    }

    /// Whether an agent waits for its answer.
    pub fn is_awaited(&self) -> bool {
        self.asker.is_some()
    }

    /// Whether to tell the proxy now.
    pub fn take_news(&mut self) -> bool {
        let is_due = self.stage == Stage::Left { told: false };
        if is_due {
            self.stage = Stage::Left { told: true };
        }
        is_due
    }

    /// A new session has not been told.
    pub fn reconnected(&mut self) {
        if self.has_left() {
            self.stage = Stage::Left { told: false };
        }
    }

    pub fn dismiss(&mut self) {
        self.heard = self.has_left();
    }

    /// The agent's answer, if the proxy has heard or it is `hopeless` to wait for that.
    pub fn take_answer(&mut self, hopeless: bool) -> Option<(u32, bool)> {
        let is_due = self.has_left() && (self.heard || hopeless);
        Some((self.asker.take_if(|_| is_due)?, self.heard))
    }
}
