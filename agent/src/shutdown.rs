//! `bartizan-agent shutdown`: has the monitors tell the proxy that this boot ends cleanly.
//!
//! It succeeds only if the proxy has stored the notice of every monitor, and waits for a bounded time.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bartizan_abi::mailbox::{ToAgent, ToMonitor};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::mailbox::{Mailbox, fresh_tag};

/// How long the monitors' last checks and the proxy's answers may take together.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Announces the shutdown to `monitors`, or to all if none is named. None of them vouches for this
/// boot again.
pub fn run(monitors: &[String]) -> Result<()> {
    let mut mailboxes = Mailbox::connect_all(monitors)?;
    let tag = fresh_tag();
    for mailbox in &mut mailboxes {
        // A running relay drops the first two. If the relay has died, they end the session that it left.
        for message in [
            ToMonitor::Opened(tag),
            ToMonitor::Closed(tag),
            ToMonitor::ShuttingDown(tag),
        ] {
            mailbox.send(message)?;
        }
    }
    let deadline = Instant::now() + TIMEOUT;
    let mut failed = Vec::new();
    for mut mailbox in mailboxes {
        if !was_stored(&mut mailbox, tag, deadline)? {
            failed.push(mailbox.monitor);
        }
    }
    ensure!(
        failed.is_empty(),
        "the proxy has not heard of the shutdown from monitor `{}`",
        failed.join("`, `")
    );
    Ok(())
}

fn was_stored(mailbox: &mut Mailbox, tag: u32, deadline: Instant) -> Result<bool> {
    loop {
        let timeout = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()))?;
        if poll(
            &mut [PollFd::new(mailbox.as_fd(), PollFlags::POLLIN)],
            timeout,
        )? == 0
        {
            return Ok(false);
        }
        if let Some(ToAgent::ShutdownStored(answered, is_stored)) = mailbox.receive(&mut [0; _])?
            && answered == tag
        {
            return Ok(is_stored);
        }
    }
}
