//! Reads a payload from an ELF file or a signed file.

use bartizan_abi::image::{Span, unpadded};
use bartizan_abi::monitor::{PAYLOAD, PayloadHeader};
use bartizan_abi::payload::Outcome;
use bartizan_abi::{integrity, signed};
use bartizan_keys::trust::Trust;
use bartizan_loader::Claims;
use bartizan_program::elf::Elf;

use crate::error::{Error, Result, error};
use crate::model::{KERNEL_INTEGRITY, Payload, PayloadForm};
use crate::units::Addresses;

/// Reads the file called `name`.
pub(crate) fn parse(name: &str, file: &[u8]) -> Result<Payload> {
    let payload = if file.starts_with(&signed::MAGIC) {
        signed_payload(file)
    } else {
        unsigned_payload(file)
    };
    let payload = payload.map_err(|error| error.context(format!("{name} is not a payload")))?;
    if payload.is_kernel_integrity() && payload.baseline_format != u64::from(integrity::VERSION) {
        let error = error!("{name} is the {KERNEL_INTEGRITY} of another release of Bartizan");
        let help = format!("make this release's with `bartizan payload sign {KERNEL_INTEGRITY}`");
        return Err(error.help(help));
    }
    Ok(payload)
}

fn signed_payload(file: &[u8]) -> Result<Payload> {
    let claims = Claims::of(file).map_err(Error::new)?;
    Ok(Payload {
        name: claims.name,
        baseline_format: claims.reference_format,
        form: PayloadForm::Signed(file.to_vec()),
    })
}

fn unsigned_payload(file: &[u8]) -> Result<Payload> {
    let image = payload_image(file)?;
    let header = PayloadHeader::of(&image).expect("an image without a header is refused");
    Ok(Payload {
        name: header.name,
        baseline_format: header.reference_format,
        form: PayloadForm::Unsigned(image),
    })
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

/// Reads an ELF file that must lie within `room`.
pub(crate) fn linked_within(room: Span, file: &[u8]) -> Result<Elf> {
    let elf = Elf::parse(file)?;
    if !room.contains(elf.extent()) {
        let extent = Addresses(elf.extent());
        let room = Addresses(room);
        return Err(error!("it is linked at {extent}, not within {room}"));
    }
    Ok(elf)
}

/// Checks the signature of `payload`, if it has one. This takes no secret.
pub(super) fn check_signature(payload: &Payload, trust: &Trust) -> Result<()> {
    if let PayloadForm::Signed(file) = &payload.form {
        trust
            .verify_signature(file)
            .map_err(|cause| refused(payload, cause))?;
    }
    Ok(())
}

/// The error for a payload that fails one of the device's checks.
pub(crate) fn refused(payload: &Payload, cause: bartizan_keys::Error) -> Error {
    let name = unpadded(&payload.name).escape_debug();
    Error::from(cause).context(format!("the device would refuse the payload {name}"))
}
