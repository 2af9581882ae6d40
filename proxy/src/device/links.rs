//! Which connection speaks for each monitor, and what a second one or a new boot means.
//!
//! A monitor has one session at a time, so a new connection should mean that the old one is dead.
//! The old one is challenged once more. If it answers, the key is in two places.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bartizan_abi::wire::Introduction;
use bartizan_proxy_api::Kind;
use tokio::sync::Notify;

use super::persistent::Boot;
use super::{Device, QuarantineReason};
use crate::config::NewBoot;
use crate::gate::State;

/// The longest that an old connection gets to answer.
const PROBATION: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub struct LinkId(u64);

/// What a connection is to its device.
#[derive(Clone, Copy, PartialEq)]
pub enum LinkRole {
    /// It speaks for its monitor.
    Current,
    /// Another came at the first instant. This one ends at the second.
    Suspect(Instant, Instant),
    /// It leads to another boot, and waits for the suspect's fate.
    Queued,
    /// It is to end.
    Gone,
}

pub struct Link {
    id: LinkId,
    from: Introduction,
    /// When the proxy answered its greeting. A monitor's sessions are in this order, however late
    /// their handshakes end.
    greeted: Instant,
    role: LinkRole,
    wake: Arc<Notify>,
}

impl Device {
    /// Adds an authenticated connection, which is woken whenever it has to look again.
    pub fn connect(
        &mut self,
        from: Introduction,
        greeted: Instant,
        wake: Arc<Notify>,
        now: Instant,
    ) -> LinkId {
        self.wake_links();
        let id = LinkId(u64::from_ne_bytes(crate::base::random()));
        let suspect = LinkRole::Suspect(now, now + PROBATION.min(self.settings.timing.timeout));
        let mut rivals = Vec::from_iter(
            self.links
                .extract_if(.., |link| link.from.index == from.index),
        );
        let is_late = rivals.iter().any(|rival| rival.greeted > greeted);
        // A late one is the only suspect. Otherwise the last one that spoke for the monitor is.
        if is_late {
            rivals.retain(|rival| !matches!(rival.role, LinkRole::Suspect(..)));
        } else {
            rivals.retain(|rival| rival.role != LinkRole::Queued);
            rivals.sort_by_key(|rival| rival.greeted);
            rivals.drain(..rivals.len().saturating_sub(1));
            for rival in &mut rivals {
                if rival.role == LinkRole::Current {
                    rival.role = suspect;
                }
            }
        }
        let must_wait = rivals.iter().any(|rival| rival.from.boot != from.boot);
        self.links.extend(rivals);
        let role = if is_late { suspect } else { LinkRole::Queued };
        self.links.push(Link {
            id,
            from,
            greeted,
            role,
            wake,
        });
        if !is_late && !must_wait {
            self.promote(self.links.len() - 1);
        }
        id
    }

    pub fn disconnect(&mut self, id: LinkId) {
        let Some(place) = self.links.iter().position(|link| link.id == id) else {
            return;
        };
        let index = self.links.remove(place).from.index;
        let waits = |link: &Link| link.from.index == index && link.role == LinkRole::Queued;
        if let Some(next) = self.links.iter().position(waits) {
            self.promote(next);
            self.wake_links();
        }
    }

    /// Ends every connection.
    pub fn disconnect_all(&mut self) {
        self.wake_links();
        self.links.clear();
    }

    pub fn role(&self, id: LinkId, now: Instant) -> LinkRole {
        match self
            .links
            .iter()
            .find(|link| link.id == id)
            .map(|link| link.role)
        {
            Some(LinkRole::Suspect(_, end)) if end <= now => LinkRole::Gone,
            role => role.unwrap_or(LinkRole::Gone),
        }
    }

    pub fn wake_links(&self) {
        for link in &self.links {
            link.wake.notify_one();
        }
    }

    pub(super) fn is_connected(&self, monitor: u8) -> bool {
        self.links
            .iter()
            .any(|link| link.from.index == monitor && link.role == LinkRole::Current)
    }

    /// Makes a link the one that speaks for its monitor.
    fn promote(&mut self, place: usize) {
        self.links[place].role = LinkRole::Current;
        let from = self.links[place].from;
        self.protocols.reconnected(from.index);
        self.gate.excuse(&from);
        if self.persistent.boots[usize::from(from.index)].id != from.boot {
            self.notice_new_boot(from);
        }
    }

    /// Whether a boot is admitted even if nothing accounts for those before it.
    pub(super) fn excuses_new_boots(&self) -> bool {
        self.settings.new_boot == NewBoot::Admit || self.held_until.is_some()
    }

    /// Records a monitor's new boot ID, and quarantines the device if the last boot ended without a
    /// shutdown notice and its card cannot account for it. Cutting the power would otherwise erase a
    /// finding.
    fn notice_new_boot(&mut self, from: Introduction) {
        let index = usize::from(from.index);
        let last = self.persistent.boots[index];
        let keeps_backlog = from.has(Introduction::KEEPS_BACKLOG);
        self.persistent_mut().boots[index] = Boot {
            id: from.boot,
            keeps_backlog,
            owes_backlog: keeps_backlog,
            ..Boot::default()
        };
        self.last_replies[usize::from(from.count)..].fill(None);
        if index == 0 {
            self.persistent.pardoned = 0;
            self.persistent.searched = 0;
            self.persistent.lists.forget_closed();
            self.announced_omissions = None;
            self.protocols.attestations.start_afresh();
        }
        // What the last boot said does not vouch for this one.
        let was_admitted = matches!(self.gate.state(), State::Admitted(_));
        self.gate.forget(&from);
        // A trial falls back by a reset. Its verdict is on the card, and its release is gone.
        let was_cut = (last.owes_shutdown_notice && !last.is_trial) || last.follows_cut;
        let is_accounted = last.keeps_backlog && from.has(Introduction::IS_ACCOUNTED);
        let news = "a new boot followed no clean shutdown";
        match self.settings.new_boot {
            _ if !was_cut => {}
            _ if self.excuses_new_boots() => self.record(Kind::Notice, news),
            // A finding that the card holds is in the monitor's first report.
            NewBoot::Verify if is_accounted => {
                self.persistent.boots[index].follows_cut = true;
                self.record(
                    Kind::Notice,
                    format_args!("{news}, so its card has to account for the last"),
                );
            }
            _ => return self.quarantine_for(&QuarantineReason::UncleanBoot),
        }
        if was_admitted {
            self.announce();
        }
    }
}
