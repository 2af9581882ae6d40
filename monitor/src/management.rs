//! Responds to the proxy's management requests: quotes, the measurement list, an overview of the
//! device, and releasing the verdict.
//!
//! A request has been authenticated by the link before it comes here. Each gets exactly one response,
//! which is `Denied` if the hypervisor's policy withholds what the request needs.

use bartizan_abi::control::{self, Refusal, Reply, Request, operation};
use bartizan_abi::identity::Key;
use bartizan_abi::image::MAX_DOMAINS;
use bartizan_abi::management::{Domain, ManagementRequest, ManagementResponse, Overview};
use bartizan_abi::policy;
use bartizan_abi::wire::{MAX_MESSAGE, Nonce};
use bartizan_quote::Signer;
use heapless::Vec;
use zerocopy::{FromBytes, IntoBytes};

use crate::platform::{CONSOLE, Platform};
use crate::watch::Watch;

type Message = [u8; MAX_MESSAGE];

pub struct Management {
    signer: Signer,
    /// How many extends this session's last quote covered, until the proxy is told of more.
    quoted: Option<u64>,
    /// The last release, and how many entries there were then.
    released: Option<(u64, u64)>,
    /// The hypervisor has been told to. Telling it again would list everything again.
    lists_each_path: bool,
}

impl Management {
    pub fn new(device_secret: &Key) -> Self {
        Self {
            signer: Signer::new(device_secret),
            quoted: None,
            released: None,
            lists_each_path: false,
        }
    }

    /// Encodes the response to `request`, and returns its length.
    pub fn respond(
        &mut self,
        request: ManagementRequest,
        watch: &mut Watch,
        platform: &mut impl Platform,
        out: &mut Message,
    ) -> usize {
        let length = match request {
            ManagementRequest::Quote(nonce) => self.quote(&nonce, platform, out),
            ManagementRequest::Fetch(offset) => {
                let list = &mut [0; ManagementResponse::MAX_ENTRIES];
                let length = platform.read_list(offset, list);
                length.map(|length| {
                    ManagementResponse::Entries(&list[..length])
                        .encode(out)
                        .len()
                })
            }
            ManagementRequest::Describe => Some(describe(platform, out)),
            ManagementRequest::Release { id, restart } => (self
                .release(id, restart, watch, platform))
            .map(|entries| ManagementResponse::Released(entries).encode(out).len()),
            ManagementRequest::ShutdownStored => {
                watch.shutdown.stored_by_proxy();
                Some(ManagementResponse::ShutdownStored.encode(out).len())
            }
            ManagementRequest::Retire(digest) => platform
                .retire(&digest)
                .map(|()| ManagementResponse::Retired.encode(out).len()),
            ManagementRequest::ListEachPath => {
                self.lists_each_path = self.lists_each_path || platform.list_anew(true).is_some();
                self.lists_each_path
                    .then(|| ManagementResponse::ListsEachPath.encode(out).len())
            }
            // Only a release has a card.
            ManagementRequest::Backlog(_) | ManagementRequest::Judged(_) => None,
        };
        length.unwrap_or_else(|| ManagementResponse::Denied(request.kind()).encode(out).len())
    }

    fn quote(
        &mut self,
        nonce: &Nonce,
        platform: &mut impl Platform,
        out: &mut Message,
    ) -> Option<usize> {
        let state = platform.read_state()?;
        self.quoted = Some(state.entries + state.lost);
        let quote = self
            .signer
            .quote(&state, nonce, platform.now().as_millis() as u64);
        Some(
            ManagementResponse::Quote(state, &quote.message, quote.signature)
                .encode(out)
                .len(),
        )
    }

    fn release(
        &mut self,
        id: u64,
        restart: bool,
        watch: &mut Watch,
        platform: &mut impl Platform,
    ) -> Option<u64> {
        if self.released.is_none_or(|(last, _)| last != id) {
            // What waits happened before the release.
            while let Some((finding, detail)) = platform.take_alarm() {
                watch.alarm(finding, detail, platform);
            }
            platform.release(restart).ok()?;
            watch.release(platform);
            // After a restart the proxy passes over the entries so far, so none of them may stand
            // for a program that runs again.
            let entries = if restart {
                platform.list_anew(false)
            } else {
                platform.read_state().map(|state| state.entries)
            };
            self.released = Some((id, entries.unwrap_or(0)));
        }
        self.released.map(|(_, entries)| entries)
    }

    /// Whether there are entries that the last quote did not cover. True once for each quote.
    pub fn take_growth(&mut self, platform: &mut impl Platform) -> bool {
        let has_grown = |quoted: &mut u64| {
            platform
                .read_state()
                .is_none_or(|now| now.entries + now.lost != *quoted)
        };
        self.quoted.take_if(has_grown).is_some()
    }
}

fn describe(platform: &mut impl Platform, out: &mut Message) -> usize {
    let mut domains = Vec::<Domain, MAX_DOMAINS>::new();
    for index in 0..MAX_DOMAINS as u32 {
        match control_request::<control::Status>(platform, operation::STATUS, index) {
            Ok(status) => domains.extend([Domain {
                name: status.name,
                role: status.role as u8,
                state: status.state as u8,
                cores: status.cores as u8,
                last_reset: status.last_reset as u8,
                boots: status.boots.into(),
            }]),
            Err(Some(Refusal::Denied)) => {}
            Err(_) => break,
        }
    }
    let policy =
        control_request::<policy::Status>(platform, policy::operation::STATUS, control::CALLER);
    let console = &mut [0; CONSOLE];
    let (length, _) = platform.read_console(console).unwrap_or_default();
    let overview = Overview {
        policy_version: policy.map_or(0, |status| status.version),
        firmware: env!("CARGO_PKG_VERSION").as_bytes(),
        domains: domains.as_bytes(),
        console: &console[..length],
    };
    ManagementResponse::Overview(overview).encode(out).len()
}

/// Makes a control request that has no data.
fn control_request<T: FromBytes>(
    platform: &mut impl Platform,
    operation: u16,
    domain: u32,
) -> Result<T, Option<Refusal>> {
    let request = Request {
        version: control::VERSION,
        operation,
        domain,
        ..Request::default()
    };
    let buffer = &mut [0; 512];
    buffer[..size_of::<Request>()].copy_from_slice(request.as_bytes());
    let length = platform.control(buffer, size_of::<Request>()).ok_or(None)?;
    let (reply, data) = Reply::read_from_prefix(&buffer[..length]).or(Err(None))?;
    let data = T::read_from_prefix(data)
        .ok()
        .filter(|_| reply.refusal == 0);
    data.map(|(value, _)| value)
        .ok_or(Refusal::from_code(reply.refusal))
}
