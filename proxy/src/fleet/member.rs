//! One device's place in the fleet. Anybody may read it; only [`Fleet::with`](super::Fleet::with)
//! changes it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Weak};
use std::time::Instant;

use bartizan_keys::proxy_key::Keys;

use crate::base::lock;
use crate::config::Port;
use crate::device::{Device, LeaseId};

/// One device, for as long as its name, keys and port stay as they are.
pub struct Member {
    pub name: String,
    pub keys: Keys,
    pub port: Port,
    pub(super) state: Mutex<MemberState>,
    /// A reload has taken it out, and its port may be another's. It is set with `state` locked.
    pub(super) is_removed: AtomicBool,
    pub(super) itself: Weak<Member>,
}

pub(super) struct MemberState {
    pub(super) device: Device,
    /// The journal's write that holds the device's last change of state.
    pub(super) barrier: u64,
    /// When the [clock](super::clock) will next look.
    pub(super) alarm: Option<Instant>,
}

impl Member {
    /// Reads the device.
    pub fn look<T>(&self, read: impl FnOnce(&Device, Instant) -> T) -> T {
        read(&lock(&self.state).device, Instant::now())
    }

    /// Whether a reload has taken it out.
    pub fn is_removed(&self) -> bool {
        self.is_removed.load(Ordering::Relaxed)
    }

    /// The ID of its lease, if that is live at this moment.
    pub fn lease_id(&self) -> Option<LeaseId> {
        self.look(|device, now| device.lease.id(now))
    }
}
