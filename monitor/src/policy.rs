//! The runtime's part in access control: it verifies signed policies, and passes the audit log on.
//!
//! The pieces come from the hostile agent. They are copied into the runtime's own memory before the
//! signature is checked, so the hypervisor loads exactly the bytes that were verified.

use bartizan_abi::call::Error;
use bartizan_abi::monitor::Config;
use bartizan_abi::policy::{AUDIT_REPORT, MAX_FILE, MAX_LINE, Outcome, Piece};
use bartizan_abi::signed::{PublicKey, Unverified, purpose};
use bartizan_abi::wire::MAX_MESSAGE;
use ed25519_dalek::{Signature, VerifyingKey};

use crate::Platform;

/// Room for a signed policy, in the runtime's own memory.
pub type PolicyBuffer = [u8; MAX_FILE];

/// Gathers a policy from the agent, and has it loaded if it is sound.
pub struct PolicyLoader {
    key: PublicKey,
    /// Of the last policy that is known to have been in force.
    version: u64,
    buffer: &'static mut PolicyBuffer,
    /// The tag of the file in the buffer, and how much of it has come.
    upload: Option<(u32, usize)>,
}

impl PolicyLoader {
    pub fn new(config: &Config, buffer: &'static mut PolicyBuffer) -> Self {
        Self {
            key: config.policy_key,
            version: config.policy_version,
            buffer,
            upload: None,
        }
    }

    /// Takes a piece. Only a file's last one is answered.
    pub fn receive(&mut self, piece: Piece<'_>, platform: &mut impl Platform) -> Option<Outcome> {
        let start = piece.offset as usize;
        let total = piece.total as usize;
        let end = start + piece.bytes.len();
        let follows = start == 0 || self.upload == Some((piece.tag, start));
        let room = self.buffer.get_mut(start..end).filter(|_| follows);
        if let Some(room) = room {
            room.copy_from_slice(piece.bytes);
            self.upload = Some((piece.tag, end));
        }
        if end < total {
            return None;
        }
        let whole = self.upload.take_if(|upload| *upload == (piece.tag, total));
        Some(match whole {
            Some(_) => self.load(total, platform).err().unwrap_or(Outcome::LOADED),
            None if total > MAX_FILE => Outcome::NOT_SIGNED,
            None => Outcome::INTERRUPTED,
        })
    }

    fn load(&mut self, length: usize, platform: &mut impl Platform) -> Result<(), Outcome> {
        let key = VerifyingKey::from_bytes(&self.key).ok();
        let key = key.filter(|key| !key.is_weak()).ok_or(Outcome::NO_KEY)?;
        let file = Unverified::split(&self.buffer[..length], purpose::POLICY);
        let file = file.ok_or(Outcome::NOT_SIGNED)?;
        if file.header.signer != self.key {
            return Err(Outcome::WRONG_KEY);
        }
        let signature = Signature::from_bytes(file.signature);
        key.verify_strict(file.message, &signature)
            .or(Err(Outcome::ALTERED))?;
        let version = file.header.version.get();
        if version <= self.version {
            return Err(Outcome::NOT_NEWER);
        }
        match platform.load_policy(file.body, version) {
            Ok(Outcome::LOADED) => self.version = version,
            Ok(refusal) => return Err(refusal),
            Err(Error::Denied) => return Err(Outcome::DENIED),
            Err(_) => return Err(Outcome::MALFORMED),
        }
        Ok(())
    }
}

/// A report with as many of the audit log's lines as fit, if there are any.
pub fn audit_report<'a>(
    platform: &mut impl Platform,
    out: &'a mut [u8; MAX_MESSAGE],
) -> Option<&'a [u8]> {
    let [kind, lines @ ..] = &mut *out;
    let mut length = 0;
    *kind = AUDIT_REPORT;
    while let Some([line @ .., _]) = lines[length..].first_chunk_mut::<{ MAX_LINE + 1 }>()
        && let Some(taken) = platform.take_audit(line)
    {
        lines[length + taken] = b'\n';
        length += taken + 1;
    }
    (length > 0).then(|| &out[..=length])
}
