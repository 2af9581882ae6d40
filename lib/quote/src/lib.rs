//! Quotes: a TPM 2.0 `TPMS_ATTEST` over one SHA-256 register, signed with ECDSA on P-256.
//!
//! A quote that verifies shows that the device's monitor saw that value of the
//! [measurement register](bartizan_abi::measure) after the verifier chose its nonce. The message has
//! 145 bytes, and its integers are big-endian, as a TPM's are:
//!
//! | Offset | Bytes | Field |
//! |---|---|---|
//! | 0 | 4 | `TPM_GENERATED_VALUE`, 0xFF544347 |
//! | 4 | 2 | `TPM_ST_ATTEST_QUOTE`, 0x8018 |
//! | 6 | 36 | The signer's name: its length 34, SHA-256's number 0x000B, and the hash of the public key |
//! | 42 | 34 | The length 32, and the nonce |
//! | 76 | 8 | The monitor's clock, in milliseconds |
//! | 84 | 8 | The counts of resets and restarts, both 0 |
//! | 92 | 1 | `safe`: 1 unless the measurement list has overflowed |
//! | 93 | 8 | The firmware's version, 1 |
//! | 101 | 10 | The selection: one bank, SHA-256, and register 10 of 24 |
//! | 111 | 34 | The length 32, and the SHA-256 of the register |
//!
//! The signature is `r` and then `s`, 32 bytes each, over the SHA-256 of the message.

#![no_std]
#![forbid(unsafe_code)]

use core::fmt;

use bartizan_abi::identity::Key;
use bartizan_abi::measure::State;
use bartizan_abi::wire::Nonce;
use p256::ecdsa::signature::Signer as _;
use p256::ecdsa::{Signature, SigningKey};
use sha2::{Digest as _, Sha256};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A point in SEC 1's uncompressed form.
pub type PublicKey = [u8; 65];

const SHA256: U16 = U16::new(0x000B);
/// `TPM_GENERATED_VALUE`, `TPM_ST_ATTEST_QUOTE`, and the size of the signer's name.
const OPENING: [u8; 8] = [0xFF, b'T', b'C', b'G', 0x80, 0x18, 0, 34];
/// One bank, SHA-256, and register 10 of 24, which is IMA's.
const SELECTION: [u8; 10] = [0, 0, 0, 1, 0, 0x0B, 3, 0, 0x04, 0];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Attest {
    opening: [u8; 8],
    signer: Counted,
    nonce: Counted,
    clock_ms: U64,
    resets: [U32; 2],
    /// A TPM says here that its clock can be trusted. Here it is 1 unless the list has overflowed.
    safe: u8,
    firmware: U64,
    selection: [u8; 10],
    /// The hash of the register.
    digest: Counted,
}

/// 32 bytes after their length or their algorithm.
#[derive(PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Counted(U16, [u8; 32]);

impl Counted {
    fn new(bytes: impl Into<[u8; 32]>) -> Self {
        Self(U16::new(32), bytes.into())
    }
}

/// A signed message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quote {
    /// The `TPMS_ATTEST`.
    pub message: [u8; size_of::<Attest>()],
    /// `r` and `s`.
    pub signature: [u8; 64],
}

/// A device's key for quotes.
pub struct Signer(SigningKey);

impl Signer {
    /// Derives it from the secret in the device's identity.
    pub fn new(device_secret: &Key) -> Self {
        let derive = |attempt: u8| {
            let hash = Sha256::new_with_prefix(b"Bartizan quote key 1").chain_update([attempt]);
            SigningKey::from_slice(&hash.chain_update(device_secret).finalize()).ok()
        };
        Self(
            (0..=u8::MAX)
                .find_map(derive)
                .expect("all but one number in 2^32 is a key"),
        )
    }

    /// The key that checks its quotes.
    pub fn public(&self) -> PublicKey {
        let point = self.0.verifying_key().to_sec1_point(false);
        point.as_bytes().try_into().expect("it is uncompressed")
    }

