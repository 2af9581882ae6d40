//! Replacing the policy while domains run.
//!
//! A load that fails changes nothing. One that succeeds returns only when no core can act on the old
//! policy, and every domain's mappings follow the new one. The monitor's runtime has verified the
//! table's signature; the table itself is checked here.

use core::cell::RefCell;

use bartizan_abi::call::Error;
use bartizan_abi::measure::Digest;
use bartizan_abi::policy::Outcome;
use bartizan_havc::LoadError;
use sha2::{Digest as _, Sha256};

use super::{Caller, Policy, mappings};
use crate::access::{Permit, may};
use crate::domain::Signal;
use crate::ids::{CoreSet, GuestAddr};
use crate::memory::{GuestRam, locate};
use crate::platform::{Platform, Processor};
use crate::vgic::Gic;

/// The arguments of [`LOAD`](bartizan_abi::policy::LOAD).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadRequest {
    /// Where the table is, in the caller's RAM.
    pub table: GuestAddr,
    /// Its length in bytes.
    pub length: u64,
    /// Its version.
    pub version: u64,
}

/// [`LOAD`](bartizan_abi::policy::LOAD). `measure` gets the table's digest just before that takes
/// effect. `pause` is called between short steps, and cannot abandon the load.
#[cold]
#[inline(never)]
pub fn load<P: Platform>(
    caller: Caller<P>,
    request: LoadRequest,
    measure: impl FnOnce(Digest),
    mut pause: impl FnMut(),
) -> Result<u64, Error> {
    let policy = caller.policy;
    let own = caller.domain.ram();
    // Taken before the check, so that no other load can revoke the permit during a pause.
    let loading = policy.loading.try_lock();
    let permit = caller.may(may::LoadPolicy).ok_or(Error::Denied)?;
    locate(own.banks, request.table, request.length)?;
    let loaded = match loading {
        Some(_) => replace(policy, permit, &own, request, measure, &mut pause),
        None => Err(LoadError::Busy),
    };
    if let Err(error) = loaded {
        let Outcome(code) = match error {
            LoadError::Table(_) => Outcome::MALFORMED,
            LoadError::NotNewer => Outcome::NOT_NEWER,
            LoadError::MissingType(_) => Outcome::MISSING_TYPE,
            LoadError::Busy => Outcome::INTERRUPTED,
        };
        return Ok(code.into());
    }

    refresh_every_core(policy, &mut pause);
    for domain in policy.domains.iter() {
        mappings::follow_policy(policy.caller(domain), &mut pause);
        // What the old policy held up may now move.
        for port in 0..domain.port_list.len() {
            domain.signal(Signal::Port(port));
        }
    }
    let version = request.version;
    caller
        .domain
        .log(format_args!("policy version {version} is in force"));
    Ok(Outcome::LOADED.0.into())
}

/// Swaps the table in. Each byte is read from the guest once, so the digest is of what was checked.
fn replace<P: Platform>(
    policy: &Policy<P>,
    _: Permit<may::LoadPolicy>,
    ram: &GuestRam<P::Ram>,
    request: LoadRequest,
    measure: impl FnOnce(Digest),
    pause: impl FnMut(),
) -> Result<(), LoadError> {
    let hash = RefCell::new(Sha256::new());
    let copy = |at, into: &mut [u8]| {
        ram.read(request.table.offset(at as u64), into)
            .expect("located");
        hash.borrow_mut().update(into);
    };
    let accepted = || measure(hash.take().finalize().into());
    let labels = policy.system.policy.types();
    let table = (request.version, request.length as usize);
    policy.server.load(labels, table, copy, pause, accepted)
}

/// Waits until no core has a decision or a permit from the old policy. A core takes a kick only
/// between actions, and no guest can keep it from that.
fn refresh_every_core<P: Platform>(policy: &Policy<P>, mut pause: impl FnMut()) {
    policy.renew_standing();
    let this = P::Cpu::id().unwrap_or_default();
    let others = CoreSet::first(policy.system.cores as usize).without(this);
    policy.stale.raise(others);
    others.iter().for_each(|core| P::GIC.kick(core));
    while policy.stale.any() {
        pause();
    }
}
