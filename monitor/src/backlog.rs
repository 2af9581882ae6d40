//! Carries the measurement list to a release's card, and what earlier boots left there to the proxy.
//! `bartizan-update` has the [format and the reason](bartizan_update::backlog).

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_abi::update::Outcome;
use bartizan_abi::wire::MAX_MESSAGE;
use bartizan_update::backlog::{MAX_BATCH, OnCard};

use crate::Platform;
use crate::release::machine;

/// Stores at most one batch, and returns whether the list has more.
pub fn store(mut backlog: OnCard<'_>, platform: &mut impl Platform) -> Result<bool, Outcome> {
    backlog.trim(machine(platform))?;
    let Some(wanted) = backlog.wanted() else {
        return Ok(false);
    };
    let state = platform.read_state().filter(|state| state.lost == 0);
    let list = &mut [0; MAX_BATCH];
    let length = match state {
        Some(state) if state.bytes <= wanted => return Ok(false),
        Some(_) => platform.read_list(wanted, list),
        None => None,
    };
    // The list has overflowed, or the policy withholds it.
    let Some(length) = length else {
        return backlog.lose(machine(platform)).map(|()| false);
    };
    backlog.append(&list[..length], machine(platform))?;
    Ok(length == MAX_BATCH)
}

/// Encodes the response to `request` and returns its length, if it is about the backlog alone.
pub fn respond(
    mut backlog: OnCard<'_>,
    request: ManagementRequest,
    platform: &mut impl Platform,
    out: &mut [u8; MAX_MESSAGE],
) -> Option<usize> {
    let entries = &mut [0; _];
    let response = match request {
        ManagementRequest::Backlog(from) => match backlog.read(from, entries, machine(platform)) {
            Ok((length, next)) => ManagementResponse::Backlog(next, &entries[..length]),
            Err(Outcome::BUSY) => ManagementResponse::Backlog(Some(from), &[]),
            Err(_) => ManagementResponse::Denied(request.kind()),
        },
        ManagementRequest::Judged(length) => {
            backlog.judged(length);
            ManagementResponse::Judged
        }
        ManagementRequest::Release { .. } => {
            backlog.forgive();
            return None;
        }
        _ => return None,
    };
    Some(response.encode(out).len())
}
