//! The shutdown notice, by which the proxy tells a clean shutdown from a cut in the power.
//!
//! 1. The agent says that Linux is shutting down.
//! 2. The payload makes one last check, which begins after that.
//! 3. If the check finds nothing, the runtime sends the proxy the notice, and vouches no more for
//!    this boot.
//! 4. The proxy stores the notice, and says so. Only then does the runtime respond to the agent.
//!
//! So tampering followed by a shutdown is still found, and a cut in the power cannot pass for a
//! shutdown. The agent is hostile, and may send its message at any time and any number of times.

use crate::Instant;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Running,
    /// The notice waits for a check that begins no sooner than this.
    Checking(Instant),
    /// The last check is over, and the monitor vouches no more for this boot.
    Checked {
        /// The notice has been sent in this session.
        is_sent: bool,
    },
}

/// How far one boot's shutdown has come.
#[derive(Default)]
pub struct Shutdown {
    stage: Stage,
    /// The tag of an agent that waits.
    agent_tag: Option<u32>,
    /// The proxy has stored the notice.
    is_stored: bool,
}

impl Shutdown {
    /// Takes up the agent's request. A repeat changes only the tag that the response will have.
    pub fn begin(&mut self, tag: u32, now: Instant) {
        self.agent_tag = Some(tag);
        if self.stage == Stage::Running {
            self.stage = Stage::Checking(now);
        }
    }

    /// Notes that there is nothing more to check: one that `began` then has ended, or none can.
    pub fn checked(&mut self, began: Instant) {
        if matches!(self.stage, Stage::Checking(since) if since <= began) {
            self.stage = Stage::Checked { is_sent: false };
        }
    }

    /// Whether a check has to begin.
    pub fn needs_check(&self) -> bool {
        matches!(self.stage, Stage::Checking(_))
    }

    /// Whether the last check is over.
    pub fn is_checked(&self) -> bool {
        matches!(self.stage, Stage::Checked { .. })
    }

    /// Whether an agent waits for its response.
    pub fn is_awaited(&self) -> bool {
        self.agent_tag.is_some()
    }

    /// Whether to send the notice now. True once in each session.
    pub fn take_notice_due(&mut self) -> bool {
        let is_due = self.stage == Stage::Checked { is_sent: false };
        if is_due {
            self.stage = Stage::Checked { is_sent: true };
        }
        is_due
    }

    /// Has the notice sent again, since the last session may have lost it.
    pub fn reconnected(&mut self) {
        if self.is_checked() {
            self.stage = Stage::Checked { is_sent: false };
        }
    }

    /// Notes the proxy's word that it has stored the notice.
    pub fn stored_by_proxy(&mut self) {
        self.is_stored = self.is_checked();
    }

    /// The agent's tag, and whether the proxy has stored the notice. It is due once the proxy has, or
    /// as soon as the last check is over if the runtime `cannot_notify` the proxy.
    pub fn take_response(&mut self, cannot_notify: bool) -> Option<(u32, bool)> {
        let is_due = self.is_checked() && (self.is_stored || cannot_notify);
        Some((self.agent_tag.take_if(|_| is_due)?, self.is_stored))
    }
}
