//! Lending cores and managing sandboxes, by [`control`](bartizan_abi::control) requests.
//!
//! Domains are named by their index, and cores by their physical number.

use core::fmt;

use bartizan_abi::call;
use bartizan_abi::control::{MESSAGE_MAX, Refusal, Reply, Request, Status, VERSION, operation};
use bartizan_abi::image::{Load, MAX_DOMAINS};
use zerocopy::{FromBytes, IntoBytes};

/// The most data in one request.
const DATA_MAX: usize = MESSAGE_MAX - size_of::<Request>();

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The hypervisor understood it, and said no.
    Refused(Refusal),
    /// The call itself failed, or its reply makes no sense.
    Call(call::Error),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Refused(refusal) => refusal.fmt(f),
            Self::Call(error) => write!(f, "the control call failed: {error:?}"),
        }
    }
}

impl core::error::Error for Error {}

/// The means to make requests, with a buffer for one message.
pub struct Control {
    buffer: [u8; MESSAGE_MAX],
}

#[allow(unsafe_code)]
impl Control {
    /// # Safety
    ///
    /// Wherever the value is used, it must lie in RAM that is mapped one to one, write-back and
    /// inner-shareable: the hypervisor takes its address for a guest-physical one.
    pub const unsafe fn new() -> Self {
        Self {
            buffer: [0; MESSAGE_MAX],
        }
    }

    /// Makes any request, and returns the data of its reply.
    pub fn request(&mut self, request: &Request, data: &[u8]) -> Result<&[u8], Error> {
        let (header, rest) = self.buffer.split_at_mut(size_of::<Request>());
        let room = rest.get_mut(..data.len());
        (room.ok_or(Error::Refused(Refusal::Malformed))?).copy_from_slice(data);
        header.copy_from_slice(request.as_bytes());
        let length = header.len() + data.len();
        // SAFETY: `new` was promised that the buffer's address is its guest-physical one.
        let length = unsafe { crate::call::control(&mut self.buffer, length) };

        let reply = self.buffer.get(..length.map_err(Error::Call)?);
        let reply = reply.and_then(|reply| Reply::read_from_prefix(reply).ok());
        match reply.ok_or(Error::Call(call::Error::Invalid))? {
            (Reply { refusal: 0, .. }, data) => Ok(data),
            (Reply { refusal, .. }, _) => Err(Error::Refused(
                Refusal::from_code(refusal).unwrap_or(Refusal::Unsupported),
            )),
        }
    }
}

impl Control {
    /// Describes a domain, or with [`CALLER`](bartizan_abi::control::CALLER) this one.
    pub fn status(&mut self, domain: u32) -> Result<Status, Error> {
        let data = self.request(&request(operation::STATUS, domain, 0, 0), &[])?;
        let status = Status::read_from_prefix(data).map(|(status, _)| status);
        status.map_err(|_| Error::Call(call::Error::Invalid))
    }

    /// The index of the domain called `name`, if this one may see it.
    pub fn find(&mut self, name: &str) -> Option<u32> {
        (0..MAX_DOMAINS as u32).find(|&domain| {
            let status = self.status(domain);
            status.is_ok_and(|status| bartizan_abi::image::unpadded(&status.name) == name)
        })
    }

    /// Gives `sandbox` one of the base's cores, which the base has turned off.
    pub fn lend(&mut self, sandbox: u32, core: u32) -> Result<(), Error> {
        self.command(request(operation::LEND, sandbox, core, 0), &[])
    }

    /// Gives `sandbox` a core that another sandbox has.
    pub fn switch(&mut self, sandbox: u32, core: u32) -> Result<(), Error> {
        self.command(request(operation::SWITCH, sandbox, core, 0), &[])
    }

    /// Takes a core from `sandbox`, after which the base can turn it on.
    pub fn reclaim(&mut self, sandbox: u32, core: u32) -> Result<(), Error> {
        self.command(request(operation::RECLAIM, sandbox, core, 0), &[])
    }

    /// Has `sandbox` scrubbed and booted afresh, as soon as it has a core.
    pub fn restart(&mut self, sandbox: u32) -> Result<(), Error> {
        self.command(request(operation::RESTART, sandbox, 0, 0), &[])
    }

    /// Sends `file` for a later [`Self::install`]. The sandbox's present program is untouched.
    pub fn download(&mut self, sandbox: u32, file: &[u8]) -> Result<(), Error> {
        let mut parts = file.chunks(DATA_MAX).zip((0..).step_by(DATA_MAX));
        parts.try_for_each(|(part, sent)| {
            self.command(request(operation::DOWNLOAD, sandbox, 0, sent), part)
        })
    }

    /// Makes `segments` of the download the program of `sandbox`, which must have no core.
    pub fn install(&mut self, sandbox: u32, entry: u64, segments: &[Load]) -> Result<(), Error> {
        let install = request(operation::INSTALL, sandbox, 0, entry);
        self.command(install, segments.as_bytes())
    }

    fn command(&mut self, request: Request, data: &[u8]) -> Result<(), Error> {
        self.request(&request, data).map(drop)
    }
}

/// A request in this version of the protocol.
pub const fn request(operation: u16, domain: u32, core: u32, argument: u64) -> Request {
    Request {
        version: VERSION,
        operation,
        tag: 0,
        domain,
        core,
        argument,
    }
}
