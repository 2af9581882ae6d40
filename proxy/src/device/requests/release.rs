//! Carries an operator's release to each monitor, which then clears its verdict.
//!
//! No monitor hears of a release until it is stored, and it stays stored until all have confirmed
//! it. A monitor acts on each release's ID once, so it is safe to send one again.

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::wire::Introduction;
use bartizan_proxy_api::Kind;

use crate::device::{Device, QuarantineReason};

#[derive(Debug, thiserror::Error)]
#[error("the response to a release neither confirms nor denies it")]
pub struct NotReleased;

/// A release, as one monitor is told it.
#[derive(Clone, Copy)]
pub struct Request {
    id: u64,
    restart: bool,
}

impl Request {
    pub fn message(self) -> ManagementRequest {
        let Self { id, restart } = self;
        ManagementRequest::Release { id, restart }
    }
}

/// What a release has for a monitor.
pub enum Next {
    Nothing,
    /// No other request may go first.
    WaitForJournal,
    Send(Request),
}

impl Device {
    pub(super) fn next_in_release(&mut self, monitor: u8) -> Next {
        let Some(release) = self.persistent.release else {
            return Next::Nothing;
        };
        // The first monitor goes first, since it is the one that restarts Linux.
        let is_its_turn = monitor == 0 || release.has_reached(0);
        if !self.is_recorded || release.has_reached(monitor) || !is_its_turn {
            return Next::Nothing;
        }
        // A power cut must not hide what the monitor finds after the release.
        let index = usize::from(monitor);
        if !self.persistent.boots[index].owes_shutdown_notice {
            self.persistent_mut().boots[index].owes_shutdown_notice = true;
            return Next::WaitForJournal;
        }
        Next::Send(Request {
            id: release.id,
            restart: release.restart && monitor == 0,
        })
    }

    pub(super) fn continue_release(
        &mut self,
        from: Introduction,
        request: Request,
        response: ManagementResponse<'_>,
    ) -> Result<(), NotReleased> {
        // A quarantine or a later release may have taken its place.
        let current = self.persistent.release;
        let Some(mut release) = current.filter(|release| release.id == request.id) else {
            return Ok(());
        };
        let entries = match response {
            ManagementResponse::Released(entries) => entries,
            ManagementResponse::Denied(_) => {
                self.quarantine_for(&QuarantineReason::ReleaseRefused);
                return Ok(());
            }
            _ => return Err(NotReleased),
        };

        release.reached |= 1 << from.index;
        let is_done = (0..from.count).all(|monitor| release.has_reached(monitor));
        let persistent = self.persistent_mut();
        persistent.release = (!is_done).then_some(release);
        if request.restart {
            persistent.pardoned = entries;
        }
        if is_done {
            self.record(Kind::Operator, "the device has cleared its verdict");
        }
        self.wake_links();
        Ok(())
    }
}
