//! Verifies the head of a signed program, and has the hypervisor put that program to use.
//!
//! The head comes from the hostile agent, in the runtime's own copy of a datagram. The hypervisor
//! holds the program and each domain's version, so it compares those with the manifest.

use bartizan_abi::control::{self, Refusal, Reply, Request, operation};
use bartizan_abi::monitor::MAX_SIGNERS;
use bartizan_abi::program::{Manifest, Offer};
use bartizan_abi::signed::{PublicKey, Unverified, purpose};
use ed25519_dalek::{Signature, VerifyingKey};
use zerocopy::{FromBytes, IntoBytes};

use crate::Platform;

/// Installs the program of `offer`, if one of `signers` has signed it.
pub fn install(
    signers: &[PublicKey; MAX_SIGNERS],
    offer: &Offer,
    platform: &mut impl Platform,
) -> Result<(), Refusal> {
    let file = Unverified::split(&offer.head, purpose::PROGRAM).ok_or(Refusal::Malformed)?;
    let signer = &file.header.signer;
    // Linux offers the file, so a key that everyone has would give it the domain.
    let is_trusted = signers.contains(signer) && !bartizan_loader::is_development(signer);
    let key = VerifyingKey::from_bytes(signer).ok();
    let key = key
        .filter(|key| is_trusted && !key.is_weak())
        .ok_or(Refusal::WrongKey)?;
    key.verify_strict(file.message, &Signature::from_bytes(file.signature))
        .or(Err(Refusal::Altered))?;

    let request = Request {
        version: control::VERSION,
        operation: operation::UPDATE,
        domain: offer.domain,
        argument: file.header.version.get(),
        ..Request::default()
    };
    let buffer = &mut [0; size_of::<Request>() + size_of::<Manifest>()];
    let (header, body) = buffer.split_at_mut(size_of::<Request>());
    header.copy_from_slice(request.as_bytes());
    body.copy_from_slice(file.body);
    let length = buffer.len();
    let reply = platform
        .control(buffer, length)
        .and_then(|length| Reply::read_from_prefix(&buffer[..length]).ok());
    match reply.ok_or(Refusal::Unsupported)?.0.refusal {
        0 => Ok(()),
        code => Err(Refusal::from_code(code).unwrap_or(Refusal::Unsupported)),
    }
}
