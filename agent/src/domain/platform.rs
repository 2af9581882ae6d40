//! What a transition acts on: the hypervisor, Linux's hotplug, and notes that outlive the agent.

use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};
use bartizan_abi::control::{Request, Status};
use nix::sys::signal::{SigSet, SigmaskHow};

use super::hotplug;
use crate::control::{Control, RUN_DIR};
use crate::say;

/// Says that the agent owes Linux a CPU, should that be offline and not lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The CPU is being taken offline.
    Leaving,
    /// The CPU is offline, with this [activity](hotplug::activity). If that changes it has been
    /// online since, and the debt is paid.
    Returning(u64),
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
    fn note(&mut self, cpu: u32) -> Result<Option<Note>>;
    fn set_note(&mut self, cpu: u32, note: Option<Note>) -> Result<()>;
    /// Tells the user something beside the command's own outcome.
    fn remark(&mut self, text: &str);
}

/// The real thing. While it exists no other agent acts, and signals that can wait do.
pub struct Machine {
    control: Control,
    old_mask: SigSet,
}

impl Machine {
    /// Waits for this process's turn.
    pub fn open() -> Result<Self> {
        let control = Control::open()?;
        let old_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self { control, old_mask })
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // Setting a mask that was in force before cannot fail.
        let _ = self.old_mask.thread_set_mask();
    }
}

fn note_path(cpu: u32) -> String {
    format!("{RUN_DIR}/owed-cpu{cpu}")
}

impl Platform for Machine {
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

    fn note(&mut self, cpu: u32) -> Result<Option<Note>> {
        match fs::read_to_string(note_path(cpu)) {
            // One that was created and never written is still a debt.
            Ok(text) => Ok(Some(text.parse().map_or(Note::Leaving, Note::Returning))),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| note_path(cpu)),
        }
    }

    fn set_note(&mut self, cpu: u32, note: Option<Note>) -> Result<()> {
        let path = note_path(cpu);
        let written = match note {
            Some(Note::Leaving) => fs::write(&path, ""),
            Some(Note::Returning(activity)) => fs::write(&path, activity.to_string()),
            None => fs::remove_file(&path),
        };
        written.with_context(|| format!("cannot change {path}"))
    }

    fn remark(&mut self, text: &str) {
        say!("{text}");
    }
}
