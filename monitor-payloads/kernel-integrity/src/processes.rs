//! Finds processes that are in only one of the task list and the table of process IDs.
//!
//! Linux adds a process to both, and removes it from both, under one lock. A suspicion names the
//! task and its ID together, and IDs are not soon reused, so processes that merely come and go
//! during sweeps never add up to a finding.

use bartizan_abi::integrity::Processes;
use bartizan_payload::{Finding, Source, Watched};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::linux::Linux;
use crate::symbols::padded;
use crate::verdicts::{GracePeriod, Verdicts};

const MAX_PROCESSES: usize = 1 << 16;
/// The table is a tree whose nodes each decide this many bits of an ID.
const NODE_BITS: u8 = 6;
const SLOTS: u64 = 1 << NODE_BITS;
/// IDs have 22 bits at most, so there are no more nodes and levels than this.
const MAX_NODES: u32 = 70_000;
const MAX_SHIFT: u8 = 18;
/// In the low bits of a slot that leads to another node.
const NODE_TAG: u64 = 2;
/// `task_struct.__state` until a task first runs, and `exit_state` while it is being removed.
const TASK_NEW: u32 = 0x800;
const EXIT_DEAD: u32 = 0x10;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Scratch([u64; MAX_PROCESSES]);

pub fn check<W: Watched>(linux: &Linux<W>, scratch: &mut Scratch, verdicts: &mut Verdicts<W>) {
    let layout = &linux.header.processes;
    let sweep = Sweep { linux, layout };
    let listed = sweep.walk_list(&mut scratch.0);
    let listed = match listed.or_else(|_| sweep.walk_list(&mut scratch.0)) {
        Ok(count) => &mut scratch.0[..count],
        Err(link) => {
            // One suspicion, however the break moves about.
            let source = Source::HIDDEN_PROCESS;
            let address = sweep.head();
            let detail = format_args!("the task list is broken or endless, at {link:#x}");
            return verdicts.suspect(GracePeriod::Long, Finding { source, address }, 0, detail);
        }
    };
    for &task in &*listed {
        let id = linux.half(task, layout.id);
        if id.and_then(|id| sweep.look_up(id)) != Some(task) {
            sweep.suspect(task, "the table of IDs", verdicts);
        }
    }
    listed.sort_unstable();
    let root = linux.word(linux.placement.text, layout.table).unwrap_or(0);
    sweep.walk_table(
        root,
        MAX_SHIFT + NODE_BITS,
        &mut { MAX_NODES },
        &mut |task| {
            if listed.binary_search(&task).is_err() {
                sweep.suspect(task, "the task list", verdicts);
            }
        },
    );
}

struct Sweep<'a, W> {
    linux: &'a Linux<'a, W>,
    layout: &'a Processes,
}

impl<W: Watched> Sweep<'_, W> {
    fn head(&self) -> u64 {
        self.linux.address(self.layout.init_task + self.layout.list)
    }

    /// Fills `tasks` and returns how many there are, or else the link where the walk failed.
    fn walk_list(&self, tasks: &mut [u64]) -> Result<usize, u64> {
        let head = self.head();
        let mut previous = head;
        let mut link = self.linux.word(head, 0).ok_or(head)?;
        for (count, task) in tasks.iter_mut().enumerate() {
            if link == head {
                return Ok(count);
            }
            *task = link.wrapping_sub(self.layout.list);
            let next = self.linux.word(link, 0).ok_or(link)?;
            // A task that has gone may be back at the end of the list, which would cut the walk short.
            if self.linux.word(previous, 0) != Some(link) {
                return Err(link);
            }
            previous = link;
            link = next;
        }
        Err(head)
    }

    /// The node that `slot` leads to, and its shift, which must be less than its parent's.
    fn node(&self, slot: u64, parents: u8) -> Option<(u64, u8)> {
        let node = (slot & 3 == NODE_TAG).then(|| slot - NODE_TAG)?;
        let [shift] = self.linux.bytes(node, self.layout.node_shift)?;
        (shift.saturating_add(NODE_BITS) <= parents).then_some((node, shift))
    }

    /// The process whose ID `slot` holds. A mere thread's ID has none.
    fn process(&self, slot: u64) -> Option<u64> {
        let pid = Some(slot).filter(|&slot| slot != 0 && slot & 3 == 0)?;
        let link = self.linux.word(pid, self.layout.pid_task)?;
        link.checked_sub(self.layout.pid_link)
    }

    fn look_up(&self, id: u32) -> Option<u64> {
        let mut slot = self
            .linux
            .word(self.linux.placement.text, self.layout.table)?;
        let mut parents = MAX_SHIFT + NODE_BITS;
        while let Some((node, shift)) = self.node(slot, parents) {
            let index = u64::from(id >> shift) % SLOTS;
            slot = self.linux.word(node, self.layout.node_slots + 8 * index)?;
            parents = shift;
        }
        self.process(slot)
    }

    fn walk_table(&self, slot: u64, parents: u8, budget: &mut u32, visit: &mut impl FnMut(u64)) {
        if let Some(task) = self.process(slot) {
            return visit(task);
        }
        let Some((node, shift)) = self.node(slot, parents).filter(|_| *budget > 0) else {
            return;
        };
        *budget -= 1;
        for index in 0..SLOTS {
            let slot = self.linux.word(node, self.layout.node_slots + 8 * index);
            self.walk_table(slot.unwrap_or(0), shift, budget, visit);
        }
    }

    fn suspect(&self, task: u64, missing: &str, verdicts: &mut Verdicts<W>) -> Option<()> {
        let linux = self.linux;
        let layout = self.layout;
        let id = linux.half(task, layout.id)?;
        let name = linux.bytes::<16>(task, layout.name)?;
        // Under PREEMPT_RT the lock's holder can be preempted, with a task half added or removed,
        // or with a thread that has called `exec` half way into its leader's place.
        let is_changing = linux.half(task, layout.state)? & TASK_NEW != 0
            || linux.half(task, layout.exit_state)? & EXIT_DEAD != 0
            || linux.word(task, layout.leader)? != task;
        let grace = if is_changing {
            GracePeriod::Long
        } else {
            GracePeriod::Short
        };
        let finding = Finding {
            source: Source::HIDDEN_PROCESS,
            address: task,
        };
        let detail = format_args!("process {id}, {}, is not in {missing}", padded(&name));
        verdicts.suspect(grace, finding, id.into(), detail);
        Some(())
    }
}
