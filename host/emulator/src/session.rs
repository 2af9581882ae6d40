//! One boot of a system: QEMU, the proxy if there is a monitor, and what they print.

mod proxy;
mod replug;
mod text;

use std::ffi::OsString;
use std::io::{BufRead, BufReader, PipeReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_pack::{Domain, Image, System};
use bartizan_proxy_api::Token;

use crate::initramfs::Initramfs;
use crate::keeper::Group;
use crate::network::{self, Network};
use crate::parts::{self, Sources};
use crate::qemu::Qemu;
use crate::{card, keys};
use proxy::Proxy;
use replug::Replug;
use text::QueryFilter;
pub use text::{PANIC, REFUSAL, Tags};

/// In a session's folder, the image's reference values.
pub const REFERENCE: &str = "image.reference";
/// Likewise the proxy's token, if it has [administration](Options::admin).
pub const TOKEN: &str = "token";

/// What the generated initramfs loads for a disk.
const DISK_MODULES: [&str; 2] = ["virtio_blk", "ext4"];

/// How to boot a system.
#[derive(Clone, Default)]
pub struct Options {
    /// Where the image's parts come from.
    pub sources: Sources,
    /// The QEMU to use, if not the one found or fetched.
    pub qemu: Option<PathBuf>,
    /// Further arguments for QEMU, which override the board's.
    pub qemu_arguments: Vec<OsString>,
    /// The uplink. Whether it is gated follows from the system.
    pub network: network::Options,
    /// An image to attach as a disk, which the guest can change.
    pub disk: Option<PathBuf>,
    /// A card's image to boot, in place of one that is made from the system.
    pub card: Option<PathBuf>,
    /// A provisioned device to boot as, in place of a throw-away one.
    pub device: Option<keys::Files>,
    /// Further arguments for `bartizan-proxy serve`.
    pub proxy_arguments: Vec<OsString>,
    /// Whether the proxy does without attestation.
    pub unattested: bool,
    /// Whether the proxy serves its status page and its API, on a port that it logs.
    pub admin: bool,
    /// Whether the console keeps the guest's requests for the cursor's position. Unless a terminal
    /// types on the console, its answers would go astray.
    pub keep_cursor_queries: bool,
}

/// Something that a session's processes did.
#[derive(Debug)]
pub enum Event {
    /// Bytes from the board's console.
    Console(Vec<u8>),
    /// A line of the proxy's log.
    Proxy(String),
    /// A line from QEMU itself.
    Qemu(String),
    /// Nothing happened in the time allowed.
    Quiet,
    /// QEMU has ended, and all output has been delivered.
    Ended(ExitStatus),
}

/// What the threads that read the processes' output send.
enum Message {
    Event(Event),
    ConsoleEnded,
    /// Some proxy's log has ended, though perhaps that of one which has been replaced.
    ProxyEnded,
}

/// A running system. Its processes and its keys go when it is dropped.
pub struct Session {
    system: System,
    image: Image,
    network: Option<Network>,
    qemu: Arc<Mutex<Child>>,
    /// Dropping this calls off the deadline.
    deadline: Option<Sender<()>>,
    keys: Option<keys::Files>,
    proxy: Option<Proxy>,
    proxy_arguments: Vec<OsString>,
    /// Dropped when the console ends, so that `events` ends too.
    sender: Option<Sender<Message>>,
    events: Receiver<Message>,
    group: Group,
}

impl Session {
    /// Packs `system` and boots it, with fresh keys if it has a monitor.
    pub fn start(mut system: System, options: &Options) -> Result<Self> {
        let mut qemu = Qemu::find(options.qemu.as_deref())?.command();
        let mut sources = options.sources.clone();
        if options.disk.is_some() {
            let drivers =
                |initramfs: &mut Initramfs| initramfs.load.extend(DISK_MODULES.map(String::from));
            sources.edits.push(Arc::new(drivers));
        }
        let image = sources.pack(&mut system)?;
        let group = Group::new()?;
        let folder = group.folder();
        let monitored = system.monitors().next().is_some();
        let keys = match &options.device {
            None if monitored => Some(keys::generate(folder, system.trust().fleet_key()?)?),
            given => given.clone(),
        };
        let identity = keys.as_ref().map(|keys| keys.identity.as_path());

        qemu.args(["-nodefaults", "-no-user-config", "-display", "none"]);
        qemu.args(system.qemu_arguments());
        qemu.args(image.qemu_arguments());
        if system.board().card.is_some() {
            let mut card = match &options.card {
                Some(path) => parts::read(path)?,
                None => {
                    card::disk::write(&card::files(&system, &image, identity, &options.sources)?)?
                }
            };
            qemu.args(card::emulate::load(&mut card, folder)?);
        } else {
            image.write(folder.join("image"))?;
            qemu.arg("-kernel").arg(folder.join("image"));
            if let Some(identity) = identity {
                qemu.arg("-initrd").arg(identity);
            }
        }
        qemu.args(["-chardev", "stdio,id=console,signal=off"]);
        qemu.args(["-serial", "chardev:console"]);
        let socket = debug_socket(folder).display().to_string();
        let socket = format!("socket,id=debug,path={}", network::escaped(&socket));
        qemu.args(["-chardev", &format!("{socket},server=on,wait=off")]);
        qemu.args(["-gdb", "chardev:debug"]);

        let network = connect(&system, folder, options)?;
        qemu.args(network.iter().flat_map(Network::qemu_args));
        if let Some(path) = &options.disk {
            qemu.args(disk_arguments(&system, path)?);
        }
        qemu.args(&options.qemu_arguments);
        qemu.args(system.qemu_trailing_arguments());

        let mut proxy_arguments = proxy_arguments(&system, options);
        if let Some(reference) = image.reference().filter(|_| !options.unattested) {
            std::fs::write(folder.join(REFERENCE), reference.encode())?;
            proxy_arguments.extend(["--reference".into(), folder.join(REFERENCE).into()]);
        }
        if options.admin {
            proxy_arguments.extend([
                "--admin=127.0.0.1:0".into(),
                "--token-file".into(),
                folder.join(TOKEN).into(),
            ]);
        }

        let (sender, events) = mpsc::channel();
        let mut session = Self {
            proxy_arguments,
            qemu: Arc::new(Mutex::new(start_qemu(
                &group,
                qemu,
                options,
                Replug::new(&system, network.as_ref()),
                sender.clone(),
            )?)),
            deadline: None,
            keys,
            proxy: None,
            sender: Some(sender),
            system,
            image,
            network,
            events,
            group,
        };
        if monitored && session.network.is_some() {
            session.restart_proxy()?;
        }
        Ok(session)
    }

    /// The system that is running.
    pub fn system(&self) -> &System {
        &self.system
    }

    /// The image that was booted.
    pub fn image(&self) -> &Image {
        &self.image
    }

    /// The network, if a domain has a network device.
    pub fn network(&self) -> Option<&Network> {
        self.network.as_ref()
    }

    /// The private folder that holds the image, the keys and the sockets.
    pub fn folder(&self) -> &Path {
        self.group.folder()
    }

    /// If `line` is the one in which the proxy announces its status page, the page's address with the
    /// token in it as a browser's password. The proxy itself never logs its token.
    pub fn page_link(&self, line: &str) -> Result<Option<String>> {
        let rest = line.strip_prefix("status page at http://");
        let Some((address, _)) = rest.and_then(|rest| rest.split_once('/')) else {
            return Ok(None);
        };
        let token = Token::load(&self.folder().join(TOKEN))?;
        Ok(Some(format!(
            "http://bartizan:{}@{address}/",
            token.reveal()
        )))
    }

    /// The Unix socket of QEMU's gdb stub.
    pub fn debug_socket(&self) -> PathBuf {
        debug_socket(self.folder())
    }

    /// Takes the pipe that types on the console. There is only one.
    pub fn take_keyboard(&mut self) -> Result<ChildStdin> {
        lock(&self.qemu)
            .stdin
            .take()
            .context("the keyboard is in use")
    }

    /// Waits up to `patience` for the next event. It fails once the proxy has ended unasked, and its
    /// last lines have been delivered.
    pub fn next_event(&mut self, patience: Duration) -> Result<Event> {
        loop {
            match self.events.recv_timeout(patience) {
                Ok(Message::Event(Event::Qemu(line)))
                    if line.ends_with(network::HUB_WARNING)
                        || line.starts_with(network::USB_WARNING) => {}
                Ok(Message::Event(event)) => return Ok(event),
                Ok(Message::ConsoleEnded) => {
                    self.sender = None;
                    self.proxy.take().iter_mut().try_for_each(Proxy::check)?;
                }
                Ok(Message::ProxyEnded) => self.proxy.iter_mut().try_for_each(Proxy::check)?,
                Err(RecvTimeoutError::Timeout) => {
                    self.proxy.iter_mut().try_for_each(Proxy::check)?;
                    return Ok(Event::Quiet);
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(Event::Ended(lock(&self.qemu).wait()?));
                }
            }
        }
    }

    /// Kills the proxy, giving it no chance to tidy up.
    pub fn kill_proxy(&mut self) -> Result<()> {
        self.proxy.take().context("no proxy is running").map(drop)
    }

    /// Starts a proxy with the same keys and arguments, after killing any that is running.
    pub fn restart_proxy(&mut self) -> Result<()> {
        self.proxy = None;
        let mut proxy = (self.network().zip(self.keys.as_ref()))
            .and_then(|(network, keys)| network.proxy_command(&keys.proxy))
            .context("this system has no proxy")?;
        proxy.args(&self.proxy_arguments);
        let sender = self.sender.clone().context("QEMU has ended")?;
        self.proxy = Some(Proxy::start(&self.group, proxy, sender)?);
        Ok(())
    }

    /// Has QEMU killed after `time`, whatever the caller is doing by then. This replaces any
    /// earlier deadline.
    pub fn set_deadline(&mut self, time: Duration) {
        let (deadline, called_off) = mpsc::channel();
        self.deadline = Some(deadline);
        let qemu = self.qemu.clone();
        thread::spawn(move || {
            if called_off.recv_timeout(time) == Err(RecvTimeoutError::Timeout) {
                let _ = lock(&qemu).kill();
            }
        });
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut qemu = lock(&self.qemu);
        let _ = qemu.kill();
        let _ = qemu.wait();
    }
}

fn lock(process: &Mutex<Child>) -> MutexGuard<'_, Child> {
    process.lock().unwrap_or_else(PoisonError::into_inner)
}

