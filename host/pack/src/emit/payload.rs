//! A monitor's payload, as the compiler leaves it or as a signed file.

use bartizan_abi::image::unpadded;
use bartizan_abi::integrity;
use bartizan_abi::monitor::{PAYLOAD, PayloadHeader};
use bartizan_abi::payload::{Name, Outcome};
use bartizan_abi::signed::{self, PublicKey};
use bartizan_loader::Claims;

use crate::error::{Error, Result, error};
use crate::image::missing;
use crate::monitor::{KERNEL_INTEGRITY, linked_within};
use crate::system::{Domain, System};
use bartizan_keys::trust::{Trust, Verified};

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
    pub is_release: bool,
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
        let payload = payload.map_err(|error| error.context(format!("{name} is not a payload")))?;
        if payload.is_kernel_integrity() && payload.identity().1 != u64::from(integrity::VERSION) {
            let error = error!("{name} is the {KERNEL_INTEGRITY} of another release of Bartizan");
            let help =
                format!("make this release's with `bartizan payload sign {KERNEL_INTEGRITY}`");
            return Err(error.help(help));
        }
        Ok(payload)
    }

    /// Whether it is `kernel-integrity`, whose settings `pack` makes.
    pub fn is_kernel_integrity(&self) -> bool {
        unpadded(&self.name()) == KERNEL_INTEGRITY
    }

    fn name(&self) -> Name {
        self.identity().0
    }

    /// Its name and its reference format.
    fn identity(&self) -> (Name, u64) {
        let identity = match self {
            Self::Signed(file) => (Claims::of(file).ok()).map(|it| (it.name, it.reference_format)),
            Self::Unsigned(image) => {
                PayloadHeader::of(image).map(|it| (it.name, it.reference_format))
            }
        };
        identity.unwrap_or_default()
    }

    /// Checks its signature, if it has one.
    pub fn check(&self, trust: &Trust) -> Result<()> {
        if let Self::Signed(file) = self {
            (trust.verify_signature(file)).map_err(|error| self.refusal(error.into()))?;
        }
        Ok(())
    }

    /// Signs it as `version` if it is not signed, and checks it as the device will.
    pub fn seal(&self, version: u64, trust: &Trust) -> Result<Sealed> {
        let file = match self {
            Self::Signed(file) => file.clone(),
            Self::Unsigned(image) => trust.seal(image, version).map_err(|error| {
                Error::from(error)
                    .help("or name a payload that `bartizan payload sign` has signed already")
            })?,
        };
        let verified = trust
            .verify(&file)
            .map_err(|error| self.refusal(error.into()))?;
        Ok(Sealed {
            file,
            claims: verified.claims,
            signers: trust.signers(),
            is_release: trust.is_release(),
        })
    }

    fn refusal(&self, error: Error) -> Error {
        let name = self.name();
        let name = unpadded(&name).escape_debug();
        error.context(format!("the device would refuse the payload {name}"))
    }

    /// Whether an image with this payload as `version` boots `file`, or else takes it as an update.
    fn gives_way(&self, version: u64, trust: &Trust, file: &[u8]) -> Result<(), Outcome> {
        let offered = Claims::of(file)?;
        let mut running = offered;
        match self {
            Self::Signed(own) => running = Claims::of(own)?,
            Self::Unsigned(image) => {
                let header = PayloadHeader::of(image).ok_or(Outcome::UNUSABLE)?;
                (running.name, running.version) = (header.name, version);
                running.reference_format = header.reference_format;
            }
        }
        let is_own = || self.seal(version, trust).is_ok_and(|own| own.file == file);
        (offered.may_replace(&running)).or_else(|why| is_own().then_some(()).ok_or(why))
    }
}

impl System {
    /// Checks that a monitor of this system, freshly booted, would run the payload in `file`.
    /// `built_in` gives the ELF file of a payload that the system names and does not supply.
    pub fn verify_payload(
        &self,
        file: &[u8],
        built_in: impl Fn(&str) -> anyhow::Result<Vec<u8>>,
    ) -> Result<Verified> {
        let verified = self.trust.verify(file)?;
        let name = verified.claims.name;
        let mut refusal = error!(
            "no monitor of the system runs a payload called {}",
            unpadded(&name).escape_debug()
        );
        for monitor in self.monitors().filter_map(Domain::monitor) {
            let title = &monitor.payload;
            let own = match &monitor.file {
                Some(own) if own.name() == name => own.clone(),
                None if unpadded(&name) == title => {
                    Payload::parse(title, &built_in(title).map_err(missing(title))?)?
                }
                _ => continue,
            };
            match own.gives_way(monitor.version, &self.trust, file) {
                Ok(()) => return Ok(verified),
                Err(why) => refusal = error!("{why}"),
            }
        }
        Err(refusal)
    }
}
