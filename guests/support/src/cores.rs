//! Starting the other cores. A core's number is its place in the device tree.

use aarch64_cpu::registers::{Readable, TPIDR_EL1};
use spin::mutex::TicketMutex;

use crate::psci::{self, function, status};
use crate::{machine, start};

/// The most cores that a guest can use.
pub const MAX: usize = 8;

type Job = TicketMutex<Option<fn()>>;

static JOBS: [Job; MAX] = [const { Job::new(None) }; MAX];

/// The number of the calling core.
pub fn current() -> usize {
    TPIDR_EL1.get() as usize
}

/// How many cores the machine has.
pub fn count() -> usize {
    machine().cores.len()
}

/// Whether `core` is off, and so can be started.
pub fn is_off(core: usize) -> bool {
    psci::is_off(machine().cores[core])
}

/// Turns `core` on to run `job` with interrupts masked. It turns off again when `job` returns.
/// The error is PSCI's.
#[allow(unsafe_code)]
pub fn start(core: usize, job: fn()) -> Result<(), i32> {
    let machine = machine();
    let arguments = [
        machine.cores[core],
        start::secondary_entry() as u64,
        core as u64,
    ];
    // The new core waits for this lock, so a refused start leaves an earlier job in place.
    let mut slot = JOBS[core].lock();
    // SAFETY: the entry gives the core the stack for its number, which is free while it is off.
    let result = unsafe { machine.conduit.call(function::CPU_ON, arguments) };
    match result[0] as i32 {
        status::SUCCESS => *slot = Some(job),
        error => return Err(error),
    }
    Ok(())
}

pub(crate) extern "C" fn secondary_main(core: usize) -> ! {
    let job = JOBS[core].lock().take();
    job.expect("a core started unasked")();
    psci::core_off()
}