fn debug_socket(folder: &Path) -> PathBuf {
    folder.join("gdb")
}

fn connect(system: &System, folder: &Path, options: &Options) -> Result<Option<Network>> {
    let Some(card) = system.qemu_network_device() else {
        return Ok(None);
    };
    let mut uplink = options.network.clone();
    if card.starts_with("usb-") {
        uplink.nic = network::Nic::Usb;
    }
    uplink.gated = system.monitors().next().is_some();
    let proxy = match uplink.gated || !uplink.host_ports.is_empty() {
        true => (options.sources).program("bartizan-proxy", "bartizan-proxy")?,
        false => PathBuf::new(),
    };
    Network::new(folder, &proxy, uplink).map(Some)
}

fn disk_arguments(system: &System, path: &Path) -> Result<[String; 4]> {
    let device = (system.qemu_disk_device())
        .context("a disk needs a domain that owns `pci`, which only qemu-virt has")?;
    let file = (path.canonicalize()).with_context(|| format!("cannot use {}", path.display()))?;
    let file = file.to_str().context("QEMU needs a UTF-8 path")?;
    let drive = format!("if=none,id=disk,format=raw,file={}", network::escaped(file));
    Ok([
        "-drive".into(),
        drive,
        "-device".into(),
        format!("{device},drive=disk"),
    ])
}

