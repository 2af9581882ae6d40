//! A session's QEMU as a process: its console, its log and its deadline.

use std::io::{self, PipeReader, Read};
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bartizan_process::cleanup::Group;

use super::board::Mailbox;
use super::events::{self, Event, Message};
use super::replug::Replug;
use super::text::QueryFilter;
use crate::network::{HUB_WARNING, USB_WARNING};

/// What QEMU reads, and who sees what it writes.
pub(super) struct Streams {
    pub keyboard: PipeReader,
    pub filter: Option<QueryFilter>,
    pub replug: Option<Replug>,
    pub mailbox: Option<Arc<Mailbox>>,
}

/// A running QEMU. Dropping it kills it.
pub(super) struct QemuProcess {
    process: Arc<Mutex<Child>>,
    /// Dropping this calls off the deadline.
    deadline: Option<Sender<()>>,
}

impl QemuProcess {
    /// Starts `command`, and sends on its log, its console and then [`Message::ConsoleEnded`].
    pub fn start(
        group: &Group,
        mut command: Command,
        streams: Streams,
        sender: Sender<Message>,
    ) -> Result<Self> {
        let (console, stdout) = io::pipe()?;
        let (log, stderr) = io::pipe()?;
        let Streams {
            keyboard,
            filter,
            replug,
            mailbox,
        } = streams;
        let log_sender = sender.clone();
        let log = thread::spawn(move || forward_log(log, mailbox.as_deref(), &log_sender));
        thread::spawn(move || {
            forward_console(console, filter, replug, &sender);
            // The log's last lines may say how the next boot is chosen.
            let _ = log.join();
            let _ = sender.send(Message::ConsoleEnded);
        });
        let process = group.spawn(command.stdin(keyboard).stdout(stdout).stderr(stderr))?;
        Ok(Self {
            process: Arc::new(Mutex::new(process)),
            deadline: None,
        })
    }

    /// Ends it at once.
    pub fn kill(&self) {
        // This fails only if it has ended already.
        let _ = lock(&self.process).kill();
    }

    pub fn wait(&self) -> io::Result<ExitStatus> {
        lock(&self.process).wait()
    }

    pub fn set_deadline(&mut self, time: Duration) {
        let (deadline, called_off) = mpsc::channel();
        self.deadline = Some(deadline);
        let process = self.process.clone();
        thread::spawn(move || {
            if called_off.recv_timeout(time) == Err(RecvTimeoutError::Timeout) {
                // This fails only if it has ended already.
                let _ = lock(&process).kill();
            }
        });
    }
}

impl Drop for QemuProcess {
    fn drop(&mut self) {
        let mut process = lock(&self.process);
        // These fail only if it has ended already.
        let _ = process.kill();
        let _ = process.wait();
    }
}

fn lock(process: &Mutex<Child>) -> MutexGuard<'_, Child> {
    process.lock().unwrap_or_else(PoisonError::into_inner)
}

fn forward_console(
    mut console: PipeReader,
    mut filter: Option<QueryFilter>,
    mut replug: Option<Replug>,
    sender: &Sender<Message>,
) {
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
}

fn forward_log(log: PipeReader, mailbox: Option<&Mailbox>, sender: &Sender<Message>) {
    let lines = events::lines(log).filter_map(|line| match mailbox {
        Some(mailbox) => mailbox.filter(line),
        None => Some(line),
    });
    for line in lines {
        let is_harmless = line.ends_with(HUB_WARNING) || line.starts_with(USB_WARNING);
        if !is_harmless {
            let _ = sender.send(Message::Event(Event::Qemu(line)));
        }
    }
}
