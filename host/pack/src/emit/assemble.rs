//! Joins the hypervisor, the system's description and the domains' files into a boot image.
//!
//! The file holds, in this order: the hypervisor, the description, each domain's pager and loads,
//! the policy, and then the allow-list and the list of parts if the system is measured.

use bartizan_abi::image::{self as abi, Load, MAGIC, NO_DOMAIN, Protection, VERSION, flag};
use bartizan_abi::integrity::Settings;
use bartizan_abi::measure;
use bartizan_abi::monitor::SETTINGS;
use bartizan_attestation::AllowList;
use zerocopy::{FromZeros, IntoBytes};

use super::hypervisor::{self, Hypervisor};
use super::image::Image;
use super::parts::{self, Parts, missing};
use super::prepare::{self, Prepared};
use super::tree::board_tree::{self, BoardTree};
use super::writer::Writer;
use super::{omissions, paging, policy, program, reference};
use crate::board::Board;
use crate::error::{Result, error};
use crate::model::{Hardware, Model, base_index};
use crate::plan::descriptor::{describe, too_many};
use crate::plan::{self, Plan, channels, page_size};
use crate::units::{Addresses, Size};

/// Makes the boot image.
pub(crate) fn assemble(model: &Model, plan: &Plan, parts: &mut dyn Parts) -> Result<Image> {
    let layout = &plan.layout;
    let board_tree = board_tree::fetch(model, parts)?;
    let plans = plan::domains(model, layout);
    let domains = prepare::all(model, &plans, board_tree.as_ref(), parts)?;

    let mut writer = Writer::new(fetch_hypervisor(&model.hardware, parts)?);
    let mut system = describe_system(model);
    let mut carried = AllowList::default();
    for prepared in &domains {
        let entry = add_domain(&mut writer, model, prepared, parts)?;
        system
            .domains
            .push(entry)
            .expect("the domains were counted");
        carried.digests.extend(&prepared.carried.digests);
    }
    for channel in channels::describe_all(model, layout) {
        system
            .channels
            .push(channel)
            .expect("the channels were counted");
    }
    let table = writer.add("policy", plan.access.policy.bytes());
    system.policy = policy::describe(model, table, layout.policy);
    if let Some(measurement) = &model.measurement {
        let allowed = writer.add("allow-list", &reference::enforced(measurement, &carried));
        system.measure = measure::Settings {
            memory: layout.measurements,
            items: writer.add_item_list(),
            allowed,
            enforces: measurement.enforces.into(),
        };
    }
    let (bytes, items) = writer.finish(&system);

    if bytes.len() as u64 > layout.image.size {
        let size = Size(bytes.len() as u64);
        let room = Addresses(layout.image);
        let error = error!("the boot image, of {size}, outgrows its memory at {room}");
        return Err(error.help("give the domains less memory, or the board more"));
    }
    let contents =
        |prepared: &Prepared<'_>| (prepared.plan.domain.name.clone(), prepared.boot.contents);
    let measurement = model.measurement.as_ref();
    let omitted = omissions::of_image(model);
    Ok(Image {
        address: layout.image.start,
        contents: domains.iter().map(contents).collect(),
        board_tree: board_tree.map(BoardTree::for_boot_loader),
        reference: measurement.map(|it| reference::values(it, omitted, carried, &items, &bytes)),
        qemu_arguments: qemu_cpu(model.hardware.board, &domains),
        bytes,
    })
}

fn fetch_hypervisor(hardware: &Hardware, parts: &mut dyn Parts) -> Result<Hypervisor> {
    let file = parts.hypervisor(hardware.board, hardware.gic);
    let file = file.map_err(missing("the hypervisor"))?;
    hypervisor::flatten(hardware, &file)
        .map_err(|error| error.context("the hypervisor is unusable"))
}

/// The system's description, before anything is added to its lists.
fn describe_system(model: &Model) -> abi::System {
    let first_running = model.domains.iter().position(|d| !d.cores.is_empty());
    let console_input = base_index(&model.domains).or(first_running);
    abi::System {
        magic: MAGIC,
        version: VERSION,
        cores: model.hardware.cores,
        service_core: plan::service_core(&model.hardware, &model.domains).into(),
        console_input: console_input.map_or(NO_DOMAIN, |index| index as u32),
        // The monitor's own deadline comes first, so that it can say why.
        trial_ms: (model.release.as_ref()).map_or(0, |it| it.deadline.as_millis() as u64 + 30_000),
        ..abi::System::new_zeroed()
    }
}

/// Adds the files of one domain to the image, and returns its entry in the description.
fn add_domain(
    writer: &mut Writer,
    model: &Model,
    prepared: &Prepared<'_>,
    parts: &mut dyn Parts,
) -> Result<abi::Domain> {
    let Prepared { plan, boot, .. } = prepared;
    let domain = plan.domain;
    let mut entry = describe(&plan.hardware, &model.domains, plan.index, plan.placement)?;
    entry.entry = boot.contents.entry;
    entry.argument = boot.argument;
    entry.flags |= page_size::flags(kernel_page_size(prepared));
    if plan.measures {
        entry.flags |= flag::MEASURES;
    }
    for &fill in &boot.fills {
        let pushed = entry.fills.push(fill);
        pushed.ok_or_else(|| too_many(domain, "values filled in at boot"))?;
    }
    if let Some(settings) = &domain.paging {
        let kernel = prepared.kernel.as_deref().expect("no monitor is paged");
        let worker = parts::worker(settings, parts)?;
        let worker = writer.add(&format!("{}/pager", domain.name), &worker);
        entry.paging = paging::describe(domain, settings, plan.placement.local, kernel, worker)?;
    }
    if let Some(kernel) = prepared.kernel.as_deref() {
        program::describe(model, domain, kernel, boot, &mut entry.downloads)?;
    }
    for load in boot.loads(domain, plan.placement)? {
        if domain.max_download().is_some() && load.is_program() {
            entry.downloads.program_loads += 1;
        }
        let file = writer.add(&format!("{}/{}", domain.name, load.label), &load.bytes);
        let guest = load.address;
        if entry.flags & flag::ENFORCES != 0 && guest == SETTINGS {
            entry.protection = protection(&load.bytes, Load { guest, file });
        }
        entry
            .loads
            .push(Load { guest, file })
            .expect("the loads were counted");
    }
    Ok(entry)
}

/// What the hypervisor enforces for a monitor with these `settings`. If they are not in
/// `kernel-integrity`'s format, that is nothing, and it refuses the monitor's call.
fn protection(settings: &[u8], load: Load) -> Protection {
    let mut words = vec![0u64; settings.len().div_ceil(8)];
    let aligned = &mut words.as_mut_bytes()[..settings.len()];
    aligned.copy_from_slice(settings);
    Settings::parse(aligned).map_or_else(Protection::new_zeroed, |it| it.protection(load))
}

fn kernel_page_size(prepared: &Prepared<'_>) -> Option<u64> {
    page_size::of(prepared.kernel.as_deref()?)
}

/// QEMU's arguments for another CPU, if a kernel needs a page size that the board's usual one
/// lacks.
fn qemu_cpu(board: &'static Board, domains: &[Prepared<'_>]) -> &'static [String] {
    let mut sizes = domains.iter().filter_map(kernel_page_size);
    if sizes.all(|size| board.cores.page_sizes.contains(&size)) {
        return &[];
    }
    &board.qemu.every_page_size
}