/// The proxy's arguments, with an allowance for a monitor that sleeps long between its checks.
fn proxy_arguments(system: &System, options: &Options) -> Vec<OsString> {
    const FLAG: &str = "--max-check-age";
    let mut arguments = options.proxy_arguments.clone();
    let periods = system.monitors().filter_map(Domain::monitor);
    let period = periods.map(|monitor| monitor.period.as_secs()).max();
    let given = |argument: &OsString| argument.to_string_lossy().starts_with(FLAG);
    if let Some(seconds @ 2..) = period
        && !arguments.iter().any(given)
    {
        arguments.push(format!("{FLAG}={}s", 2 * seconds + 10).into());
    }
    arguments
}

fn start_qemu(
    group: &Group,
    mut qemu: Command,
    options: &Options,
    mut replug: Option<Replug>,
    sender: Sender<Message>,
) -> Result<Child> {
    let (mut console, stdout) = std::io::pipe()?;
    let (log, stderr) = std::io::pipe()?;
    forward_log(log, sender.clone());
    let mut filter = (!options.keep_cursor_queries).then(QueryFilter::default);
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = console.read(&mut buffer) {
            if let Some(replug) = &mut replug {
                replug.watch(&buffer[..count]);
            }
            let bytes = match &mut filter {
                Some(filter) => filter.apply(&buffer[..count]),
                None => buffer[..count].to_vec(),
            };
            let _ = sender.send(Message::Event(Event::Console(bytes)));
        }
        let _ = sender.send(Message::ConsoleEnded);
    });
    group.spawn(qemu.stdin(Stdio::piped()).stdout(stdout).stderr(stderr))
}

fn forward_log(pipe: PipeReader, sender: Sender<Message>) {
    thread::spawn(move || {
        for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line).into_owned();
            let _ = sender.send(Message::Event(Event::Qemu(line)));
        }
    });
}
