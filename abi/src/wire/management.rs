//! The [`wire`](crate::wire) messages of attestation and administration.
//!
//! Each [`ManagementRequest`] gets the [`ManagementResponse`] of the same kind, and the proxy sends one
//! at a time. A device that lacks a kind says [`Unsupported`](crate::wire::Report::Unsupported). In
//! the table, *counted* bytes follow a 2-byte length.
//!
//! | Kind | The request's body | The response's body |
//! |---|---|---|
//! | 17, quote | A nonce of 32 bytes | The [`State`] in 56 bytes, a counted `TPMS_ATTEST`, a signature of 64 bytes |
//! | 18, fetch | An offset in the measurement list, in 8 bytes | Counted bytes of the list |
//! | 19, describe | Empty | The policy's version in 8 bytes, then the other fields of an [`Overview`], each counted |
//! | 20, release | A random number in 8 bytes, then 1 to restart or else 0 | The list's count of entries, in 8 bytes |
//! | 21, shutdown stored | Empty | Empty |
//! | 22, shutdown notice | Never requested | Empty |
//! | 23, list grew | Never requested | Empty |
//! | 24, denied | Never requested | The kind of the request that the policy denies |
//! | 25, retire | A digest of 32 bytes | Empty |
//! | 26, list each path | Empty | Empty |
//! | 27, backlog | Where to read, in 4 bytes; 0 at first | Where to go on, or all ones at the end; counted entries |
//! | 28, judged | A length of the measurement list, in 8 bytes | Empty |
//! | 29, failure | Never requested | A [`Failure`] |

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::session::{MAX_MESSAGE, Nonce};
use crate::base::MAX_NAME;
use crate::base::codec::{join, take};
use crate::hypercall::measure::{Digest, State};
use crate::hypercall::supervision::Failure;

const QUOTE: u8 = 17;
const FETCH: u8 = 18;
const DESCRIBE: u8 = 19;
const RELEASE: u8 = 20;
const SHUTDOWN_STORED: u8 = 21;
const SHUTDOWN_NOTICE: u8 = 22;
const LIST_GREW: u8 = 23;
const DENIED: u8 = 24;
const RETIRE: u8 = 25;
const LIST_EACH_PATH: u8 = 26;
const BACKLOG: u8 = 27;
const JUDGED: u8 = 28;
const FAILURE: u8 = 29;

/// From the proxy to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManagementRequest {
    /// Sign the register and this nonce.
    Quote(Nonce),
    /// Send some of the list, from this byte on.
    Fetch(u64),
    /// Send an [`Overview`].
    Describe,
    /// Clear the verdict. A repeat of the last `id` is answered again and does nothing.
    Release {
        /// A random number that tells this release from others.
        id: u64,
        /// Whether to boot the relaying domain afresh first.
        restart: bool,
    },
    /// The proxy has stored a [`ManagementResponse::ShutdownNotice`], so the power may go.
    ShutdownStored,
    /// [`RETIRE`](crate::measure::RETIRE) this digest.
    Retire(Digest),
    /// List a file under each of its paths, until the board resets. A repeat does nothing.
    ListEachPath,
    /// Send some of the entries that earlier boots have left on the card, from this place on.
    Backlog(u32),
    /// The card need not keep those, nor this boot's up to this byte of the list.
    Judged(u64),
}

impl ManagementRequest {
    /// The message's first byte.
    pub fn kind(&self) -> u8 {
        match self {
            Self::Quote(_) => QUOTE,
            Self::Fetch(_) => FETCH,
            Self::Describe => DESCRIBE,
            Self::Release { .. } => RELEASE,
            Self::ShutdownStored => SHUTDOWN_STORED,
            Self::Retire(_) => RETIRE,
            Self::ListEachPath => LIST_EACH_PATH,
            Self::Backlog(_) => BACKLOG,
            Self::Judged(_) => JUDGED,
        }
    }

    /// The outer `None` is for a body that is cut short, and the inner for another kind.
    pub(crate) fn decode(kind: u8, body: &mut &[u8]) -> Option<Option<Self>> {
        Some(Some(match kind {
            QUOTE => Self::Quote(take(body)?),
            FETCH => Self::Fetch(take(body)?),
            DESCRIBE => Self::Describe,
            RELEASE => Self::Release {
                id: take(body)?,
                restart: take::<u8>(body)? == 1,
            },
            SHUTDOWN_STORED => Self::ShutdownStored,
            RETIRE => Self::Retire(take(body)?),
            LIST_EACH_PATH => Self::ListEachPath,
            BACKLOG => Self::Backlog(take(body)?),
            JUDGED => Self::Judged(take(body)?),
            _ => return Some(None),
        }))
    }

