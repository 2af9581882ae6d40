//! Moving pages between frames and the store, so that no change made there goes unnoticed.
//!
//! Each page has a [`Record`] in local memory, which is replaced at every write-back. So a changed
//! page, another page in its place and an older version of it all fail alike. The cryptography
//! works on the frame alone: the store is read once, before any check, and is never given
//! plaintext that is meant to be secret.

use aes_gcm::Aes256Gcm;
use aes_gcm::aead::consts::{U12, U16};
use aes_gcm::aead::{AeadInOut, KeyInit};
use bartizan_abi::image::PAGE;
use bartizan_abi::pager::{Primitive, RECORD_BYTES};
use blake2::Blake2b256;
use chacha20poly1305::ChaCha20Poly1305;
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::{Job, Page};

/// What a page holds.
pub type PageBytes = [u8; PAGE as usize];

/// A page's digest, or its tag and version.
pub type Record = [u8; RECORD_BYTES as usize];

/// A [`Record`] with a tag.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Seal {
    tag: [u8; 16],
    version: u64,
    unused: u64,
}

/// Where pages are when they are not resident.
pub trait Store {
    /// Copies out whatever is there now.
    fn read(&mut self, page: Page, into: &mut PageBytes);
    /// Copies in.
    fn write(&mut self, page: Page, bytes: &PageBytes);
    /// The page's record, which is as far out of reach as the frames are.
    fn record(&mut self, page: Page) -> &mut Record;
}

/// The store did not give back what was put in for this page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tampered(pub Page);

#[expect(clippy::large_enum_variant, reason = "there is one, and no heap")]
enum Scheme {
    Sha256,
    Blake2b,
    AesGcm(Aes256Gcm),
    ChaCha20Poly1305(ChaCha20Poly1305),
    Poly1305(ChaCha20Poly1305),
}

/// The cryptography of one boot of one domain.
pub struct PageSealer {
    scheme: Scheme,
    /// How many pages have been written back. Each takes the next number as its version and nonce.
    written: u64,
}

impl PageSealer {
    /// No other sealer may ever have the same `key`.
    pub fn new(primitive: Primitive, key: &[u8; 32]) -> Self {
        let scheme = match primitive {
            Primitive::Sha256 => Scheme::Sha256,
            Primitive::Blake2b => Scheme::Blake2b,
            Primitive::AesGcm => Scheme::AesGcm(KeyInit::new(key.into())),
            Primitive::ChaCha20Poly1305 => Scheme::ChaCha20Poly1305(KeyInit::new(key.into())),
            Primitive::Poly1305 => Scheme::Poly1305(KeyInit::new(key.into())),
        };
        Self { scheme, written: 0 }
    }

    /// Carries out `job`, whose frame is `frame`. After an error the frame holds zeros.
    pub fn run(
        &mut self,
        job: Job,
        frame: &mut PageBytes,
        store: &mut impl Store,
    ) -> Result<(), Tampered> {
        if let Some(page) = job.write_back {
            *store.record(page) = self.protect(frame);
            store.write(page, frame);
        }
        if let Some(page) = job.load {
            store.read(page, frame);
            if self.verify(frame, *store.record(page)) {
                return Ok(());
            }
        }
        frame.fill(0);
        job.load.map_or(Ok(()), |page| Err(Tampered(page)))
    }

    /// Makes `frame` fit for the store.
    fn protect(&mut self, frame: &mut PageBytes) -> Record {
        self.written = self.written.checked_add(1).expect("nonces never repeat");
        match &self.scheme {
            Scheme::Sha256 => Sha256::digest(frame).into(),
            Scheme::Blake2b => Blake2b256::digest(frame).into(),
            Scheme::AesGcm(cipher) => seal(cipher, &[], frame, self.written),
            Scheme::ChaCha20Poly1305(cipher) => seal(cipher, &[], frame, self.written),
            Scheme::Poly1305(cipher) => seal(cipher, frame, &mut [], self.written),
        }
    }

    /// Undoes [`Self::protect`], if `frame` is what that left.
    fn verify(&self, frame: &mut PageBytes, record: Record) -> bool {
        match &self.scheme {
            Scheme::Sha256 => Sha256::digest(frame) == record,
            Scheme::Blake2b => Blake2b256::digest(frame) == record,
            Scheme::AesGcm(cipher) => open(cipher, &[], frame, transmute!(record)),
            Scheme::ChaCha20Poly1305(cipher) => open(cipher, &[], frame, transmute!(record)),
            Scheme::Poly1305(cipher) => open(cipher, frame, &mut [], transmute!(record)),
        }
    }
}

trait Cipher: AeadInOut<NonceSize = U12, TagSize = U16> {}
impl<C: AeadInOut<NonceSize = U12, TagSize = U16>> Cipher for C {}

fn nonce(version: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&version.to_be_bytes());
    nonce
}

/// The tag covers both `plain` and `secret`, and the latter is encrypted.
fn seal(cipher: &impl Cipher, plain: &[u8], secret: &mut [u8], version: u64) -> Record {
    let tag = cipher.encrypt_inout_detached(&nonce(version).into(), plain, secret.into());
    transmute!(Seal {
        tag: tag.expect("a page is not too long").into(),
        version,
        unused: 0,
    })
}

fn open(cipher: &impl Cipher, plain: &[u8], secret: &mut [u8], seal: Seal) -> bool {
    let nonce = nonce(seal.version).into();
    let tag = seal.tag.into();
    (cipher.decrypt_inout_detached(&nonce, plain, secret.into(), &tag)).is_ok()
}
