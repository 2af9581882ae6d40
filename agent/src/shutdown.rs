//! `bartizan-agent shutdown`: has the monitors tell the proxy that this boot ends cleanly.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bartizan_abi::mailbox::{ToAgent, ToMonitor};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::mailbox::{Mailbox, fresh_tag};

/// How long the monitors' last checks and the proxy's answers may take together.
const PATIENCE: Duration = Duration::from_secs(15);

/// Takes leave of `monitors`, or of all if none is named. None of them vouches for this boot again.
pub fn run(monitors: &[String]) -> Result<()> {
    let (mut mailboxes, tag) = (Mailbox::call_all(monitors)?, fresh_tag());
    for mailbox in &mut mailboxes {
        // These get past no relay. If that has died, they end the session that it left.
        for message in [
            ToMonitor::Opened(tag),
            ToMonitor::Closed(tag),
            ToMonitor::ShuttingDown(tag),
        ] {
            mailbox.send(message)?;
        }
    }
    let (deadline, mut unheard) = (Instant::now() + PATIENCE, Vec::new());
    for mut mailbox in mailboxes {
        if !was_heard(&mut mailbox, tag, deadline)? {
            unheard.push(mailbox.monitor);
        }
    }
    ensure!(
        unheard.is_empty(),
        "the proxy has not heard of the shutdown from monitor `{}`",
        unheard.join("`, `")
    );
    Ok(())
}

fn was_heard(mailbox: &mut Mailbox, tag: u32, deadline: Instant) -> Result<bool> {
    loop {
        let patience = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()))?;
        if poll(
            &mut [PollFd::new(mailbox.as_fd(), PollFlags::POLLIN)],
            patience,
        )? == 0
        {
            return Ok(false);
        }
        if let Some(ToAgent::ShutdownStored(answered, heard)) = mailbox.receive(&mut [0; _])?
            && answered == tag
        {
            return Ok(heard);
        }
    }
}
