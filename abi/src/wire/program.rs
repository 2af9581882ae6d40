//! The [`mailbox`] datagrams by which the agent has a signed [program](crate::files::program)
//! installed, once it has [downloaded](crate::control::operation::DOWNLOAD) that.

use zerocopy::IntoBytes;

use super::mailbox::{self, Buffer};
use crate::base::codec::take;
use crate::files::program::HEAD;
use crate::hypercall::control::Refusal;

const DATAGRAM: u8 = 17;

/// From the agent. Its body is the index in 4 bytes, and then the head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The datagram's tag.
    pub tag: u32,
    /// The domain's index.
    pub domain: u32,
    /// The start of the signed program.
    pub head: [u8; HEAD],
}

impl Offer {
    /// `None` for any other datagram.
    pub fn decode(datagram: &[u8]) -> Option<Self> {
        let (DATAGRAM, tag, mut body) = mailbox::decode(datagram)? else {
            return None;
        };
        let domain = take(&mut body)?;
        let head = take(&mut body)?;
        Some(Self { tag, domain, head })
    }

    /// Writes the datagram into `out`, and returns the part that it fills.
    pub fn encode<'b>(&self, out: &'b mut Buffer) -> &'b [u8] {
        let start = mailbox::encode(out, DATAGRAM, self.tag, self.domain.as_bytes()).len();
        out[start..][..HEAD].copy_from_slice(&self.head);
        &out[..start + HEAD]
    }
}

/// From the runtime. Its body is one byte: zero, or the refusal's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The offer's tag.
    pub tag: u32,
    /// Whether the domain is restarting with the program.
    pub outcome: Result<(), Refusal>,
}

impl Answer {
    /// `None` for any other datagram.
    pub fn decode(datagram: &[u8]) -> Option<Self> {
        let (DATAGRAM, tag, &[code, ..]) = mailbox::decode(datagram)? else {
            return None;
        };
        let outcome = match code {
            0 => Ok(()),
            _ => Err(Refusal::from_code(code.into()).unwrap_or(Refusal::Unsupported)),
        };
        Some(Self { tag, outcome })
    }

    /// Writes the datagram into `out`, and returns the part that it fills.
    pub fn encode<'b>(&self, out: &'b mut Buffer) -> &'b [u8] {
        let code = self.outcome.err().map_or(0, |refusal| refusal as u8);
        mailbox::encode(out, DATAGRAM, self.tag, &[code])
    }
}
