//! The programs that init keeps running.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::libc::{SIGHUP, SIGINT, SIGTERM};
use nix::unistd::Pid;

use super::process::SIGNALLED;
use crate::say;

/// What ends sooner than this is restarted no faster, lest it spin a core.
pub const RESTART_PERIOD: Duration = Duration::from_secs(1);

struct Service {
    name: &'static str,
    start: Box<dyn Fn() -> Result<Pid>>,
    pid: Pid,
    started: Instant,
}

#[derive(Default)]
pub struct Services(Vec<Service>);

impl Services {
    /// Calls `start` now, and again whenever the process that it returns crashes or is killed.
    pub fn keep(
        &mut self,
        name: &'static str,
        start: impl Fn() -> Result<Pid> + 'static,
    ) -> Result<()> {
        self.0.push(Service {
            name,
            pid: start().context(name)?,
            start: Box::new(start),
            started: Instant::now(),
        });
        Ok(())
    }

    /// Acts on the end of any process, with its `status` as a shell would give it.
    pub fn ended(&mut self, pid: Pid, status: u8) -> Result<()> {
        let Some(index) = self.0.iter().position(|service| service.pid == pid) else {
            return Ok(());
        };
        let service = self.0.swap_remove(index);
        match status.checked_sub(SIGNALLED).map(i32::from) {
            // It has said why it gave up, or someone has asked it to stop.
            None | Some(SIGHUP | SIGINT | SIGTERM) => Ok(()),
            Some(signal) => {
                say!("{} died of signal {signal}; restarting it", service.name);
                sleep(RESTART_PERIOD.saturating_sub(service.started.elapsed()));
                self.keep(service.name, service.start)
            }
        }
    }
}