    pub(crate) fn encode<'o>(&self, out: &'o mut [u8; MAX_MESSAGE]) -> &'o [u8] {
        let kind = &[self.kind()];
        match self {
            Self::Quote(nonce) => join(out, &[kind, nonce]),
            Self::Fetch(offset) | Self::Judged(offset) => join(out, &[kind, offset.as_bytes()]),
            Self::Backlog(place) => join(out, &[kind, place.as_bytes()]),
            Self::Release { id, restart } => join(out, &[kind, id.as_bytes(), restart.as_bytes()]),
            Self::Retire(digest) => join(out, &[kind, digest]),
            Self::Describe | Self::ShutdownStored | Self::ListEachPath => join(out, &[kind]),
        }
    }
}

/// One domain, in the terms of [`control::Status`](crate::control::Status).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Domain {
    /// ASCII, padded with zeros.
    pub name: [u8; MAX_NAME],
    /// One of [`role`](crate::image::role).
    pub role: u8,
    /// One of [`state`](crate::control::state).
    pub state: u8,
    /// A bit for each physical core that it has.
    pub cores: u8,
    /// One of [`reset`](crate::control::reset).
    pub last_reset: u8,
    /// How many times it has booted.
    pub boots: U64,
}

/// What a monitor can tell of its device. It has only what the policy lets the monitor read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Overview<'a> {
    /// The version of the policy in force.
    pub policy_version: u64,
    /// Bartizan's version.
    pub firmware: &'a [u8],
    /// The [`Domain`]s, end to end.
    pub domains: &'a [u8],
    /// The last that the watched domain wrote to its console.
    pub console: &'a [u8],
}

