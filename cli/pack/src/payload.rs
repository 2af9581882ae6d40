//! A monitor's payload, as the compiler leaves it or as a signed file.

use bartizan_abi::image::unpadded;
use bartizan_abi::monitor::{PAYLOAD, PayloadHeader};
use bartizan_abi::payload::{DEVELOPMENT_FLEET_KEY, Outcome};
use bartizan_abi::signed::{self, PublicKey};
use bartizan_loader::{Claims, development_key, seal, verify};

use crate::error::{Result, error};
use crate::monitor::linked_within;

/// A payload that a system file names.
#[derive(Clone)]
pub(crate) enum Payload {
    /// The start of its memory.
    Unsigned(Vec<u8>),
    Signed(Vec<u8>),
}

/// A payload as a boot image carries it.
pub(crate) struct Sealed {
    pub file: Vec<u8>,
    pub claims: Claims,
    /// The keys that the image trusts.
    pub signers: Vec<PublicKey>,
}

/// The start of the memory of the payload in an ELF file.
pub fn payload_image(file: &[u8]) -> Result<Vec<u8>> {
    let mut image = Vec::new();
    for segment in linked_within(PAYLOAD, file)?.segments {
        if !segment.bytes.is_empty() {
            image.resize((segment.memory.start - PAYLOAD.start) as usize, 0);
            image.extend(segment.bytes);
        }
    }
    match PayloadHeader::of(&image) {
        Some(_) => Ok(image),
        None => Err(error!("{}", Outcome::UNUSABLE).help("link it with -Tpayload.ld")),
    }
}

impl Payload {
    /// Reads the file called `name`.
    pub fn parse(name: &str, file: &[u8]) -> Result<Self> {
        let payload = match file.starts_with(&signed::MAGIC) {
            true => Claims::of(file)
                .map(|_| Self::Signed(file.to_vec()))
                .map_err(|why| error!("{why}")),
            false => payload_image(file).map(Self::Unsigned),
        };
        payload.map_err(|error| error.context(format!("{name} is not a payload")))
    }

    /// Signs it as `version` if it is not signed, and checks it as the device will.
    pub fn seal(&self, version: u64) -> Result<Sealed> {
        let key = development_key();
        let signers = vec![key.verifying_key().to_bytes()];
        let file = match self {
            Self::Signed(file) => file.clone(),
            Self::Unsigned(image) => seal(image, version, &key, &DEVELOPMENT_FLEET_KEY)
                .map_err(|why| error!("cannot sign the payload: {why}"))?,
        };
        let claims = verify(&file, &signers).map_err(|why| {
            let name = Claims::of(&file).map_or([0; _], |claims| claims.name);
            error!(
                "the device would refuse the payload {}: {why}",
                unpadded(&name).escape_debug()
            )
        })?;
        Ok(Sealed {
            file,
            claims,
            signers,
        })
    }
}
