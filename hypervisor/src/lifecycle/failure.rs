//! What is kept of a boot that has failed, until a monitor takes it for the proxy.

use core::sync::atomic::Ordering::Relaxed;

use bartizan_abi::call::Error;
use bartizan_abi::control::reset;
use bartizan_abi::image::role;
use bartizan_abi::supervision::Failure;
use bartizan_domain_scaler::Halt;
use zerocopy::FromZeros;

use crate::access::Action;
use crate::domain::Domain;
use crate::ids::{GuestAddr, VcpuId};
use crate::platform::{Context, Platform};
use crate::policy::Caller;

/// Records the failure of `vcpu`. The domain's cores have left, so their registers are saved.
#[cold]
#[inline(never)]
pub(super) fn record<P: Platform>(domain: &Domain<P>, vcpu: VcpuId, cause: u8, halt: Halt) {
    let saved = domain.storage.vcpus[vcpu.index()].lock();
    let registers = saved.as_ref().map_or([0; _], |it| it.context.snapshot());
    drop(saved);
    let mut failure = Failure {
        name: domain.config.name,
        count: domain.failures.fetch_add(1, Relaxed).wrapping_add(1),
        cause,
        restarts: (halt == Halt::Restart).into(),
        core: vcpu.index() as u8,
        has_details: 1,
        address: domain.supervisor.fault_address.swap(0, Relaxed),
        registers,
        console: [0; _],
    };
    domain.uart.lock().last_words(&mut failure.console);
    *domain.storage.failure.lock() = Some(failure);

    if cause == reset::WATCHDOG {
        let name = domain.config.name();
        let core = failure.core;
        let [.., lr, _, pc, _, _, _, _] = registers;
        domain.log(format_args!(
            "fault in {name} on core {core}: watchdog expired, lr {lr:#x}, pc {pc:#x}"
        ));
        if domain.supervisor.wants_longer.load(Relaxed) {
            domain.log(format_args!(
                "hint for {name}: its driver cannot stop the watchdog, or wait longer than `watchdog`"
            ));
        }
    }
}

/// [`TAKE_FAILURE`](bartizan_abi::supervision::TAKE_FAILURE). The monitor cannot know whose there is,
/// so what the policy withholds is not logged as a denial.
#[inline(never)]
pub fn take_failure<P: Platform>(
    monitor: Caller<P>,
    to: GuestAddr,
    from: u64,
) -> Result<u64, Error> {
    if monitor.domain.config.role != role::MONITOR {
        return Err(Error::Denied);
    }
    for domain in monitor.policy.domains.iter().skip(from as usize) {
        let mut kept = domain.storage.failure.lock();
        let Some(mut failure) =
            kept.take_if(|_| monitor.would_allow(Action::ReadStatus, domain.id))
        else {
            continue;
        };
        if !monitor.would_allow(Action::UseConsole, domain.id) {
            failure.has_details = 0;
            failure.address = 0;
            failure.registers.zero();
            failure.console.zero();
        }
        monitor.domain.ram().put(to, failure)?;
        return Ok(domain.id.index() as u64);
    }
    Err(Error::Again)
}
