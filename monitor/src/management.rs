//! The proxy's errands: quotes, the list of measurements, an overview, and releasing the verdict.

use bartizan_abi::control::{self, Refusal, Reply, Request, operation};
use bartizan_abi::errand::{Answer, Domain, Errand, Overview};
use bartizan_abi::identity::Key;
use bartizan_abi::image::MAX_DOMAINS;
use bartizan_abi::policy;
use bartizan_abi::wire::{MAX_MESSAGE, Nonce};
use bartizan_quote::Signer;
use heapless::Vec;
use zerocopy::{FromBytes, IntoBytes};

use crate::watch::Watch;
use crate::{CONSOLE, Machine};

type Message = [u8; MAX_MESSAGE];

pub struct Errands {
    signer: Signer,
    /// How many extends this session's last quote covered, until the proxy is told of more.
    quoted: Option<u64>,
    /// The last release, and how many entries there were then.
    released: Option<(u64, u64)>,
}

impl Errands {
    pub fn new(device_secret: &Key) -> Self {
        Self {
            signer: Signer::new(device_secret),
            quoted: None,
            released: None,
        }
    }

    /// Encodes the answer to `errand`, and returns its length.
    pub fn run(
        &mut self,
        errand: Errand,
        watch: &mut Watch,
        machine: &mut impl Machine,
        out: &mut Message,
    ) -> usize {
        let length = match errand {
            Errand::Quote(nonce) => self.quote(&nonce, machine, out),
            Errand::Fetch(offset) => {
                let list = &mut [0; Answer::MAX_ENTRIES];
                let length = machine.read_list(offset, list);
                length.map(|length| Answer::Entries(&list[..length]).encode(out).len())
            }
            Errand::Describe => Some(describe(machine, out)),
            Errand::Release { id, restart } => (self.release(id, restart, watch, machine))
                .map(|entries| Answer::Released(entries).encode(out).len()),
            Errand::Dismiss => {
                watch.farewell.dismiss();
                Some(Answer::Dismissed.encode(out).len())
            }
        };
        length.unwrap_or_else(|| Answer::Denied(errand.kind()).encode(out).len())
    }

    fn quote(
        &mut self,
        nonce: &Nonce,
        machine: &mut impl Machine,
        out: &mut Message,
    ) -> Option<usize> {
        let state = machine.read_state()?;
        self.quoted = Some(state.entries + state.lost);
        let quote = self
            .signer
            .quote(&state, nonce, machine.now().as_millis() as u64);
        Some(
            Answer::Quote(state, &quote.message, quote.signature)
                .encode(out)
                .len(),
        )
    }

    fn release(
        &mut self,
        id: u64,
        restart: bool,
        watch: &mut Watch,
        machine: &mut impl Machine,
    ) -> Option<u64> {
        if self.released.is_none_or(|(last, _)| last != id) {
            // What waits happened before the release.
            while let Some((finding, detail)) = machine.take_alarm() {
                watch.alarm(finding, detail, machine);
            }
            machine.release(restart).ok()?;
            watch.release(machine);
            self.released = Some((id, machine.read_state().map_or(0, |state| state.entries)));
        }
        self.released.map(|(_, entries)| entries)
    }

    /// Whether there are entries that the last quote did not cover. True once for each quote.
    pub fn take_growth(&mut self, machine: &mut impl Machine) -> bool {
        let has_grown = |quoted: &mut u64| {
            machine
                .read_state()
                .is_none_or(|now| now.entries + now.lost != *quoted)
        };
        self.quoted.take_if(has_grown).is_some()
    }
}

fn describe(machine: &mut impl Machine, out: &mut Message) -> usize {
    let mut domains = Vec::<Domain, MAX_DOMAINS>::new();
    for index in 0..MAX_DOMAINS as u32 {
        match ask::<control::Status>(machine, operation::STATUS, index) {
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
    let policy = ask::<policy::Status>(machine, policy::operation::STATUS, control::CALLER);
    let console = &mut [0; CONSOLE];
    let (length, _) = machine.read_console(console).unwrap_or_default();
    let overview = Overview {
        policy_version: policy.map_or(0, |status| status.version),
        firmware: env!("CARGO_PKG_VERSION").as_bytes(),
        domains: domains.as_bytes(),
        console: &console[..length],
    };
    Answer::Overview(overview).encode(out).len()
}

/// Makes a control request that has no data.
fn ask<T: FromBytes>(
    machine: &mut impl Machine,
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
    let length = machine.control(buffer, size_of::<Request>()).ok_or(None)?;
    let (reply, data) = Reply::read_from_prefix(&buffer[..length]).or(Err(None))?;
    let data = T::read_from_prefix(data)
        .ok()
        .filter(|_| reply.refusal == 0);
    data.map(|(value, _)| value)
        .ok_or(Refusal::from_code(reply.refusal))
}
