//! A domain's [control requests](bartizan_abi::control), from its port or from a call.
//!
//! A request is copied out of the guest before it is read. Every request gets a reply, even one that
//! is too short to parse, and one that is refused changes nothing.

use bartizan_abi::control::{self, Refusal, Reply, Request, operation};
use bartizan_abi::{hooks, measure, policy};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::access::may;
use crate::domain::{Domain, MessageBuffer};
use crate::ids::GuestAddr;
use crate::measure::measurer;
use crate::platform::Platform;
use crate::policy::questions;
use crate::state::Hypervisor;

/// What follows a reply's header.
type Data = heapless::Vec<u8, 256>;

fn data(value: impl IntoBytes + Immutable) -> Data {
    Data::from_slice(value.as_bytes()).expect("every reply fits")
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<T, Refusal> {
    T::read_from_bytes(body).or(Err(Refusal::Malformed))
}

/// Carries out the request in the first `length` bytes of `message`, puts the reply in its place,
/// and returns the reply's length.
pub fn respond<P: Platform>(
    hv: &Hypervisor<P>,
    domain: &'static Domain<P>,
    MessageBuffer(message): &mut MessageBuffer,
    length: usize,
) -> usize {
    let parsed = message
        .get(..length)
        .and_then(|bytes| Request::read_from_prefix(bytes).ok());
    let request = parsed.map(|(request, _)| request).unwrap_or_default();
    let result = parsed
        .ok_or(Refusal::Malformed)
        .and_then(|(_, body)| carry_out(hv, domain, &request, body));
    let reply = Reply {
        version: control::VERSION,
        operation: request.operation,
        tag: request.tag,
        refusal: result.as_ref().err().map_or(0, |&refusal| refusal as u64),
    };
    let (header, rest) = message.split_at_mut(size_of::<Reply>());
    header.copy_from_slice(reply.as_bytes());
    let data = result.as_deref().unwrap_or_default();
    rest[..data.len()].copy_from_slice(data);
    header.len() + data.len()
}

fn carry_out<P: Platform>(
    hv: &Hypervisor<P>,
    domain: &'static Domain<P>,
    request: &Request,
    body: &[u8],
) -> Result<Data, Refusal> {
    if request.version != control::VERSION {
        return Err(Refusal::Unsupported);
    }
    let caller = hv.policy.caller(domain);
    match request.operation {
        operation::STATUS => return caller.status(request).map(data),
        operation::PAGING => {
            let permit = caller.permit(may::ReadStatus, request.domain)?;
            return hv.pagers.statistics(permit).map(data);
        }
        operation::LEND => caller.lend(request)?,
        operation::SWITCH => caller.switch(request)?,
        operation::RECLAIM => caller.reclaim(request)?,
        operation::RESTART => caller.restart(request)?,
        operation::DOWNLOAD => caller.download(request, body)?,
        operation::INSTALL => caller.install(&hv.measurements, request, body)?,
        operation::UPDATE => caller.update(&hv.measurements, request, &parse(body)?)?,
        measure::EXTEND => hv.measurements.extend(caller, request.argument, body)?,
        hooks::TRAP_PAGE => measurer::trap_page(caller, GuestAddr(request.argument))?,
        policy::operation::STATUS => {
            let permit = caller.may(may::ReadCounters).ok_or(Refusal::Denied)?;
            return Ok(data(questions::status(caller.policy, permit)));
        }
        policy::operation::RESOLVE => return questions::resolve(caller, &parse(body)?).map(data),
        policy::operation::DECIDE => return questions::decide(caller, parse(body)?).map(data),
        _ => return Err(Refusal::Unsupported),
    }
    Ok(Data::new())
}
