//! A dry run of packing, with the user's own files alone.
//!
//! It calls the code that packing calls and throws the result away, so `check` finds every problem
//! that shows before a part is fetched or built.

use bartizan_program::program::Program;

use super::monitor::{self, Watched};
use super::tree::board_tree::{self, BoardTree};
use super::{guest, tree};
use crate::error::{Result, error};
use crate::model::{Domain, Guest, Initramfs, Kernel, Model};
use crate::plan::{self, DomainPlan, Layout, page_size};
use crate::units::{MIB, Size};

/// Debian's kernel and the generated initramfs take half of this before they have done anything.
const MIN_DEBIAN_MEMORY: u64 = 96 * MIB;
const MIN_SAMPLE_MEMORY: u64 = MIB;

/// Refuses a system that no parts could be packed into.
pub(crate) fn rehearse(model: &Model, layout: &Layout) -> Result<()> {
    let board_tree = board_tree::own(model.hardware.board, &model.boot_loader)?;
    let board_tree = board_tree.as_ref();
    let plans = plan::domains(model, layout);
    for plan in &plans {
        let Some(guest) = plan.domain.guest() else {
            continue;
        };
        page_size::check(
            plan.hardware.board,
            guest,
            page_size::foreseen(&guest.kernel),
        )?;
        tree::build(plan, None, &[], board_tree)?;
        match &guest.kernel.value {
            Kernel::Unbuilt => {}
            Kernel::Sample(_) => check_memory(plan.domain, &guest.title, MIN_SAMPLE_MEMORY)?,
            Kernel::Debian(_) => check_memory(plan.domain, "Debian's kernel", MIN_DEBIAN_MEMORY)?,
            Kernel::File(kernel) => {
                rehearse_kernel(model, &plans, plan, guest, kernel, board_tree)?
            }
        }
    }
    Ok(())
}

fn check_memory(domain: &Domain, kernel: &str, least: u64) -> Result<()> {
    if domain.memory < least {
        return Err(error!("{kernel} needs {} of memory", Size(least)).at(&domain.memory_place));
    }
    Ok(())
}

/// Arranges a domain whose `kernel` the system file names, and sets up each monitor that watches
/// it.
fn rehearse_kernel(
    model: &Model,
    plans: &[DomainPlan<'_>],
    plan: &DomainPlan<'_>,
    guest: &Guest,
    kernel: &Program,
    board_tree: Option<&BoardTree>,
) -> Result<()> {
    let initramfs = match &guest.initramfs {
        Initramfs::File(bytes) => Some(bytes.as_slice()),
        Initramfs::Generated | Initramfs::None => None,
    };
    let boot = guest::boot(plan, guest, kernel, initramfs, board_tree)?;
    boot.loads(plan.domain, plan.placement)?;

    let watched = Watched {
        plan,
        kernel,
        has_debian_modules: false,
    };
    for own in plans {
        if let Some(monitor) = own.domain.monitor().filter(|it| it.watch == plan.index) {
            monitor::set_up(model, own, monitor, &watched, None)?;
        }
    }
    Ok(())
}
