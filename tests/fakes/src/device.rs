//! A device for tests and benchmarks of the proxy alone: the monitor's own link and quote code, with
//! a verdict and a list that the caller chooses.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use anyhow::{Context, Result};
use bartizan_abi::identity::Identity;
use bartizan_abi::mailbox::{Frame, ToAgent, ToMonitor};
use bartizan_abi::management::{ManagementRequest, ManagementResponse, Overview};
use bartizan_abi::measure::{Entry, State, name};
use bartizan_abi::wire::{Finding, Introduction, MAX_MESSAGE, Report, Request, Source, Status};
use bartizan_attestation::{AllowList, Measured, Omissions, Reference, extended, template_hash};
use bartizan_keys::proxy_key::Keys;
use bartizan_link::{DeviceLink, Respond};
use bartizan_quote::Signer;

use crate::board::Booted;

/// The finding that [`Simulated::tamper`] latches, as the proxy words it.
pub const FINDING: &str = "kernel code changed, address 0x41234567";

/// The reference values of a device whose kernel's digest is all this byte.
pub fn reference(kernel: u8) -> Reference {
    let measured = |(name, byte): (&str, u8)| Measured {
        name: name.into(),
        sha256: [byte; _],
    };
    let boot = [("boot_aggregate", 0), ("linux/kernel", kernel)]
        .map(measured)
        .into();
    Reference {
        version: Reference::VERSION,
        boot,
        carried: AllowList::default(),
        allowed: None,
        omitted: Some(Omissions::default()),
    }
}

/// Writes a new key file for the proxy, and returns the identity that goes with it.
pub fn provision(path: &Path) -> Result<Identity> {
    let (keys, identity) = Keys::generate([0; _])?;
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?
        .write_all(keys.encode().as_bytes())?;
    Ok(identity)
}

/// One boot of one device.
pub struct Simulated {
    link: DeviceLink,
    /// What it knows.
    pub state: DeviceState,
}

/// All that a [`Simulated`] answers from.
pub struct DeviceState {
    /// What its replies say.
    pub status: Status,
    /// What it signs quotes with.
    pub signer: Signer,
    /// What it has measured, as it sends it.
    pub list: Vec<u8>,
    /// What it signs.
    pub measured: State,
    /// What it says that its console has shown.
    pub console: Vec<u8>,
    /// An entry to add just after the next quote.
    pub late_entry: Option<&'static str>,
    /// Every management request so far.
    pub requests: Vec<ManagementRequest>,
    /// What its quotes give as the time since the board was reset.
    pub uptime_ms: u64,
    /// Whether it is of a release that knows neither of the requests about what it lists again.
    pub is_old: bool,
    /// Its card and its updater, if it is a release.
    pub release: Option<Booted>,
}

impl DeviceState {
    /// Lists a file whose digest is all this byte.
    pub fn measure(&mut self, name: &str, byte: u8) {
        let entry = Entry {
            digest: [byte; _],
            name: name.as_bytes(),
        };
        entry.record(|bytes| self.list.extend(bytes));
        let register = extended(&self.measured.register, &template_hash(&entry));
        self.measured = State {
            register,
            entries: self.measured.entries + 1,
            bytes: self.list.len() as u64,
            lost: 0,
        };
    }

    /// Brings a release's card up to date with the verdict and the list, as its monitor does by itself.
    pub fn store(&mut self) -> Result<()> {
        let release = self.release.as_mut().context("it has no card")?;
        let verdict = self.status.finding.map(|it| (it, self.status.detail));
        if verdict != release.updater.verdict() {
            (release.updater).store_verdict(verdict, &mut release.hardware)?;
        }
        Ok(release.store(&self.list)?)
    }

    fn respond(&mut self, request: Option<Request<'_>>, out: &mut [u8; MAX_MESSAGE]) -> usize {
        if let (Some(Request::Update(step)), Some(release)) = (request, &mut self.release) {
            return Report::Update(release.respond(step)).encode(out).len();
        }
        let Some(Request::Management(request)) = request else {
            return self.status.respond(request, out);
        };
        self.requests.push(request);
        if let Some(Booted {
            updater, hardware, ..
        }) = &mut self.release
            && let Some(response) = updater.backlog().respond(request, &mut [0; _], hardware)
        {
            return response.encode(out).len();
        }
        let quote;
        let response = match request {
            ManagementRequest::Quote(nonce) => {
                let state = self.measured;
                quote = self.signer.quote(&state, &nonce, self.uptime_ms);
                self.late_entry
                    .take()
                    .into_iter()
                    .for_each(|name| self.measure(name, 1));
                ManagementResponse::Quote(state, &quote.message, quote.signature)
            }
            ManagementRequest::Fetch(offset) => {
                let rest = self.list.get(offset as usize..).unwrap_or_default();
                ManagementResponse::Entries(
                    &rest[..rest.len().min(ManagementResponse::MAX_ENTRIES)],
                )
            }
            ManagementRequest::Describe => ManagementResponse::Overview(Overview {
                firmware: b"simulated",
                console: &self.console,
                ..Overview::default()
            }),
            ManagementRequest::Release { .. } => {
                self.status.finding = None;
                ManagementResponse::Released(self.measured.entries)
            }
            ManagementRequest::ShutdownStored => ManagementResponse::ShutdownStored,
            ManagementRequest::Retire(_) | ManagementRequest::ListEachPath if self.is_old => {
                let report = Report::Unsupported(request.kind(), self.status);
                return report.encode(out).len();
            }
            ManagementRequest::Retire(digest) => {
                self.measure(name::RETIRED, digest[0]);
                ManagementResponse::Retired
            }
            ManagementRequest::ListEachPath => ManagementResponse::ListsEachPath,
            ManagementRequest::Backlog(_) | ManagementRequest::Judged(_) => {
                ManagementResponse::Denied(request.kind())
            }
        };
        response.encode(out).len()
    }
}

