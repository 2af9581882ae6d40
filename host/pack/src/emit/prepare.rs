//! Fetches each domain's parts, and arranges them in its RAM.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bartizan_attestation::AllowList;
use bartizan_program::program::Program;

use super::boot::Boot;
use super::parts::{self, Parts, missing};
use super::tree::board_tree::BoardTree;
use super::{guest, hooks, monitor, payload, reference};
use crate::error::Result;
use crate::model::{Guest, Model, Monitor};
use crate::plan::DomainPlan;

/// A domain with everything that it starts from.
pub(super) struct Prepared<'a> {
    pub plan: &'a DomainPlan<'a>,
    /// A monitor has none.
    pub kernel: Option<Cow<'a, Program>>,
    pub boot: Boot,
    /// The files in its initramfs, if its programs are measured.
    pub carried: AllowList,
}

/// Prepares the domain of each of `plans`, and returns them in the order of their indices.
pub(super) fn all<'a>(
    model: &Model,
    plans: &'a [DomainPlan<'a>],
    board_tree: Option<&BoardTree>,
    parts: &mut dyn Parts,
) -> Result<Vec<Prepared<'a>>> {
    let mut prepared = BTreeMap::new();
    for plan in plans {
        if let Some(guest) = plan.domain.guest() {
            prepared.insert(
                plan.index,
                prepare_guest(model, plan, guest, board_tree, parts)?,
            );
        }
    }
    // A monitor's settings are made from the kernel that it watches, so monitors take a second
    // pass.
    for plan in plans {
        if let Some(monitor) = plan.domain.monitor() {
            let watched = &prepared[&monitor.watch];
            prepared.insert(
                plan.index,
                prepare_monitor(model, plan, monitor, watched, parts)?,
            );
        }
    }
    Ok(prepared.into_values().collect())
}

fn prepare_guest<'a>(
    model: &Model,
    plan: &'a DomainPlan<'a>,
    guest: &'a Guest,
    board_tree: Option<&BoardTree>,
    parts: &mut dyn Parts,
) -> Result<Prepared<'a>> {
    let kernel = parts::kernel(guest, parts)?;
    let initramfs = parts::initramfs(plan, guest, model.measurement.as_ref(), parts)?;
    let carried = match &initramfs {
        Some(initramfs) if plan.measures => reference::carried(plan.domain, initramfs)?,
        _ => AllowList::default(),
    };
    if let Some(measurement) = model.measurement.as_ref().filter(|_| plan.measures) {
        hooks::check(measurement, plan.domain, guest, &kernel)?;
    }
    Ok(Prepared {
        plan,
        boot: guest::boot(plan, guest, &kernel, initramfs.as_deref(), board_tree)?,
        kernel: Some(kernel),
        carried,
    })
}

fn prepare_monitor<'a>(
    model: &Model,
    plan: &'a DomainPlan<'a>,
    monitor: &Monitor,
    watched: &Prepared<'_>,
    parts: &mut dyn Parts,
) -> Result<Prepared<'a>> {
    let watched = monitor::Watched {
        plan: watched.plan,
        kernel: watched
            .kernel
            .as_deref()
            .expect("no monitor watches another"),
        has_debian_modules: parts.has_debian_modules(),
    };
    let setup = monitor::set_up(model, plan, monitor, &watched, Some(parts))?;
    let runtime = parts.monitor_runtime();
    let runtime = runtime.map_err(missing("the monitor's runtime"))?;
    let payload = parts::payload(monitor, parts)?;
    let sealed = payload::seal(&payload, monitor.version, &model.trust);
    let sealed = sealed.map_err(|error| error.at(&monitor.payload_place))?;
    Ok(Prepared {
        plan,
        kernel: None,
        boot: monitor::boot(setup, &monitor::runtime(&runtime)?, &sealed),
        carried: AllowList::default(),
    })
}
