//! A device's identity file, `device.id`: the keys that only its monitor's runtime sees.
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 8 | [`MAGIC`], `BARTIZID` |
//! | 8 | 2 | [`VERSION`], 1 |
//! | 10 | 2 | The length of the body, which starts at offset 16 |
//! | 12 | 4 | The body's CRC-32 |
//! | 16 | 32 | The device's X25519 secret key |
//! | 48 | 32 | The proxy's X25519 public key |
//! | 80 | 32 | The fleet key, which decrypts payloads. All zeros marks a development identity |
//! | 112 | 337 | The [`Route`]. A file that ends before it is of a device on its proxy's own link |
//!
//! The body may grow without a new version: a reader skips what it does not know. Whatever follows
//! the body is padding. The checksum catches damage, and is no defence against tampering.

use core::fmt;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::payload::FleetKey;
use super::route::Route;
use crate::base::MAX_IDENTITY;
use crate::base::codec::take;

/// The file's first bytes.
pub const MAGIC: [u8; 8] = *b"BARTIZID";
/// The version of this format.
pub const VERSION: u16 = 1;
/// The length of the file that [`Identity::encode`] writes.
pub const LENGTH: usize = size_of::<Header>() + size_of::<Identity>();

const _: () = assert!(LENGTH <= MAX_IDENTITY);

/// An X25519 key, secret or public.
pub type Key = [u8; 32];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U16,
    length: U16,
    checksum: U32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct File(Header, Identity);

/// One device's keys. It has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Identity {
    /// Proves to the proxy that a reply comes from this device's monitor.
    pub device_secret: Key,
    /// The only proxy that this device answers.
    pub proxy_public: Key,
    /// Decrypts payloads. A release image refuses the development one.
    pub fleet_key: FleetKey,
    /// Where the proxy is.
    pub route: Route,
}

impl Identity {
    /// Reads a file, with or without its padding.
    pub fn decode(file: &[u8]) -> Result<Self, Error> {
        if file.iter().all(|&byte| byte == 0) {
            return Err(Error::Missing);
        }
        if !file.starts_with(&MAGIC) {
            return Err(Error::Foreign);
        }
        let (header, rest) = Header::read_from_prefix(file).map_err(|_| Error::Damaged)?;
        if header.version != VERSION {
            return Err(Error::Version(header.version.get()));
        }
        let body = rest.get(..header.length.get().into());
        let mut body = body
            .filter(|body| header.checksum == crc32(body))
            .ok_or(Error::Damaged)?;
        let [device_secret, proxy_public, fleet_key] = take(&mut body).ok_or(Error::Damaged)?;
        Ok(Self {
            device_secret,
            proxy_public,
            fleet_key,
            route: take(&mut body).unwrap_or(Route::LINK),
        })
    }

    /// The file's bytes.
    pub fn encode(&self) -> [u8; LENGTH] {
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            length: (size_of::<Self>() as u16).into(),
            checksum: crc32(self.as_bytes()).into(),
        };
        transmute!(File(header, self.clone()))
    }
}

/// Why an identity file cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// There is nothing but padding.
    Missing,
    /// It is some other kind of file.
    Foreign,
    /// It has a version that this build does not read.
    Version(u16),
    /// It is cut short or altered.
    Damaged,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("the identity file is missing or empty"),
            Self::Foreign => {
                f.write_str("this is not an identity file from `bartizan key provision`")
            }
            Self::Version(found) => {
                write!(f, "the identity file has version {found}, not {VERSION}")
            }
            Self::Damaged => f.write_str("the identity file is damaged"),
        }
    }
}

impl core::error::Error for Error {}

/// The CRC of Ethernet and zlib. A damaged key would otherwise look like a silent device.
fn crc32(bytes: &[u8]) -> u32 {
    const POLYNOMIAL: u32 = 0xEDB8_8320;
    let shift = |crc: u32, _| (crc >> 1) ^ (POLYNOMIAL * (crc & 1));
    !bytes
        .iter()
        .fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: Identity = Identity {
        device_secret: [1; 32],
        proxy_public: [2; 32],
        fleet_key: [3; 32],
        route: Route::LINK,
    };

    fn padded() -> [u8; MAX_IDENTITY] {
        let mut file = [0; _];
        file[..LENGTH].copy_from_slice(&SAMPLE.encode());
        file
    }

    #[test]
    fn the_checksum_is_the_standard_one() {
        assert_eq!(crc32(b"123456789"), 0xCBF4_3926);
    }

    #[test]
    fn padding_and_later_fields_are_skipped_and_the_route_may_be_missing() {
        let mut longer = padded();
        longer[10] += 5;
        let mut shorter = padded();
        shorter[10..12].copy_from_slice(&[96, 0]);
        let checksum = crc32(&shorter[16..112]);
        shorter[12..16].copy_from_slice(&checksum.to_le_bytes());
        longer[LENGTH..][..5].copy_from_slice(b"later");
        let checksum = crc32(&longer[16..LENGTH + 5]);
        longer[12..16].copy_from_slice(&checksum.to_le_bytes());
        for file in [&SAMPLE.encode()[..], &padded(), &longer, &shorter[..112]] {
            let identity = Identity::decode(file).unwrap();
            assert_eq!(identity.as_bytes(), SAMPLE.as_bytes());
        }
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        for bit in 0..LENGTH * 8 {
            let mut file = padded();
            file[bit / 8] ^= 1 << (bit % 8);
            assert!(Identity::decode(&file).is_err(), "bit {bit}");
        }
        for length in 0..LENGTH {
            assert!(Identity::decode(&padded()[..length]).is_err());
        }
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let mut newer = padded();
        newer[8] = 2;
        assert_eq!(Identity::decode(&[0; 1024]).err(), Some(Error::Missing));
        assert_eq!(Identity::decode(b"version = 1").err(), Some(Error::Foreign));
        assert_eq!(Identity::decode(&newer).err(), Some(Error::Version(2)));
    }
}