/// What goes on the connection for a datagram to the agent.
fn relayed(datagram: Option<&[u8]>) -> Option<Vec<u8>> {
    match ToAgent::decode(datagram?)? {
        ToAgent::Frame(_, frame) => Some([&frame.prefix(), frame.bytes()].concat()),
        _ => None,
    }
}

impl Simulated {
    /// A healthy device that has booted the release of [`reference`]`(kernel)`.
    pub fn boot(identity: &Identity, kernel: u8) -> Result<Self> {
        let mut state = DeviceState {
            status: Status {
                reference: true,
                check_age_ms: Some(0),
                generation: 1,
                payload_version: 1,
                ..Status::default()
            },
            signer: Signer::new(&identity.device_secret),
            list: Vec::new(),
            measured: State::default(),
            console: Vec::new(),
            late_entry: None,
            requests: Vec::new(),
            uptime_ms: 3_600_000,
            is_old: false,
            release: None,
        };
        reference(kernel)
            .boot
            .iter()
            .for_each(|entry| state.measure(&entry.name, entry.sha256[0]));
        Ok(Self {
            link: DeviceLink::new(identity, &bartizan_keys::random()?)?,
            state,
        })
    }

    /// A device that runs `release`, whose kernel's digest is its version. It is healthy unless its card
    /// holds a finding.
    pub fn of_release(identity: &Identity, mut release: Booted) -> Result<Self> {
        let mut device = Self::boot(identity, release.version as u8)?;
        device.link.introduction.flags =
            Introduction::TAKES_UPDATES | release.updater.backlog().flags();
        device.state.status.finding = release.updater.verdict().map(|(finding, _)| finding);
        device.state.release = Some(release);
        Ok(device)
    }

    /// The first bytes on a new connection.
    pub fn greet(&mut self) -> Option<Vec<u8>> {
        relayed(
            self.link
                .handle(ToMonitor::Opened(0), &self.state.status, &mut [0; _]),
        )
    }

    /// The bytes that answer a frame, unless the connection is to end.
    pub fn answer(&mut self, frame: &[u8]) -> Option<Vec<u8>> {
        let respond = |request: Option<Request<'_>>, out: &mut [u8; MAX_MESSAGE]| {
            self.state.respond(request, out)
        };
        relayed(self.link.handle(
            ToMonitor::Frame(0, Frame::new(frame)?),
            respond,
            &mut [0; _],
        ))
    }

    /// The bytes that say something unasked.
    pub fn tell(&mut self, news: ManagementResponse<'_>) -> Option<Vec<u8>> {
        relayed(self.link.tell(news.encode(&mut [0; _]), &mut [0; _]))
    }

    /// Latches [`FINDING`], and returns the alert.
    pub fn tamper(&mut self) -> Option<Vec<u8>> {
        self.state.status.finding = Some(Finding::new(Source::KERNEL_CODE, 0x4123_4567));
        let alert = Report::Alert(self.state.status);
        relayed(self.link.tell(alert.encode(&mut [0; _]), &mut [0; _]))
    }
}

/// A [`Simulated`] that a thread answers for. Dropping it cuts the power.
pub struct Running {
    device: Arc<Mutex<Simulated>>,
    stream: TcpStream,
    thread: Option<thread::JoinHandle<Option<()>>>,
}

impl Running {
    /// Connects `device` to a proxy's listener.
    pub fn connect(device: Simulated, proxy: SocketAddr) -> Result<Self> {
        Self::start(Arc::new(Mutex::new(device)), proxy)
    }

    /// Connects the same boot anew.
    pub fn reconnect(&mut self, proxy: SocketAddr) -> Result<()> {
        self.hang_up();
        *self = Self::start(self.device.clone(), proxy)?;
        Ok(())
    }

    fn start(device: Arc<Mutex<Simulated>>, proxy: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(proxy)?;
        stream.set_nodelay(true)?;
        let mut running = Self {
            device: device.clone(),
            stream: stream.try_clone()?,
            thread: None,
        };
        running.send(Simulated::greet)?;
        running.thread = Some(thread::spawn(move || {
            loop {
                let mut prefix = [0; 2];
                (&stream).read_exact(&mut prefix).ok()?;
                let mut frame = vec![0; Frame::length(prefix)?];
                (&stream).read_exact(&mut frame).ok()?;
                let mut device = device.lock().ok()?;
                (&stream).write_all(&device.answer(&frame)?).ok()?;
            }
        }));
        Ok(running)
    }

    /// The device, which answers nothing while this is held.
    pub fn lock(&self) -> MutexGuard<'_, Simulated> {
        self.device.lock().expect("its thread does not panic")
    }

    /// Sends what `make` returns.
    pub fn send(&self, make: impl FnOnce(&mut Simulated) -> Option<Vec<u8>>) -> Result<()> {
        let mut device = self.lock();
        Ok((&self.stream).write_all(&make(&mut device).context("it has no session")?)?)
    }

    /// Whether the proxy has hung up.
    pub fn is_cut_off(&self) -> bool {
        self.thread
            .as_ref()
            .is_none_or(thread::JoinHandle::is_finished)
    }

    /// Ends the connection.
    pub fn hang_up(&mut self) {
        // This fails only if the proxy has hung up first.
        let _ = self.stream.shutdown(Shutdown::Both);
        self.thread.take().map(thread::JoinHandle::join);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.hang_up();
    }
}
