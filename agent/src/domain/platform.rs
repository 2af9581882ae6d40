//! What a transition acts on: the hypervisor, Linux's hotplug, and records that outlive the agent.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use bartizan_abi::control::{Request, Status};
use nix::sys::signal::{SigSet, SigmaskHow};

use super::hotplug;
use crate::control::{Control, RUN_DIR};
use crate::say;

/// Written before a step, as in a write-ahead log. It says that a CPU has to be brought back online
/// if it is found offline and not lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IntentRecord {
    /// The CPU is being taken offline.
    GoingOffline,
    /// The CPU is offline, with this [activity](hotplug::activity). If that changes it has been
    /// online since, and there is nothing to repair.
    Offline(u64),
}

/// The steps that transitions are made of. The agent may die between any two.
pub trait Platform {
    fn domains(&mut self) -> Result<Vec<Status>>;
    fn request(&mut self, request: Request) -> Result<()>;
    /// The index of the domain that the agent runs in.
    fn own_domain(&mut self) -> Result<u32>;
    fn is_online(&mut self, cpu: u32) -> Result<bool>;
    fn set_online(&mut self, cpu: u32, online: bool) -> Result<()>;
    fn activity(&mut self, cpu: u32) -> Result<u64>;
    fn intent(&mut self, cpu: u32) -> Result<Option<IntentRecord>>;
    fn set_intent(&mut self, cpu: u32, intent: Option<IntentRecord>) -> Result<()>;
    /// Tells the user something beside the command's own outcome.
    fn log(&mut self, text: &str);
}

/// The running Linux and its hypervisor. While it exists no other agent acts, and signals that can wait do.
pub struct LinuxPlatform {
    control: Control,
    old_mask: SigSet,
}

impl LinuxPlatform {
    /// Waits for this process's turn.
    pub fn open() -> Result<Self> {
        let control = Control::open()?;
        let old_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self { control, old_mask })
    }
}

impl Drop for LinuxPlatform {
    fn drop(&mut self) {
        // Setting a mask that was in force before cannot fail.
        let _ = self.old_mask.thread_set_mask();
    }
}

fn intent_path(cpu: u32) -> String {
    format!("{RUN_DIR}/owed-cpu{cpu}")
}

impl Platform for LinuxPlatform {
    fn domains(&mut self) -> Result<Vec<Status>> {
        self.control.domains()
    }

    fn request(&mut self, request: Request) -> Result<()> {
        self.control.request(request, &[]).map(drop)
    }

    fn own_domain(&mut self) -> Result<u32> {
        Ok(self.control.status(bartizan_abi::control::CALLER)?.domain)
    }

    fn is_online(&mut self, cpu: u32) -> Result<bool> {
        hotplug::is_online(cpu)
    }

    fn set_online(&mut self, cpu: u32, online: bool) -> Result<()> {
        hotplug::set_online(cpu, online)
    }

    fn activity(&mut self, cpu: u32) -> Result<u64> {
        hotplug::activity(cpu)
    }

    fn intent(&mut self, cpu: u32) -> Result<Option<IntentRecord>> {
        match fs::read_to_string(intent_path(cpu)) {
            // One that was created and never written still counts.
            Ok(text) => Ok(Some(
                text.parse()
                    .map_or(IntentRecord::GoingOffline, IntentRecord::Offline),
            )),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| intent_path(cpu)),
        }
    }

    fn set_intent(&mut self, cpu: u32, intent: Option<IntentRecord>) -> Result<()> {
        let path = intent_path(cpu);
        let written = match intent {
            Some(IntentRecord::GoingOffline) => fs::write(&path, ""),
            Some(IntentRecord::Offline(activity)) => fs::write(&path, activity.to_string()),
            None => fs::remove_file(&path),
        };
        written.with_context(|| format!("cannot change {path}"))
    }

    fn log(&mut self, text: &str) {
        say!("{text}");
    }
}
