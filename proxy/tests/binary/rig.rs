//! A running proxy, and the device and uplink around it.

use std::fs::OpenOptions;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use bartizan_abi::detail::Detail;
use bartizan_abi::identity::Identity;
use bartizan_abi::mailbox::{Frame, ToAgent, ToMonitor};
use bartizan_abi::wire::{Finding, Source, Status};
use bartizan_keys::proxy_key::Keys;
use bartizan_link::DeviceLink;
use tempfile::TempDir;

use crate::frames::{discover, offer, traffic, transaction};

/// The longest wait for anything.
pub const TIMEOUT: Duration = Duration::from_secs(60);
/// Timing under which a slow host shuts no gate.
pub const RELAXED: &str = "--interval 5ms --timeout 1h --max-check-age 1h";
pub const HEALTHY: Status = Status {
    finding: None,
    detail: Detail::NONE,
    reference: true,
    check_age_ms: Some(0),
    generation: 1,
    payload_version: 1,
};
pub const TAMPERED: Status = Status {
    finding: Some(Finding {
        source: Source::KERNEL_CODE,
        address: 0x4123_4567,
    }),
    ..HEALTHY
};
pub const FOUND: &str = "quarantined: kernel code changed, address 0x41234567";

/// A folder with a key file in it, and the identity that matches.
pub fn keyed_folder() -> (TempDir, Identity) {
    let folder = tempfile::tempdir().unwrap();
    let (keys, identity) = Keys::generate([0; _]).unwrap();
    let path = folder.path().join("keys");
    let file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path);
    file.unwrap().write_all(keys.encode().as_bytes()).unwrap();
    (folder, identity)
}

pub fn command(folder: &Path, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bartizan-proxy"));
    let common = "serve --keys keys --device device --uplink uplink";
    command
        .current_dir(folder)
        .args(common.split(' '))
        .args(flags.split_whitespace());
    command
}

/// A process that ends with its test.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Rig {
    admin: Option<String>,
    pub process: Process,
    pub identity: Identity,
    pub address: SocketAddr,
    pub device: Port,
    pub uplink: Port,
    log: Receiver<String>,
    pub folder: TempDir,
}

impl Rig {
    pub fn start(flags: &str) -> Self {
        let (folder, identity) = keyed_folder();
        let mut command = command(folder.path(), flags);
        command
            .args(["--listen", "127.0.0.1:0"])
            .stdout(Stdio::piped());
        let mut process = Process(command.spawn().unwrap());
        let mut lines = BufReader::new(process.0.stdout.take().unwrap())
            .lines()
            .map_while(Result::ok)
            // A slow host may take that long to open the sockets.
            .filter(|line| !line.starts_with("nothing listens"))
            // No device here is attested. The `fleet` suite tests when this line comes.
            .filter(|line| !line.starts_with("checks omitted: attestation, "));
        let (sender, log) = channel();
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));

        let line = || log.recv_timeout(TIMEOUT).unwrap();
        let address = line()
            .strip_prefix("listening on ")
            .unwrap()
            .parse()
            .unwrap();
        let admin = (flags.contains("--admin").then(line))
            .and_then(|line| Some(line.split('/').nth(2)?.to_owned()));
        assert!(line().starts_with("waiting"));
        let [device, uplink] =
            ["device", "uplink"].map(|name| Port::accept(&folder.path().join(name)));
        Self {
            process,
            identity,
            address,
            admin,
            device,
            uplink,
            log,
            folder,
        }
    }

    /// A proxy that has admitted its device.
    pub fn admitted() -> (Self, Monitor<TcpStream>) {
        let rig = Self::start(RELAXED);
        let mut monitor = rig.monitor();
        monitor.beat(HEALTHY);
        rig.expect("admitted");
        (rig, monitor)
    }

    /// Closes both sockets and listens afresh, as a new QEMU would.
    pub fn restart_qemu(&mut self) {
        for (port, name) in [(&mut self.device, "device"), (&mut self.uplink, "uplink")] {
            port.0.shutdown(std::net::Shutdown::Both).unwrap();
            *port = Port::accept(&self.folder.path().join(name));
        }
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    pub fn monitor(&self) -> Monitor<TcpStream> {
        Monitor::greet(&self.identity, self.connect())
    }

    /// What an operator's `command` prints.
    pub fn operate(&self, command: &str) -> String {
        let mut client = Command::new(env!("CARGO_BIN_EXE_bartizan-proxy"));
        client.args([command, "--admin", self.admin.as_ref().unwrap()]);
        client
            .arg("--token-file")
            .arg(self.folder.path().join("token"));
        String::from_utf8(client.output().unwrap().stdout).unwrap()
    }

    pub fn next_line(&self) -> String {
        self.log
            .recv_timeout(TIMEOUT)
            .expect("the proxy logs a line")
    }

    /// Asserts the next line of the log that is not about a stranger.
    #[track_caller]
    pub fn expect(&self, line: &str) {
        let mut lines = std::iter::repeat_with(|| self.next_line());
        assert_eq!(
            lines.find(|line| !line.starts_with("ignored")).unwrap(),
            line
        );
    }

    /// Has the monitor answer until the proxy logs a line, and returns it.
    pub fn beat_until_logged(&self, monitor: &mut Monitor<TcpStream>) -> String {
        let line = (0..10_000).find_map(|_| {
            monitor.beat(HEALTHY);
            self.log.try_recv().ok()
        });
        line.expect("the proxy logs a line")
    }

    #[track_caller]
    pub fn assert_open(&mut self) {
        let frame = traffic(b"through an open gate");
        self.device.send(&frame);
        assert_eq!(self.uplink.receive(), frame);
        self.uplink.send(&frame);
        assert_eq!(self.device.receive(), frame);
    }

    /// Sends traffic each way, and shows that it was dropped rather than late: DHCP that is sent
    /// after it arrives alone, and so does a second round, sent once the first has arrived.
    #[track_caller]
    pub fn assert_shut(&mut self) {
        let frame = traffic(b"at a shut gate");
        for round in [1, 2] {
            self.device.send(&frame);
            self.device.send(&discover(round, &[]));
            assert_eq!(transaction(&self.uplink.receive()), Some(round));
            self.uplink.send(&frame);
            self.uplink.send(&offer(round, &[]));
            assert_eq!(transaction(&self.device.receive()), Some(round));
        }
    }
}

