//! One run of a system: QEMU, the proxy if there is a monitor, and what they print.
//!
//! A session first makes a plan, which writes its files and works out its command lines, and only then
//! starts any process. Neither its processes nor its keys outlast it, even if this process is killed.

mod arguments;
mod board;
mod disks;
mod events;
mod files;
mod options;
mod plan;
mod power;
mod proxy;
mod qemu;
mod replug;
mod text;

use std::ffi::OsString;
use std::io::PipeWriter;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
use bartizan_keys::device_files::DeviceFiles;
use bartizan_pack::{Image, System};
use bartizan_process::cleanup::Group;
use bartizan_proxy_api::Token;

use crate::network::Network;
use crate::qemu::Qemu;
pub use events::Event;
use events::Message;
pub use files::{REFERENCE, TOKEN};
pub use options::{Options, Trace};
use plan::Plan;
pub use power::POWER_CUT;
use power::Power;
use proxy::ProxyProcess;
use replug::Replug;
pub use text::{PANIC, REFUSAL, Tags};

/// A running system. Its processes and its keys go when it is dropped.
pub struct Session {
    // Fields are dropped in this order, so the processes end before their folder goes.
    power: Power,
    proxy: Option<ProxyProcess>,
    system: System,
    image: Image,
    network: Option<Network>,
    keys: Option<DeviceFiles>,
    proxy_arguments: Vec<OsString>,
    /// Dropped when the console ends, so that `events` ends too.
    sender: Option<Sender<Message>>,
    events: Receiver<Message>,
    group: Group,
}

impl Session {
    /// Packs `system` and boots it, with fresh keys if it has a monitor.
    pub fn start(mut system: System, options: &Options) -> Result<Self> {
        let qemu = Qemu::find(options.qemu.as_deref())?;
        let image = plan::pack(&mut system, options)?;
        let group = Group::new()?;
        let plan = Plan::new(&qemu, &system, &image, group.folder(), options)?;

        let has_proxy = plan.network.as_ref().is_some_and(Network::is_gated);
        let replug = Replug::new(&system, plan.network.as_ref());
        let (sender, events) = mpsc::channel();
        let mut power = Power::new(qemu, plan.qemu_arguments, plan.board, replug, options)?;
        power.launch(false, &group, &sender)?;
        let mut session = Self {
            power,
            proxy: None,
            system,
            image,
            network: plan.network,
            keys: plan.keys,
            proxy_arguments: plan.proxy_arguments,
            sender: Some(sender),
            events,
            group,
        };
        if has_proxy {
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
    /// token in its fragment, which a browser never sends. The proxy itself never logs its token.
    pub fn page_link(&self, line: &str) -> Result<Option<String>> {
        let rest = line.strip_prefix("status page at http://");
        let Some((address, _)) = rest.and_then(|rest| rest.split_once('/')) else {
            return Ok(None);
        };
        let token = Token::load(&self.folder().join(TOKEN))?;
        Ok(Some(format!("http://{address}/#token={}", token.reveal())))
    }

    /// The Unix socket of QEMU's gdb stub.
    pub fn debug_socket(&self) -> PathBuf {
        self.folder().join(files::DEBUG_SOCKET)
    }

    /// Takes the pipe that types on the console. There is only one.
    pub fn take_keyboard(&mut self) -> Result<PipeWriter> {
        self.power.take_keyboard().context("the keyboard is in use")
    }

    /// Waits up to `timeout` for the next event. It fails once the proxy has ended unasked, and its
    /// last lines have been delivered.
    pub fn next_event(&mut self, timeout: Duration) -> Result<Event> {
        loop {
            match self.events.recv_timeout(timeout) {
                Ok(Message::Event(event)) => return Ok(event),
                Ok(Message::ConsoleEnded) => {
                    if let Some(sender) = &self.sender
                        && self.power.launch_again(&self.group, sender)?
                    {
                        continue;
                    }
                    self.sender = None;
                    self.proxy
                        .take()
                        .iter_mut()
                        .try_for_each(ProxyProcess::check)?;
                }
                Ok(Message::ProxyEnded) => {
                    self.proxy.iter_mut().try_for_each(ProxyProcess::check)?
                }
                Err(RecvTimeoutError::Timeout) => {
                    self.proxy.iter_mut().try_for_each(ProxyProcess::check)?;
                    return Ok(Event::Quiet);
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Ok(Event::Ended(self.power.wait()?));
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
        self.proxy = Some(ProxyProcess::start(&self.group, proxy, sender)?);
        Ok(())
    }

    /// Has QEMU killed after `time`, whatever the caller is doing by then. This replaces any
    /// earlier deadline.
    pub fn set_deadline(&mut self, time: Duration) {
        self.power.set_deadline(time);
    }

    /// Cuts a release's power, and turns it on again.
    pub fn cut_power(&mut self) -> Result<()> {
        self.power.cut()
    }
}
