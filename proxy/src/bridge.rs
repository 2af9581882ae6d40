//! The unprivileged gate: it moves Ethernet frames between two of QEMU's `stream` netdevs.
//!
//! Each side is read all the time, and a full queue drops frames, so a stalled uplink cannot hold
//! up heartbeats. A frame's pass is checked again at the moment that it leaves its queue.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use crate::endpoint;
use crate::filter::{Filter, Route};
use crate::framing::Frames;
use crate::gate::Pass;
use crate::heartbeat::Stream;
use crate::service::{Shared, Tasks, lock, log};

/// The most frames that wait in one queue.
const QUEUE: usize = 512;
/// The longest frame that QEMU sends. A longer one means that the stream is out of step.
const QEMU_MAX_FRAME: usize = 4096 + 65536;
/// How often to look for a socket that is not there yet.
const RETRY: Duration = Duration::from_millis(50);
/// After this many tries in a row, the log says that a socket is missing.
const QUIET_TRIES: u64 = 100;

/// The two sockets that QEMU listens on.
#[derive(Clone, Debug)]
pub struct Sockets {
    /// The netdev of the device's network card.
    pub device: PathBuf,
    /// The netdev that leads to the rest of the network.
    pub uplink: PathBuf,
}

/// The sending ends of one side's queues.
struct Outlet {
    /// Heartbeats and address set-up, which need no pass and go first.
    exempt: Sender<Vec<u8>>,
    gated: Sender<(Vec<u8>, Pass)>,
}

/// The receiving ends.
struct Queues {
    exempt: Receiver<Vec<u8>>,
    gated: Receiver<(Vec<u8>, Pass)>,
}

fn queues() -> (Outlet, Queues) {
    let (exempt, gated) = (channel(QUEUE), channel(QUEUE));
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
    fn offer(&self, route: Route, frame: Vec<u8>, pass: Option<Pass>) {
        match (route, pass) {
            (Route::Forward, Some(pass)) => drop(self.gated.try_send((frame, pass))),
            (Route::Replace(rebuilt), _) => drop(self.exempt.try_send(rebuilt)),
            _ => {}
        }
    }
}

/// Starts both sides, and the heartbeat port, whose connections go to `arrivals`.
pub fn start(
    tasks: &mut Tasks,
    sockets: Sockets,
    shared: &Arc<Shared>,
    arrivals: Sender<Box<dyn Stream>>,
) {
    let (to_device, for_device) = queues();
    let (to_uplink, for_uplink) = queues();
    let (to_endpoint, for_endpoint) = channel(QUEUE);
    tasks.spawn(endpoint::run(
        for_endpoint,
        to_device.exempt.clone(),
        arrivals,
    ));

    let filter = Arc::new(Mutex::new(Filter::default()));
    let outbound = {
        let filter = filter.clone();
        move |frame: Vec<u8>, pass: Option<Pass>| match lock(&filter).outbound(
            &frame,
            pass.is_some(),
            Instant::now(),
        ) {
            Route::Heartbeat => drop(to_endpoint.try_send(frame)),
            route => to_uplink.offer(route, frame, pass),
        }
    };
    let inbound = move |frame: Vec<u8>, pass: Option<Pass>| {
        to_device.offer(lock(&filter).inbound(&frame, pass.is_some()), frame, pass);
    };
    tasks.spawn(side(sockets.device, outbound, for_device, shared.clone()));
    tasks.spawn(side(sockets.uplink, inbound, for_uplink, shared.clone()));
}

/// Serves one socket, again and again: QEMU may start after the proxy, or be restarted.
async fn side(
    path: PathBuf,
    route: impl Fn(Vec<u8>, Option<Pass>),
    mut queues: Queues,
    shared: Arc<Shared>,
) -> io::Result<Infallible> {
    loop {
        let mut stream = connect(&path).await.map_err(|error| {
            let path = path.display();
            io::Error::new(error.kind(), format!("cannot connect to {path}: {error}"))
        })?;
        let (reader, writer) = stream.split();
        tokio::select! {
            () = receive(reader, &route, &shared) => {}
            _ = transmit(writer, &mut queues, &shared) => {}
        }
        drop(stream);
        tokio::time::sleep(RETRY).await;
    }
}

async fn connect(path: &Path) -> io::Result<UnixStream> {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, WouldBlock};
    let mut tries = 0;
    loop {
        tries += 1;
        if tries == QUIET_TRIES {
            log(format_args!(
                "nothing listens on {}; still trying",
                path.display()
            ));
        }
        match UnixStream::connect(path).await {
            Ok(stream) => {
                // What the kernel has taken cannot be called back when the gate shuts, so it gets
                // the smallest buffer that it allows.
                socket2::SockRef::from(&stream).set_send_buffer_size(2048)?;
                return Ok(stream);
            }
            Err(error) => match error.kind() {
                NotFound | ConnectionRefused | ConnectionReset | WouldBlock => {
                    tokio::time::sleep(RETRY).await;
                }
                _ => return Err(error),
            },
        }
    }
}

async fn receive(reader: ReadHalf<'_>, route: impl Fn(Vec<u8>, Option<Pass>), shared: &Shared) {
    let length =
        |prefix| Some(u32::from_be_bytes(prefix) as usize).filter(|&n| n <= QEMU_MAX_FRAME);
    let mut frames = Frames::new(reader, length);
    while let Ok(frame) = frames.next().await {
        route(frame, shared.pass());
    }
}

async fn transmit(
    mut writer: WriteHalf<'_>,
    queues: &mut Queues,
    shared: &Shared,
) -> io::Result<()> {
    loop {
        let (frame, pass) = tokio::select! {
            biased;
            Some(frame) = queues.exempt.recv() => (frame, None),
            Some((frame, pass)) = queues.gated.recv() => (frame, Some(pass)),
            else => return Ok(()),
        };
        let bytes = [&(frame.len() as u32).to_be_bytes(), &frame[..]].concat();
        while pass.is_none() || pass == shared.pass() {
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
