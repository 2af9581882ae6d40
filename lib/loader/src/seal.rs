//! Encrypts and signs a payload, on the host. [`open`] undoes it.

extern crate alloc;

use alloc::vec::Vec;

use ed25519_dalek::Signer;
use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::IntoBytes;

use super::*;

/// Makes the file of the payload whose memory starts with `image`.
///
/// The same arguments give the same file, so that a boot image can be reproduced: the nonce is a
/// keyed hash of everything that the tag covers.
pub fn seal(
    image: &[u8],
    version: u64,
    key: &SigningKey,
    fleet_key: &FleetKey,
) -> Result<Vec<u8>, Outcome> {
    let payload = PayloadHeader::of(image).ok_or(Outcome::UNUSABLE)?;
    if image.len() + OVERHEAD > MAX_FILE {
        return Err(Outcome::TOO_LARGE);
    }
    let header = Header {
        magic: MAGIC,
        format: FORMAT.into(),
        purpose: purpose::PAYLOAD.into(),
        version: version.into(),
        signer: key.verifying_key().to_bytes(),
    };
    let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes()).expect("any length will do");
    let digest = mac.chain_update(header.as_bytes()).chain_update(image);
    let manifest = Manifest {
        name: payload.name,
        reference_format: payload.reference_format.into(),
        nonce: *digest
            .finalize()
            .into_bytes()
            .first_chunk()
            .expect("a digest is longer"),
        length: (image.len() as u32).into(),
    };

    let mut file = [header.as_bytes(), manifest.as_bytes(), image].concat();
    let (preamble, text) = file.split_at_mut(PREAMBLE);
    let tag = cipher(&header.signer, fleet_key)
        .encrypt_inout_detached(&manifest.nonce.into(), preamble, text.into())
        .expect("a payload is far below GCM's limit");
    file.extend(tag);
    file.extend(key.sign(&file).to_bytes());
    Ok(file)
}
