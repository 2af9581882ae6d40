//! What an operator can do to a device. Each is recorded with its reason.
//!
//! The caller has checked the operator's token. Nothing here opens a gate by itself: the change has
//! to be stored first.

use std::time::{Duration, Instant};

use bartizan_proxy_api::{Kind, Moment};

use super::persistent::Release;
use super::{Device, QuarantineReason};

/// The longest maintenance window.
pub const MAX_WINDOW: Duration = Duration::from_secs(24 * 60 * 60);

impl Device {
    /// Names who has caused the events that the journal has yet to be given.
    pub fn attribute(&mut self, by: &str) {
        for event in &mut self.events {
            event.by = Some(by.to_owned());
        }
    }

    /// Whether a [release](Self::release) has anything to end.
    pub fn is_quarantined(&self) -> bool {
        self.persistent.quarantine.is_some()
    }

    /// Whether a [window](Self::maintain) is open.
    pub fn is_in_maintenance(&self) -> bool {
        self.held_until.is_some()
    }

    /// Ends a quarantine. The gate stays shut until each monitor has cleared its verdict and
    /// checked afresh, and the device has been attested.
    pub fn release(&mut self, restart: bool, reason: &str) -> Result<(), &'static str> {
        if self.persistent.quarantine.is_none() && self.persistent.release.is_none() && !restart {
            return Err("the device is not in quarantine");
        }
        let persistent = self.persistent_mut();
        persistent.quarantine = None;
        persistent.update.cures = false;
        for boot in &mut persistent.boots {
            boot.owes_shutdown_notice = false;
            boot.follows_cut = false;
        }
        persistent.release = Some(Release {
            id: u64::from_ne_bytes(crate::base::random()),
            restart,
            reached: 0,
        });
        let how = if restart { ", with a restart" } else { "" };
        self.record(
            Kind::Operator,
            format_args!("released by an operator{how}: {reason}"),
        );
        self.gate.reset();
        self.announced_omissions = None;
        self.protocols.attestations.start_afresh();
        self.announce();
        Ok(())
    }

    /// Shuts the gate until a release, whatever holds it open.
    pub fn quarantine(&mut self, reason: &str) {
        self.record(
            Kind::Operator,
            format_args!("an operator ordered a quarantine: {reason}"),
        );
        self.quarantine_for(&QuarantineReason::Ordered(reason.to_owned()));
        self.held_until = None;
        let persistent = self.persistent_mut();
        persistent.maintenance = None;
        persistent.update.cures = false;
        if let Some(quarantine) = &mut persistent.quarantine {
            quarantine.is_ordered = true;
        }
    }

    /// Holds the gate open and excuses new boots for a `time`. Zero ends a window.
    pub fn maintain(
        &mut self,
        time: Duration,
        reason: &str,
        now: Instant,
    ) -> Result<(), &'static str> {
        if time > MAX_WINDOW {
            return Err("a maintenance window lasts at most 24h");
        }
        if time.is_zero() && self.held_until.is_none() {
            return Err("the device is not in a maintenance window");
        }
        self.held_until = Some(now + time);
        self.persistent_mut().maintenance = Some(Moment::now().after(time));
        let time = humantime::format_duration(time);
        self.record(
            Kind::Operator,
            format_args!("an operator set a maintenance window of {time}: {reason}"),
        );
        Ok(())
    }
}
