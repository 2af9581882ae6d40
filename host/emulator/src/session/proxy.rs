//! A session's proxy as a process: its log, and what to say if it ends unasked.

use std::collections::VecDeque;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Result, bail};
use bartizan_process::cleanup::Group;

use super::events::{self, Event, Message};

/// How many of its last lines may hold its error.
const LAST_LINES: usize = 10;

/// A running `bartizan-proxy serve`. Dropping it kills it.
pub(super) struct ProxyProcess {
    process: Child,
    arguments: String,
    /// Set once its log has closed, which it does only by ending.
    last_lines: Arc<OnceLock<VecDeque<String>>>,
}

impl ProxyProcess {
    /// Starts `command`, and sends on each line of its log and then [`Message::ProxyEnded`].
    pub fn start(group: &Group, mut command: Command, sender: Sender<Message>) -> Result<Self> {
        let (log, writer) = std::io::pipe()?;
        command.stdin(Stdio::null());
        command.stdout(writer.try_clone()?).stderr(writer);
        let arguments = Vec::from_iter(command.get_args().map(|word| word.to_string_lossy()));
        let proxy = Self {
            arguments: arguments.join(" "),
            process: group.spawn(&mut command)?,
            last_lines: Arc::default(),
        };
        let last_lines = proxy.last_lines.clone();
        thread::spawn(move || {
            let mut last = VecDeque::new();
            for line in events::lines(log) {
                if last.len() == LAST_LINES {
                    last.pop_front();
                }
                last.push_back(line.clone());
                let _ = sender.send(Message::Event(Event::Proxy(line)));
            }
            last_lines.get_or_init(|| last);
            let _ = sender.send(Message::ProxyEnded);
        });
        Ok(proxy)
    }

    /// Fails if it has ended, with its own error if it gave one.
    pub fn check(&mut self) -> Result<()> {
        let Some(last) = self.last_lines.get() else {
            return Ok(());
        };
        let status = self.process.wait()?;
        let is_error = |line: &&String| line.starts_with("error: ") || line.contains(" panicked ");
        // An empty line comes between an error and advice on usage, which is not for this user.
        let error = (last.iter().skip_while(|line| !is_error(line)))
            .take_while(|line| !line.is_empty())
            .map(|line| line.strip_prefix("error: ").unwrap_or(line).trim());
        match Vec::from_iter(error).join(" ") {
            error if error.is_empty() => bail!("the proxy has died ({status})"),
            error => bail!(
                "the proxy has failed: {error}\nIt was started as: bartizan-proxy {}",
                self.arguments
            ),
        }
    }
}

impl Drop for ProxyProcess {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
