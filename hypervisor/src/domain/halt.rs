//! Beginning the halt of a domain, at its own request or because it has failed. The first reason
//! stands, however many of its cores then have one.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::control::{reset, state};
use bartizan_abi::image::role;
use bartizan_domain_scaler::Halt;

use super::{Domain, LockedScaler};
use crate::ids::VcpuId;
use crate::platform::{Clock, Platform};

/// Why a boot ends.
#[derive(Clone, Copy)]
pub enum End {
    /// The domain has asked for this.
    Requested(Halt),
    /// This virtual core has faulted.
    Fault(VcpuId),
    /// Its watchdog has expired.
    Watchdog,
}

impl<P: Platform> Domain<P> {
    /// Has all its cores leave. A monitor stays stopped, since a restart would lose its verdict.
    pub fn begin_halt(&self, mut scaler: LockedScaler, end: End) {
        if !matches!(scaler.state(self.id), state::RUNNING | state::SUSPENDED) {
            return;
        }
        self.supervisor
            .end_boot(&self.config.supervision, P::Cpu::now());
        let fail = |vcpu, cause| {
            *self.supervisor.failed.lock() = Some((vcpu, cause));
            (cause, self.count_failure())
        };
        let first = scaler.vcpus_on(self.id).iter().next();
        let (cause, halt) = match end {
            End::Requested(halt) => (reset::REQUESTED, halt),
            End::Fault(vcpu) => fail(vcpu, reset::FAULT),
            End::Watchdog => fail(first.unwrap_or(VcpuId::FIRST), reset::WATCHDOG),
        };
        let is_final = halt == Halt::Restart && self.config.role == role::MONITOR;
        self.last_reset.store(cause, Relaxed);
        let wake = scaler.halt(self.id, if is_final { Halt::Stop } else { halt });
        self.scaler.wake(wake);
    }

    /// Counts a failure, and says what follows.
    pub fn count_failure(&self) -> Halt {
        if self
            .supervisor
            .fail(&self.config.supervision, P::Cpu::now())
        {
            Halt::Restart
        } else {
            Halt::Stop
        }
    }

    /// Notes that another domain is restarting it. `cause` is one of [`reset`].
    pub fn note_restart(&self, cause: u8) {
        self.last_reset.store(cause, Relaxed);
        self.supervisor.forgive();
    }
}
