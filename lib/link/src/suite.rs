//! Binds `noise-protocol` to X25519, AES-256-GCM and SHA-256, as section 12 of the Noise
//! specification names them.

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use bartizan_abi::identity::Key;
use noise_protocol::{Cipher, DH, Hash};
use sha2::Digest;
use x25519_dalek::x25519;

/// The bytes that encryption adds.
pub(crate) const TAG: usize = 16;

/// The public half of an X25519 secret key.
pub fn public_key(secret: &Key) -> Key {
    #[cfg(feature = "tables")]
    return x25519_dalek::PublicKey::from(&x25519_dalek::StaticSecret::from(*secret)).to_bytes();
    #[cfg(not(feature = "tables"))]
    x25519(*secret, x25519_dalek::X25519_BASEPOINT_BYTES)
}

pub(crate) enum X25519 {}

impl DH for X25519 {
    type Key = Key;
    type Pubkey = Key;
    type Output = Key;

    fn name() -> &'static str {
        "25519"
    }

    fn genkey() -> Key {
        unreachable!("every handshake is given its ephemeral key")
    }

    fn pubkey(secret: &Key) -> Key {
        public_key(secret)
    }

    fn dh(secret: &Key, public: &Key) -> Result<Key, ()> {
        let shared = x25519(*secret, *public);
        // A point of low order gives zero whatever the secret is.
        let bits = shared.iter().fold(0, |bits, byte| bits | byte);
        if bits == 0 { Err(()) } else { Ok(shared) }
    }
}

pub(crate) enum AesGcm {}

fn nonce(counter: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    nonce
}

impl Cipher for AesGcm {
    type Key = [u8; 32];

    fn name() -> &'static str {
        "AESGCM"
    }

    fn encrypt(key: &Self::Key, counter: u64, ad: &[u8], plain: &[u8], out: &mut [u8]) {
        out[..plain.len()].copy_from_slice(plain);
        Self::encrypt_in_place(key, counter, ad, out, plain.len());
    }

    fn encrypt_in_place(
        key: &Self::Key,
        counter: u64,
        ad: &[u8],
        buffer: &mut [u8],
        length: usize,
    ) -> usize {
        let (text, tag) = buffer[..length + TAG].split_at_mut(length);
        let computed = Aes256Gcm::new(key.into())
            .encrypt_inout_detached(&nonce(counter).into(), ad, text.into())
            .expect("a frame is far below GCM's limit");
        tag.copy_from_slice(&computed);
        length + TAG
    }

    fn decrypt(
        key: &Self::Key,
        counter: u64,
        ad: &[u8],
        sealed: &[u8],
        out: &mut [u8],
    ) -> Result<(), ()> {
        let (text, tag) = sealed.split_last_chunk().ok_or(())?;
        out.copy_from_slice(text);
        unseal(key, counter, ad, out, tag)
    }

    fn decrypt_in_place(
        key: &Self::Key,
        counter: u64,
        ad: &[u8],
        buffer: &mut [u8],
        length: usize,
    ) -> Result<usize, ()> {
        let (text, tag) = buffer[..length].split_last_chunk_mut().ok_or(())?;
        unseal(key, counter, ad, text, tag).map(|()| text.len())
    }
}

fn unseal(key: &Key, counter: u64, ad: &[u8], text: &mut [u8], tag: &[u8; TAG]) -> Result<(), ()> {
    Aes256Gcm::new(key.into())
        .decrypt_inout_detached(&nonce(counter).into(), ad, text.into(), tag.into())
        .map_err(drop)
}

#[derive(Default)]
pub(crate) struct Sha256(sha2::Sha256);

impl Hash for Sha256 {
    type Block = [u8; 64];
    type Output = [u8; 32];

    fn name() -> &'static str {
        "SHA256"
    }

    fn input(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn result(&mut self) -> Self::Output {
        self.0.finalize_reset().into()
    }
}