    /// Signs the register in `state`, for the challenger who chose `nonce`.
    pub fn quote(&self, state: &State, nonce: &Nonce, clock_ms: u64) -> Quote {
        let attest = Attest {
            opening: OPENING,
            signer: Counted(SHA256, Sha256::digest(self.public()).into()),
            nonce: Counted::new(*nonce),
            clock_ms: clock_ms.into(),
            resets: [U32::ZERO; 2],
            safe: (state.lost == 0).into(),
            firmware: U64::new(1),
            selection: SELECTION,
            digest: Counted::new(Sha256::digest(state.register)),
        };
        let signature: Signature = self.0.sign(attest.as_bytes());
        Quote {
            message: zerocopy::transmute!(attest),
            signature: signature.to_bytes().into(),
        }
    }
}

/// Why a quote proves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// It is not a quote of register 10.
    Malformed,
    /// The device's key did not sign it.
    Signature,
    /// It answers another challenge.
    Nonce,
    /// It is about another value of the register.
    Register,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Malformed => "the quote is malformed",
            Self::Signature => "the quote is not signed by this device's key",
            Self::Nonce => "the quote answers another challenge",
            Self::Register => "the quote is about another register",
        })
    }
}

impl core::error::Error for Error {}

impl Quote {
    /// From its two parts, as they are sent or stored.
    pub fn new(message: &[u8], signature: [u8; 64]) -> Result<Self, Error> {
        let message = message.try_into().or(Err(Error::Malformed))?;
        Ok(Self { message, signature })
    }

    /// How long the monitor's clock had run, in milliseconds. It starts when the board resets.
    pub fn clock_ms(&self) -> u64 {
        let attest: Attest = zerocopy::transmute!(self.message);
        attest.clock_ms.get()
    }

    /// Checks that `key` signed `register` for `nonce`, and returns whether the list was whole.
    ///
    /// `ring` is several times as fast as `p256`, which counts when a whole fleet comes back at once.
    #[cfg(any(test, feature = "verifier"))]
    pub fn verify(
        &self,
        key: &PublicKey,
        nonce: &Nonce,
        register: &[u8; 32],
    ) -> Result<bool, Error> {
        use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
        let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key);
        key.verify(&self.message, &self.signature)
            .or(Err(Error::Signature))?;
        let attest: Attest = zerocopy::transmute!(self.message);
        if attest.opening != OPENING || attest.selection != SELECTION {
            Err(Error::Malformed)
        } else if attest.nonce != Counted::new(*nonce) {
            Err(Error::Nonce)
        } else if attest.digest != Counted::new(Sha256::digest(register)) {
            Err(Error::Register)
        } else {
            Ok(attest.safe == 1)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quote_holds_for_one_key_one_nonce_and_one_register() {
        let signer = Signer::new(&[1; _]);
        let nonce = [2; _];
        let state = State {
            register: [3; _],
            ..State::default()
        };
        let key = signer.public();
        let quote = signer.quote(&state, &nonce, 4);
        assert_eq!(quote.verify(&key, &nonce, &state.register), Ok(true));
        assert_eq!(quote.clock_ms(), 4);
        let other = Signer::new(&[9; _]).public();
        assert_eq!(
            quote.verify(&other, &nonce, &state.register),
            Err(Error::Signature)
        );
        assert_eq!(
            quote.verify(&key, &[9; _], &state.register),
            Err(Error::Nonce)
        );
        assert_eq!(quote.verify(&key, &nonce, &[9; _]), Err(Error::Register));
        for at in (0..quote.message.len()).step_by(7) {
            let mut altered = quote;
            altered.message[at] ^= 1;
            assert_eq!(
                altered.verify(&key, &nonce, &state.register),
                Err(Error::Signature)
            );
        }
        let overflowed = signer.quote(&State { lost: 1, ..state }, &nonce, 4);
        assert_eq!(overflowed.verify(&key, &nonce, &state.register), Ok(false));
    }
}