/// From the device to the proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManagementResponse<'a> {
    /// The state that was signed, a `TPMS_ATTEST`, and its signature's `r` and `s`.
    Quote(State, &'a [u8], [u8; 64]),
    /// Up to [`Self::MAX_ENTRIES`] bytes of the list, which may end within a record.
    Entries(&'a [u8]),
    /// The response to [`ManagementRequest::Describe`].
    Overview(Overview<'a>),
    /// The verdict is cleared, and the list had so many entries then.
    Released(u64),
    /// The response to [`ManagementRequest::ShutdownStored`].
    ShutdownStored,
    /// Unasked: the relaying domain is shutting down, and a last check has found nothing.
    ShutdownNotice,
    /// Unasked: there are entries that the last quote did not cover.
    ListGrew,
    /// The policy denies the monitor what the request of this kind needs.
    Denied(u8),
    /// The response to [`ManagementRequest::Retire`].
    Retired,
    /// The response to [`ManagementRequest::ListEachPath`].
    ListsEachPath,
    /// Where to go on, unless these are the last, and whole entries. There are none while Linux has
    /// the card.
    Backlog(Option<u32>, &'a [u8]),
    /// The response to [`ManagementRequest::Judged`].
    Judged,
    /// Unasked: a domain has faulted, or its watchdog has expired.
    Failure(&'a [u8; size_of::<Failure>()]),
}

impl<'a> ManagementResponse<'a> {
    /// The most bytes of the list in one response.
    pub const MAX_ENTRIES: usize = 4000;

    /// Whether a report that starts with `kind` is one of these.
    pub fn has_kind(kind: u8) -> bool {
        (QUOTE..=FAILURE).contains(&kind)
    }

    /// Reads a decrypted message, or returns `None` if it is cut short or of another kind.
    pub fn decode(message: &'a [u8]) -> Option<Self> {
        let (&kind, mut body) = message.split_first()?;
        let body = &mut body;
        let counted = |body: &mut &'a [u8]| {
            let length = take::<u16>(body)?;
            body.split_off(..usize::from(length))
        };
        Some(match kind {
            QUOTE => Self::Quote(take(body)?, counted(body)?, take(body)?),
            FETCH => Self::Entries(counted(body)?),
            DESCRIBE => Self::Overview(Overview {
                policy_version: take(body)?,
                firmware: counted(body)?,
                domains: counted(body)?,
                console: counted(body)?,
            }),
            RELEASE => Self::Released(take(body)?),
            SHUTDOWN_STORED => Self::ShutdownStored,
            SHUTDOWN_NOTICE => Self::ShutdownNotice,
            LIST_GREW => Self::ListGrew,
            DENIED => Self::Denied(take(body)?),
            RETIRE => Self::Retired,
            LIST_EACH_PATH => Self::ListsEachPath,
            BACKLOG => {
                let next = Some(take(body)?).filter(|&next| next != u32::MAX);
                Self::Backlog(next, counted(body)?)
            }
            JUDGED => Self::Judged,
            FAILURE => Self::Failure(body.first_chunk()?),
            _ => return None,
        })
    }

    /// Writes the message into `out`, and returns the part that it fills.
    pub fn encode<'o>(&self, out: &'o mut [u8; MAX_MESSAGE]) -> &'o [u8] {
        let count = |bytes: &[u8]| (bytes.len() as u16).to_le_bytes();
        match *self {
            Self::Quote(state, message, signature) => join(
                out,
                &[
                    &[QUOTE],
                    state.as_bytes(),
                    &count(message),
                    message,
                    &signature,
                ],
            ),
            Self::Entries(bytes) => join(out, &[&[FETCH], &count(bytes), bytes]),
            Self::Overview(Overview {
                policy_version,
                firmware,
                domains,
                console,
            }) => {
                let [first, second, third] = [firmware, domains, console].map(count);
                let version = policy_version.as_bytes();
                join(
                    out,
                    &[
                        &[DESCRIBE],
                        version,
                        &first,
                        firmware,
                        &second,
                        domains,
                        &third,
                        console,
                    ],
                )
            }
            Self::Released(entries) => join(out, &[&[RELEASE], entries.as_bytes()]),
            Self::ShutdownStored => join(out, &[&[SHUTDOWN_STORED]]),
            Self::ShutdownNotice => join(out, &[&[SHUTDOWN_NOTICE]]),
            Self::ListGrew => join(out, &[&[LIST_GREW]]),
            Self::Denied(kind) => join(out, &[&[DENIED, kind]]),
            Self::Retired => join(out, &[&[RETIRE]]),
            Self::ListsEachPath => join(out, &[&[LIST_EACH_PATH]]),
            Self::Backlog(next, entries) => {
                let next = next.unwrap_or(u32::MAX);
                join(
                    out,
                    &[&[BACKLOG], next.as_bytes(), &count(entries), entries],
                )
            }
            Self::Judged => join(out, &[&[JUDGED]]),
            Self::Failure(failure) => join(out, &[&[FAILURE], failure]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Request;

    #[test]
    fn each_message_may_grow_but_not_shrink() {
        let overview = Overview {
            policy_version: 3,
            firmware: b"1.2",
            domains: &[4; 36],
            console: b"login:",
        };
        for response in [
            ManagementResponse::Quote(State::default(), b"message", [5; 64]),
            ManagementResponse::Entries(&[6; ManagementResponse::MAX_ENTRIES]),
            ManagementResponse::Overview(overview),
            ManagementResponse::Released(7),
            ManagementResponse::ShutdownStored,
            ManagementResponse::ShutdownNotice,
            ManagementResponse::ListGrew,
            ManagementResponse::Denied(QUOTE),
            ManagementResponse::Retired,
            ManagementResponse::ListsEachPath,
            ManagementResponse::Backlog(Some(3), &[8; ManagementResponse::MAX_ENTRIES]),
            ManagementResponse::Backlog(None, &[]),
            ManagementResponse::Judged,
            ManagementResponse::Failure(&[9; _]),
        ] {
            let mut out = [0xAA; _];
            let length = response.encode(&mut out).len();
            assert!(ManagementResponse::has_kind(out[0]));
            for cut in 0..length + 8 {
                assert_eq!(
                    ManagementResponse::decode(&out[..cut]),
                    (cut >= length).then_some(response)
                );
            }
        }
        let release = ManagementRequest::Release {
            id: 9,
            restart: true,
        };
        for request in [
            ManagementRequest::Quote([1; _]),
            ManagementRequest::Fetch(2),
            ManagementRequest::Describe,
            release,
            ManagementRequest::ShutdownStored,
            ManagementRequest::Retire([3; _]),
            ManagementRequest::ListEachPath,
            ManagementRequest::Backlog(4),
            ManagementRequest::Judged(5),
        ] {
            let request = Request::Management(request);
            let mut out = [0xAA; _];
            let length = request.encode(&mut out).len();
            for cut in 0..length + 8 {
                assert_eq!(
                    Request::decode(&out[..cut]),
                    (cut >= length).then_some(request)
                );
            }
        }
    }
}