/// QEMU's end of a `stream` netdev.
pub struct Port(pub UnixStream);

impl Port {
    fn accept(path: &Path) -> Self {
        let listener = UnixListener::bind(path).unwrap();
        let (sender, accepted) = channel();
        thread::spawn(move || sender.send(listener.accept().unwrap().0));
        let stream = accepted.recv_timeout(TIMEOUT).expect("the proxy connects");
        std::fs::remove_file(path).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self(stream)
    }

    pub fn send(&mut self, frame: &[u8]) {
        let length = (frame.len() as u32).to_be_bytes();
        self.0.write_all(&[&length, frame].concat()).unwrap();
    }

    pub fn receive(&mut self) -> Vec<u8> {
        ethernet_frame(&mut self.0)
    }
}

pub fn ethernet_frame(stream: &mut impl Read) -> Vec<u8> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).expect("a frame arrives");
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).unwrap();
    frame
}

/// A monitor and its relay.
pub struct Monitor<S> {
    pub stream: S,
    /// Every byte sent so far.
    pub recording: Vec<u8>,
    link: DeviceLink,
}

impl<S: Read + Write> Monitor<S> {
    pub fn greet(identity: &Identity, stream: S) -> Self {
        let seed = bartizan_keys::random().unwrap();
        let mut link = DeviceLink::new(identity, &seed).unwrap();
        // Every connection of a test leads to the same boot.
        link.introduction = bartizan_abi::wire::Introduction::SOLE;
        let mut monitor = Self {
            stream,
            recording: Vec::new(),
            link,
        };
        let first = relayed(
            monitor
                .link
                .handle(ToMonitor::Opened(1), &HEALTHY, &mut [0; _]),
        );
        monitor.send(&first);
        monitor.beat(HEALTHY);
        monitor
    }

    /// Answers the next frame from the proxy.
    pub fn beat(&mut self, status: Status) {
        let reply = self.prepare(status);
        self.send(&reply);
    }

    /// The answer to the next frame from the proxy, unsent.
    pub fn prepare(&mut self, status: Status) -> Vec<u8> {
        let challenge = receive(&mut self.stream);
        self.answer(&challenge, status)
    }

    pub fn answer(&mut self, challenge: &[u8], status: Status) -> Vec<u8> {
        let datagram = ToMonitor::Frame(1, Frame::new(challenge).unwrap());
        relayed(self.link.handle(datagram, &status, &mut [0; _]))
    }

    pub fn alert(&mut self, status: Status) -> Vec<u8> {
        relayed(self.link.alert(&status, &mut [0; _]))
    }

    pub fn send(&mut self, frame: &[u8]) {
        let bytes = prefixed(frame);
        self.stream.write_all(&bytes).unwrap();
        self.recording.extend(bytes);
    }
}

fn relayed(datagram: Option<&[u8]>) -> Vec<u8> {
    match datagram.and_then(ToAgent::decode) {
        Some(ToAgent::Frame(_, frame)) => frame.bytes().to_vec(),
        other => panic!("the monitor gave {other:?}"),
    }
}

pub fn prefixed(frame: &[u8]) -> Vec<u8> {
    [&Frame::new(frame).unwrap().prefix(), frame].concat()
}

pub fn receive(stream: &mut impl Read) -> Vec<u8> {
    let mut prefix = [0; 2];
    stream
        .read_exact(&mut prefix)
        .expect("the proxy sends a frame");
    let mut frame = vec![0; Frame::length(prefix).unwrap()];
    stream.read_exact(&mut frame).unwrap();
    frame
}

/// Waits until the proxy has hung up, and returns what it sent first.
pub fn until_closed(stream: &mut TcpStream) -> Vec<u8> {
    let mut sent = Vec::new();
    if let Err(error) = stream.read_to_end(&mut sent) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    sent
}
