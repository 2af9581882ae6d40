//! The userspace gate: it moves Ethernet frames between two of QEMU's `stream` netdevs.
//!
//! Each side is read all the time, and a full queue drops frames, so a stalled uplink cannot hold
//! up heartbeats. A frame's lease is checked again at the moment that it leaves its queue.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::JoinSet;

use crate::base::framing::Frames;
use crate::base::lock;
use crate::dataplane::endpoint::Endpoint;
use crate::dataplane::filter::{Filter, Route};
use crate::device::LeaseId;
use crate::fleet::{Fleet, Member};
use crate::log::log;

/// The most frames that wait in one queue.
const QUEUE: usize = 512;
/// The longest frame that QEMU sends. A longer one means that the stream is out of step.
const QEMU_MAX_FRAME: usize = 4096 + 65536;
/// How often to look for a socket that is not there yet.
const RETRY: Duration = Duration::from_millis(50);
/// After this many tries in a row, the log says that a socket is missing.
const QUIET_TRIES: u64 = 100;

/// The sending ends of one side's queues.
struct Outlet {
    /// Heartbeats, address set-up and exceptions, which need no lease and go first.
    exempt: Sender<Vec<u8>>,
    gated: Sender<(Vec<u8>, LeaseId)>,
}

/// The receiving ends.
struct Queues {
    exempt: Receiver<Vec<u8>>,
    gated: Receiver<(Vec<u8>, LeaseId)>,
}

fn queues() -> (Outlet, Queues) {
    let exempt = channel(QUEUE);
    let gated = channel(QUEUE);
    let outlet = Outlet {
        exempt: exempt.0,
        gated: gated.0,
    };
    let queues = Queues {
        exempt: exempt.1,
        gated: gated.1,
    };
    (outlet, queues)
}

impl Outlet {
    fn offer(&self, route: Route, frame: Vec<u8>, lease: Option<LeaseId>) {
        match (route, lease) {
            (Route::Forward, Some(lease)) => drop(self.gated.try_send((frame, lease))),
            (Route::Exempt, _) => drop(self.exempt.try_send(frame)),
            (Route::Replace(rebuilt), _) => drop(self.exempt.try_send(rebuilt)),
            _ => {}
        }
    }
}

/// Starts both sides, and the heartbeat port.
pub fn start(
    tasks: &mut JoinSet<()>,
    [device, uplink]: [&PathBuf; 2],
    fleet: &Arc<Fleet>,
    member: &Arc<Member>,
) {
    let (to_device, for_device) = queues();
    let (to_uplink, for_uplink) = queues();
    let heartbeats = to_device.exempt.clone();
    let mut endpoint = Endpoint::new(fleet, member, move |frame| drop(heartbeats.try_send(frame)));

    let filter = Arc::new(Mutex::new(Filter::default()));
    let fleet = fleet.clone();
    let route = move |frame: &[u8],
                      lease: Option<LeaseId>,
                      way: fn(&mut Filter, &[u8], bool, Instant) -> Route| {
        let mut filter = lock(&filter);
        if lease.is_none() {
            filter.except(&fleet.roster().exceptions);
        }
        way(&mut filter, frame, lease.is_some(), Instant::now())
    };
    let outbound = {
        let route = route.clone();
        move |frame: Vec<u8>, lease| match route(&frame, lease, Filter::outbound) {
            Route::Heartbeat => _ = endpoint.receive(frame),
            route => to_uplink.offer(route, frame, lease),
        }
    };
    let inbound = move |frame: Vec<u8>, lease| {
        to_device.offer(route(&frame, lease, Filter::inbound), frame, lease)
    };
    tasks.spawn(side(device.clone(), outbound, for_device, member.clone()));
    tasks.spawn(side(uplink.clone(), inbound, for_uplink, member.clone()));
}

/// Serves one socket, again and again: QEMU may start after the proxy, or be restarted.
async fn side(
    path: PathBuf,
    mut route: impl FnMut(Vec<u8>, Option<LeaseId>),
    mut queues: Queues,
    member: Arc<Member>,
) {
    loop {
        let mut stream = connect(&path).await;
        let (reader, writer) = stream.split();
        tokio::select! {
            () = receive(reader, &mut route, &member) => {}
            _ = transmit(writer, &mut queues, &member) => {}
        }
        drop(stream);
        tokio::time::sleep(RETRY).await;
    }
}

async fn connect(path: &Path) -> UnixStream {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    let mut tries = 0;
    loop {
        // What the kernel has taken cannot be called back when the gate shuts, so it gets the
        // smallest buffer that it allows.
        let tighten = |stream| {
            socket2::SockRef::from(&stream)
                .set_send_buffer_size(2048)
                .map(|()| stream)
        };
        let error = match UnixStream::connect(path).await.and_then(tighten) {
            Ok(stream) => return stream,
            Err(error) => error,
        };
        tries += 1;
        match (tries, error.kind(), path.display()) {
            (QUIET_TRIES, NotFound | ConnectionRefused, path) => {
                log(format_args!("nothing listens on {path}; still trying"))
            }
            (QUIET_TRIES, _, path) => log(format_args!(
                "cannot connect to {path}, still trying: {error}"
            )),
            _ => {}
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn receive(
    reader: ReadHalf<'_>,
    mut route: impl FnMut(Vec<u8>, Option<LeaseId>),
    member: &Member,
) {
    let length =
        |prefix| Some(u32::from_be_bytes(prefix) as usize).filter(|&n| n <= QEMU_MAX_FRAME);
    let mut frames = Frames::new(reader, length);
    while let Ok(frame) = frames.next().await {
        route(frame, member.lease_id());
    }
}

async fn transmit(
    mut writer: WriteHalf<'_>,
    queues: &mut Queues,
    member: &Member,
) -> io::Result<()> {
    loop {
        let (frame, lease) = tokio::select! {
            biased;
            Some(frame) = queues.exempt.recv() => (frame, None),
            Some((frame, lease)) = queues.gated.recv() => (frame, Some(lease)),
            else => return Ok(()),
        };
        let bytes = [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat();
        while lease.is_none() || lease == member.lease_id() {
            match writer.try_write(&bytes) {
                // A frame that has begun must be finished, or the stream falls out of step.
                Ok(written) => {
                    writer.write_all(&bytes[written..]).await?;
                    break;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    writer.writable().await?
                }
                Err(error) => return Err(error),
            }
        }
    }
}
