//! Asks a monitor to take its baseline: the copy of the kernel that it compares with from then on.
//!
//! The command and its messages call the baseline the *reference*. A monitor takes one in each boot, and
//! treats a second request as a finding, so nothing here retries.

use anyhow::{Result, bail};
use bartizan_abi::mailbox::{BaselineOutcome, ToAgent, ToMonitor};

use crate::mailbox::{Mailbox, fresh_tag};

/// The `reference` command.
pub fn run(monitors: &[String]) -> Result<()> {
    let problems = request(monitors)?;
    if !problems.is_empty() {
        bail!(problems.join("; "));
    }
    Ok(())
}

/// Asks each of `monitors` and waits for its answer. Describes those that took no baseline.
///
/// There is no time limit, since nothing else may run until every monitor has answered.
pub fn request(monitors: &[String]) -> Result<Vec<String>> {
    let mut problems = Vec::new();
    for mut mailbox in Mailbox::open_all(monitors)? {
        let problem = match ask(&mut mailbox)? {
            BaselineOutcome::Taken => continue,
            BaselineOutcome::Refused => "refused: it takes one reference in each boot",
            BaselineOutcome::Failed => "could not take a reference, so the gate stays shut",
        };
        problems.push(format!("monitor `{}` {problem}", mailbox.monitor));
    }
    Ok(problems)
}

fn ask(mailbox: &mut Mailbox) -> Result<BaselineOutcome> {
    let tag = fresh_tag();
    mailbox.send(ToMonitor::TakeBaseline(tag))?;
    loop {
        if let Some(ToAgent::Baseline(answered, outcome)) = mailbox.receive(&mut [0; _])?
            && answered == tag
        {
            return Ok(outcome);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mailbox::fake;

    #[test]
    fn only_the_answer_to_this_request_counts() {
        let (mut mailbox, mut monitor) = fake::pair();
        let asking = std::thread::spawn(move || ask(&mut mailbox).unwrap());
        let ToMonitor::TakeBaseline(tag) = monitor.receive() else {
            panic!("not a request for the reference");
        };
        monitor.send(ToAgent::Baseline(!tag, BaselineOutcome::Taken));
        monitor.send(ToAgent::Close(tag));
        monitor.0.send(b"noise").unwrap();
        monitor.send(ToAgent::Baseline(tag, BaselineOutcome::Refused));
        assert_eq!(asking.join().unwrap(), BaselineOutcome::Refused);
    }
}
