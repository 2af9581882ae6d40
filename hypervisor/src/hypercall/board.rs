//! [`BOARD`](bartizan_abi::board::BOARD). All else that an update takes is the monitor's work, at EL1.

use bartizan_abi::board::operation::*;
use bartizan_abi::call::Error;

use crate::access::may;
use crate::platform::{Filters, NEVER, Platform};
use crate::policy::Caller;
use crate::state::Hypervisor;

#[inline(never)]
pub fn call<P: Platform>(
    hv: &Hypervisor<P>,
    monitor: Caller<P>,
    operation: u64,
) -> Result<u64, Error> {
    monitor.on_relay(may::Restart)?;
    let firmware = &hv.firmware;
    match operation {
        _ if hv.image.system.trial_ms == 0 => return Err(Error::Denied),
        BOOTED => {
            return Ok(u64::from(firmware.has_booted_spare) + 2 * u64::from(firmware.is_trial));
        }
        COMMIT => {
            P::reset_at_end(false);
            hv.service.set_deadline(NEVER);
        }
        RESET => {
            P::reset_at_end(true);
            hv.service.end_run();
        }
        POWER_OFF => hv.service.end_run(),
        BORROW_CARD | SEIZE_CARD => {
            let address = P::Filters::borrow_card(operation == SEIZE_CARD);
            return address.map(u64::from).ok_or(Error::Again);
        }
        RETURN_CARD => P::Filters::return_card(),
        _ => return Err(Error::Invalid),
    }
    Ok(0)
}
