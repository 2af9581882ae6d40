//! A domain's channels: ringing the other end, and working an end that lies behind a port.
//!
//! An `index` comes from the guest, and may name no channel, or one that the domain is no end of.

use bartizan_abi::image::Channel;

use super::ring::End;
use crate::access::{Action, Permit, may};
use crate::ids::DomainId;
use crate::platform::Platform;
use crate::policy::Caller;

/// The channel with this index and the caller's end of it, if it has one.
fn find<P: Platform>(caller: Caller<P>, index: usize) -> Option<(&'static Channel, usize)> {
    let channel = caller.policy.system.channels.get(index)?;
    Some((channel, channel.end_of(caller.domain.id.index())?))
}

/// The domain at the other end.
#[inline(always)]
fn peer<P: Platform>(caller: Caller<P>, index: usize) -> Option<DomainId> {
    let (channel, end) = find(caller, index)?;
    DomainId::new(channel.ends[1 - end].domain as usize)
}

/// Asks, without a record, about an action on the other end.
pub fn would_allow<P: Platform>(
    caller: Caller<P>,
    index: usize,
    action: fn(usize) -> Action,
) -> bool {
    peer(caller, index).is_some_and(|id| caller.would_allow(action(index), id))
}

/// A function of its own, so that the check's instructions can be counted.
#[inline(never)]
fn may_notify<P: Platform>(caller: Caller<P>, index: usize) -> Option<Permit<may::NotifyChannel>> {
    let peer = peer(caller, index)?;
    let standing = caller.domain.standing.permit(caller.domain.id, index, peer);
    standing.or_else(|| caller.may_do(may::NotifyChannel(index), peer))
}

/// Rings the other end, if the caller may.
pub fn notify<P: Platform>(caller: Caller<P>, index: usize) -> Option<()> {
    caller
        .policy
        .domains
        .notify_channel(may_notify(caller, index)?);
    Some(())
}

/// Moves one buffer each way between the caller's `port` and the channel, whose memory is `memory`.
/// True if anything moved, and so there may be more.
#[inline(never)]
pub fn serve<P: Platform>(caller: Caller<P>, port: usize, index: usize, memory: &P::Ram) -> bool {
    let may_use = |peer| caller.may_do(may::UseChannel(index), peer);
    let Some(permit) = peer(caller, index).and_then(may_use) else {
        return false;
    };
    let end = End::open(caller.policy.system, &permit, memory);
    let ram = &caller.domain.ram();
    let buffer = &mut caller.domain.storage.buffer.lock().0;
    // The lock also makes this core the only one that works this end.
    let mut ports = caller.domain.ports.lock();
    let sent = end.send(buffer, |room| ports.read_stream(ram, port, room)) != 0;
    let received = ports.has_input_room(ram, port)
        && end.receive(buffer, |bytes| ports.write_stream(ram, port, bytes));
    // Receiving is the other side's doing, so a ring that only announces room is never a denial.
    if sent || received && would_allow(caller, index, Action::NotifyChannel) {
        notify(caller, index);
    }
    sent || received
}
