//! What carries a device's frames, and drops them unless it has a live lease.
//!
//! There are two gates. `kernel` guards a port of a Linux bridge, or a WireGuard interface, with tc
//! filters. `userspace` needs
//! no privilege, and copies frames between two of QEMU's sockets. Both hand heartbeats to an
//! [`endpoint`], and both have the [`filter`] rewrite DHCP. Neither decides who gets a lease.

pub mod endpoint;
pub mod filter;
pub(crate) mod kernel;
mod userspace;

use std::sync::Arc;
use std::time::Instant;

use tokio::task::JoinSet;

use self::kernel::Kernel;
use crate::config::Port;
use crate::fleet::{Dataplane, Fleet, GateStatus, Member};

/// Serves each port with the gate for its kind.
pub(crate) struct Dataplanes {
    kernel: Arc<Kernel>,
}

impl Dataplanes {
    pub fn new(kernel: Arc<Kernel>) -> Self {
        Self { kernel }
    }
}

impl Dataplane for Dataplanes {
    fn attach(&self, fleet: &Arc<Fleet>, member: &Arc<Member>) -> Option<JoinSet<()>> {
        // The kernel gate's tasks belong to interfaces, which several devices may share.
        let Port::Sockets { device, uplink } = &member.port else {
            return None;
        };
        let mut tasks = JoinSet::new();
        userspace::start(&mut tasks, [device, uplink], fleet, member);
        Some(tasks)
    }

    fn set_lease(&self, port: &Port, until: Option<Instant>) {
        // The userspace gate reads the device's lease for each frame.
        if let Some(port) = port.seat() {
            self.kernel.set_lease(port, until);
        }
    }

    fn is_guarded(&self, port: &Port) -> bool {
        port.seat()
            .is_none_or(|seat| self.kernel.is_guarded(seat.interface))
    }

    fn gate_status(&self, port: &Port) -> Option<GateStatus> {
        Some(self.kernel.gate_status(port.seat()?))
    }
}
