//! How a session begins: where the proxy is, how long a frame may be, and the two structures that
//! the handshake carries.

use core::net::{Ipv4Addr, SocketAddrV4};
use core::time::Duration;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::files::identity::Key;
use crate::files::payload::Name;

/// Opens every connection.
pub const MAGIC: [u8; 4] = *b"BZHB";
/// The version of this protocol.
pub const VERSION: u16 = 1;
/// The Noise protocol. The device is the initiator.
pub const NOISE: &str = "Noise_XK_25519_AESGCM_SHA256";
/// The longest frame, handshake or ciphertext.
pub const MAX_FRAME: usize = 4080;
/// The longest message before encryption.
pub const MAX_MESSAGE: usize = MAX_FRAME - 16;

/// Where the agent finds the proxy by default. It is link-local, so it takes no lease to reach.
pub const PROXY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 66, 1), 7466);
/// Where it finds the proxy through a tunnel. The port differs, so that a host can also listen on the
/// usual one at all of its addresses.
pub const TUNNEL_PROXY: SocketAddrV4 = SocketAddrV4::new(*PROXY.ip(), 7465);
/// The address that the agent gives its interface by default, beside any lease.
pub const DEVICE: Ipv4Addr = Ipv4Addr::new(169, 254, 66, 2);
/// The prefix length of the network that [`PROXY`] and [`DEVICE`] share.
pub const PREFIX: u8 = 24;

/// Starts the first frame, in clear. It is also the Noise prologue, so it cannot be altered.
///
/// | Offset | Bytes | Field |
/// |---|---|---|
/// | 0 | 4 | [`MAGIC`], `BZHB` |
/// | 4 | 2 | [`VERSION`], 1 |
/// | 6 | 32 | The proxy's public key |
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    /// [`MAGIC`].
    pub magic: [u8; 4],
    /// [`VERSION`].
    pub version: U16,
    /// The proxy that the device expects, so that a proxy with many keys can choose.
    pub proxy_public: Key,
}

impl Hello {
    /// This version's greeting for the proxy with that key.
    pub fn new(proxy_public: Key) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            proxy_public,
        }
    }

    /// Accepts a greeting of this version. The error has the version of any other greeting, and is
    /// `None` for bytes that are no greeting.
    pub fn check(&self) -> Result<(), Option<u16>> {
        match (self.magic, self.version.get()) {
            (MAGIC, VERSION) => Ok(()),
            (magic, version) => Err((magic == MAGIC).then_some(version)),
        }
    }
}

/// Which of the device's monitors a connection leads to. It ends the handshake, encrypted.
///
/// A monitor that sends none is taken for [`Introduction::SOLE`].
///
/// | Offset | Bytes | Field |
/// |---|---|---|
/// | 0 | 1 | The monitor's index |
/// | 1 | 1 | How many monitors the device has, up to 4 |
/// | 2 | 1 | 1 if the monitor is scheduled |
/// | 3 | 1 | Flags. 1: it takes [updates](super::update). 2: its card keeps a backlog. 4: that card accounts for the earlier boots |
/// | 4 | 4 | The time between its runs, in milliseconds |
/// | 8 | 24 | The monitor's name, padded with zeros |
/// | 32 | 24 | Its payload's name, padded with zeros |
/// | 56 | 16 | Random, and the same until the board resets |
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Introduction {
    /// The monitor's index, which is below `count`.
    pub index: u8,
    /// How many monitors the device has. Each must vouch for it.
    pub count: u8,
    /// 1 if the proxy starts its runs.
    pub scheduled: u8,
    /// Any of [`Self::TAKES_UPDATES`], [`Self::KEEPS_BACKLOG`] and [`Self::IS_ACCOUNTED`].
    pub flags: u8,
    /// For a scheduled monitor, the milliseconds from one run's end to the next one's start.
    pub every_ms: U32,
    /// Its name in the system file.
    pub monitor: Name,
    /// Its payload's name.
    pub payload: Name,
    /// Random, and the same until the board resets.
    pub boot: [u8; 16],
}

impl Introduction {
    /// The monitor is a release's, and answers each [`Step`](super::update::Step).
    pub const TAKES_UPDATES: u8 = 1 << 0;
    /// Its card keeps its verdict, and the entries of the measurement list that no proxy has judged.
    pub const KEEPS_BACKLOG: u8 = 1 << 1;
    /// This boot found both on the card, with nothing left out.
    pub const IS_ACCOUNTED: u8 = 1 << 2;

    /// A device's only monitor, with a core of its own and no name.
    pub const SOLE: Self = Self {
        index: 0,
        count: 1,
        scheduled: 0,
        flags: 0,
        every_ms: U32::ZERO,
        monitor: [0; _],
        payload: [0; _],
        boot: [0; _],
    };

    /// Whether it has that one of the flags.
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The time between a scheduled monitor's runs.
    pub fn every(&self) -> Option<Duration> {
        (self.scheduled != 0).then(|| Duration::from_millis(self.every_ms.get().into()))
    }
}

/// A challenge's random bytes.
pub type Nonce = [u8; 32];
