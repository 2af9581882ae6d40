//! Signs a payload for a boot image, and judges whether a device would take another as an update.

use bartizan_abi::image::unpadded;
use bartizan_abi::payload::Outcome;
use bartizan_abi::signed::PublicKey;
use bartizan_keys::trust::{Trust, Verified};
use bartizan_loader::Claims;

use super::parts::missing;
use crate::error::{Error, Result, error};
use crate::model::{Domain, Payload, PayloadForm, monitors};
use crate::read::payload::{parse, refused};

/// A payload as a boot image carries it.
pub(super) struct Sealed {
    pub file: Vec<u8>,
    pub claims: Claims,
    /// The keys that the image trusts.
    pub signers: Vec<PublicKey>,
    pub is_release: bool,
}

/// Signs `payload` as `version` if it is not signed, and checks it as the device will.
pub(super) fn seal(payload: &Payload, version: u64, trust: &Trust) -> Result<Sealed> {
    let file = match &payload.form {
        PayloadForm::Signed(file) => file.clone(),
        PayloadForm::Unsigned(image) => trust.seal(image, version).map_err(|cause| {
            let help = "or name a payload that `bartizan payload sign` has signed already";
            Error::from(cause).help(help)
        })?,
    };
    let verified = trust
        .verify(&file)
        .map_err(|cause| refused(payload, cause))?;
    Ok(Sealed {
        file,
        claims: verified.claims,
        signers: trust.signers(),
        is_release: trust.is_release(),
    })
}

/// Checks that a monitor among `domains`, freshly booted, would run the payload in `file`.
pub(crate) fn verify_payload(
    domains: &[Domain],
    trust: &Trust,
    file: &[u8],
    built_in: impl Fn(&str) -> anyhow::Result<Vec<u8>>,
) -> Result<Verified> {
    let verified = trust.verify(file)?;
    let name = verified.claims.name;
    let mut error = error!(
        "no monitor of the system runs a payload called {}",
        unpadded(&name).escape_debug()
    );
    for (_, monitor) in monitors(domains) {
        let title = &monitor.payload;
        let own = match &monitor.file {
            Some(own) if own.name == name => own.clone(),
            None if unpadded(&name) == title => {
                parse(title, &built_in(title).map_err(missing(title))?)?
            }
            _ => continue,
        };
        match check_update(&own, monitor.version, trust, file) {
            Ok(()) => return Ok(verified),
            Err(why) => error = error!("{why}"),
        }
    }
    Err(error)
}

/// Checks that an image with `own` as `version` takes `file` as an update, or boots that very file.
fn check_update(own: &Payload, version: u64, trust: &Trust, file: &[u8]) -> Result<(), Outcome> {
    let offered = Claims::of(file)?;
    let running = match &own.form {
        PayloadForm::Signed(own) => Claims::of(own)?,
        PayloadForm::Unsigned(_) => {
            let mut claims = offered;
            claims.name = own.name;
            claims.version = version;
            claims.reference_format = own.baseline_format;
            claims
        }
    };
    let Err(why) = offered.may_replace(&running) else {
        return Ok(());
    };
    // Without the ring's secrets nothing shows that the file is the image's own, so `why` stands.
    let is_own = seal(own, version, trust).is_ok_and(|sealed| sealed.file == file);
    if is_own { Ok(()) } else { Err(why) }
}
