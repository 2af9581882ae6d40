//! What `check` prints about a system that it accepts: a heading for each part, with rows under it.

use std::fmt::{self, Display, Formatter};

use bartizan_abi::image::{self as abi, Span};
use bartizan_attestation::Omissions;
use bartizan_keys::stored::Public;
use bartizan_keys::trust::Trust;

use super::omissions;
use crate::board::Risk;
use crate::model::{
    Channel, Domain, Guest, Initramfs, Kernel, Measurement, Model, Monitor, POLICIES, PRIMITIVES,
    Paging, Pin, PolicyChoices, Release, Role, Software,
};
use crate::plan::policy::{self, AccessControl};
use crate::plan::sharing;
use crate::plan::{self, Layout, Placement, Plan, channels};
use crate::read::pins;
use crate::units::{Addresses, MIB, Size};

/// Writes the whole summary, with no line break at its end.
pub(crate) fn summary(f: &mut Formatter<'_>, model: &Model, plan: &Plan) -> fmt::Result {
    let layout = &plan.layout;
    hardware(f, model, layout)?;
    for (one, placement) in model.domains.iter().zip(&layout.domains) {
        domain(f, model, one, placement)?;
    }
    for (one, entry) in model
        .channels
        .iter()
        .zip(channels::describe_all(model, layout))
    {
        channel(f, &model.domains, one, &entry)?;
    }
    if model.has_monitor() {
        keys(f, &model.trust)?;
    }
    if let Some(settings) = &model.release {
        release(f, settings)?;
    }
    if let Some(settings) = &model.measurement {
        measurement(f, &model.domains, settings)?;
    }
    access_control(f, &model.policy, &plan.access)?;
    omitted(f, omissions::of_system(model))
}

fn hardware(f: &mut Formatter<'_>, model: &Model, layout: &Layout) -> fmt::Result {
    let hardware = &model.hardware;
    let plural = if hardware.cores == 1 { "" } else { "s" };
    write!(
        f,
        "{}: {} core{plural}",
        hardware.board.name, hardware.cores
    )?;
    let memory = Size(hardware.memory);
    let free = Size(layout.free / MIB * MIB);
    write!(
        f,
        ", GICv{}, {memory} of memory ({free} free)",
        hardware.gic
    )?;

    heading(f, "hypervisor")?;
    row(f, "memory", format!("from {:#010x}", layout.image.start))?;
    let core = plan::service_core(hardware, &model.domains);
    row(f, "console", format!("served by core {core}"))
}

fn domain(
    f: &mut Formatter<'_>,
    model: &Model,
    domain: &Domain,
    placement: &Placement,
) -> fmt::Result {
    let name = &domain.name;
    let title = match domain.role {
        Role::Guest if domain.sandbox.is_some() => format!("domain {name} (sandbox)"),
        Role::Guest => format!("domain {name}"),
        Role::Base => format!("domain {name} (base)"),
        Role::Monitor => format!("monitor {name}"),
    };
    heading(f, title)?;
    match &domain.software {
        Software::Guest(software) => guest(f, software).and_then(|()| care(f, domain))?,
        Software::Monitor(software) => monitor(f, software, &model.domains[software.watch])?,
    }

    row(f, "cores", cores(domain, model.base()))?;
    match domain.max_download() {
        None => {}
        Some(0) => row(f, "downloads", "none")?,
        Some(most) => row(f, "downloads", format!("up to {}", Size(most)))?,
    }
    if let Some(base) = model.base().filter(|_| domain.attachable) {
        row(f, "console", format!("{} can attach to it", base.name))?;
    }
    let label = match domain.paging {
        Some(_) => "store",
        None => "memory",
    };
    for bank in &placement.ram {
        row(f, label, size_and_place(bank.host))?;
    }
    for bank in &placement.flash {
        row(f, "flash", size_and_place(bank.host))?;
    }
    if let Some(settings) = &domain.paging {
        paging(f, domain, settings, placement.local)?;
    }
    for device in &domain.devices {
        let name = &device.name;
        let how = if domain.is_filtered(device) {
            ", filtered"
        } else {
            ""
        };
        row(f, "device", format!("{name}: {}{how}", device.description))?;
        if let Some(holder) = sharing::holder(&model.domains, device)
            && domain.is_polled(device)
        {
            let holder = &model.domains[holder].name;
            row(
                f,
                "polled",
                format!("{name}, since {holder} holds its interrupt line"),
            )?;
        }
        for harm in Risk::ALL.iter().filter_map(|risk| risk.of(device)) {
            row(f, "accepted", format!("with {name} it can {harm}"))?;
        }
    }
    let pins = Vec::from_iter(domain.pins().map(|it| format!("{} {}", it.number, it.safe)));
    if !pins.is_empty() {
        row(f, "pins", pins.join(", "))?;
    }
    Ok(())
}

fn guest(f: &mut Formatter<'_>, guest: &Guest) -> fmt::Result {
    if let Some(loader) = guest.loader.as_ref().filter(|it| it.boots_kernel) {
        row(f, "loader", &loader.title)?;
    }
    row(f, "kernel", &guest.title)?;
    match &guest.initramfs {
        Initramfs::None => {}
        Initramfs::Generated => row(f, "initramfs", "generated")?,
        Initramfs::File(bytes) => row(f, "initramfs", Size(bytes.len() as u64))?,
    }
    if !guest.cmdline.is_empty() {
        row(f, "cmdline", &*guest.cmdline)?;
    }
    Ok(())
}

fn care(f: &mut Formatter<'_>, domain: &Domain) -> fmt::Result {
    let settings = domain.care.supervision;
    if let period @ 1.. = settings.watchdog_ms {
        let boot = settings.boot_ms;
        row(f, "watchdog", format!("{period}ms, and {boot}ms to boot"))?;
    }
    match settings.max_restarts {
        _ if !domain.care.restarts => row(f, "on fault", "stop")?,
        u32::MAX => row(f, "on fault", "restart")?,
        most => row(
            f,
            "on fault",
            format!("restart, up to {most} times in a row"),
        )?,
    }
    if domain.care.is_restartable {
        row(f, "restarts", "whenever the base asks")?;
    }
    match domain.updates {
        Some(updates) => row(
            f,
            "updates",
            format!("signed programs above version {}", updates.version),
        ),
        None => Ok(()),
    }
}

fn monitor(f: &mut Formatter<'_>, monitor: &Monitor, watched: &Domain) -> fmt::Result {
    row(f, "payload", &monitor.payload)?;
    let period = monitor.period;
    let intervals = match monitor.every {
        Some(every) => {
            format!("{every:?} between the proxy's runs and about {period:?} between its own")
        }
        None => format!("up to {period:?} between checks"),
    };
    row(f, "watches", format!("{}, with {intervals}", watched.name))?;
    let access = match (monitor.access.memory, monitor.access.registers) {
        (true, true) => "memory, registers",
        (true, false) => "memory",
        (false, true) => "registers",
        (false, false) => "none",
    };
    row(f, "access", access)?;
    if monitor.enforces {
        row(f, "enforces", "write protection of the kernel")?;
    }
    Ok(())
}

fn cores(domain: &Domain, base: Option<&Domain>) -> String {
    let lender = base.filter(|base| base.cores.len() > 1);
    match (domain.sandbox, lender) {
        (None, _) if domain.cores.is_empty() => "a free one, or else the base's in turn".into(),
        (None, _) => Vec::from_iter(domain.cores.iter().map(u8::to_string)).join(", "),
        (Some(_), None) => "none, and no base has one to lend".into(),
        (Some(sandbox), Some(base)) => {
            format!("up to {}, lent by {}", sandbox.max_cores, base.name)
        }
    }
}

fn paging(f: &mut Formatter<'_>, domain: &Domain, paging: &Paging, local: Span) -> fmt::Result {
    let (mode, records) = if paging.primitive.seals() {
        ("sealed", "tags and versions")
    } else {
        ("hashed", "digests")
    };
    let primitive = word(&PRIMITIVES, &paging.primitive);
    let policy = word(&POLICIES, &paging.policy);
    let with = if paging.crypto_extension {
        "with"
    } else {
        "without"
    };
    let how = format!("{mode} by {primitive}, {with} the crypto extension; {policy}");
    row(f, "paging", how)?;

    let parts = paging.parts(domain.memory, local.start);
    let pool = format!("{} at {}", Size(paging.local), Addresses(parts.pool));
    row(f, "pool", pool)?;
    let kept = Size(parts.records.size);
    let other = Size(parts.stack.size + parts.entries.size);
    let overhead = format!("{kept} of {records}, {other} of other state");
    row(f, "beside it", overhead)?;

    for span in pins::foreseen(domain, paging).expect("the pins were checked when they were read") {
        row(f, "pinned", size_and_place(span))?;
    }
    // A sample's sections have no addresses until it is built.
    if let Some(Kernel::Sample(_)) = domain.guest().map(|guest| &guest.kernel.value) {
        for pin in &paging.pins {
            if let Pin::Section(name) = &pin.value {
                row(f, "pinned", name)?;
            }
        }
    }
    if paging.expose_store {
        row(f, "exposed", "the base can read and write its store")?;
    }
    Ok(())
}

fn channel(
    f: &mut Formatter<'_>,
    domains: &[Domain],
    channel: &Channel,
    entry: &abi::Channel,
) -> fmt::Result {
    let name = &channel.name;
    heading(f, format!("channel {name}"))?;
    row(f, "size", format!("{} each way", Size(channel.size)))?;
    row(f, "memory", Addresses(entry.memory))?;
    for end in &entry.ends {
        let domain = &domains[end.domain as usize].name;
        let way = match end.guest {
            0 => format!("through the port channel.{name}"),
            address => format!("at {address:#x}, with doorbell {}", end.intid),
        };
        row(f, "end", format!("{domain}, {way}"))?;
    }
    Ok(())
}

fn release(f: &mut Formatter<'_>, release: &Release) -> fmt::Result {
    heading(f, "release")?;
    row(f, "name", &release.name)?;
    row(f, "version", release.version)?;
    row(f, "security", release.security)?;
    release
        .replaces
        .iter()
        .try_for_each(|name| row(f, "replaces", name))?;
    row(f, "deadline", format!("{} s", release.deadline.as_secs()))?;
    release.root.iter().try_for_each(|root| {
        row(
            f,
            "root",
            format!("{}, in slots of {}", root.path.display(), Size(root.slot)),
        )
    })
}

fn keys(f: &mut Formatter<'_>, trust: &Trust) -> fmt::Result {
    heading(f, "keys")?;
    if trust.is_release() {
        row(f, "image", "release: it refuses development keys")?;
    } else {
        row(f, "image", "development: not for devices in the field")?;
        row(f, "trusts", "the development key, which everyone has")?;
    }
    if let Some(keyring) = trust.keyring() {
        for key in keyring.trusted() {
            row(f, "trusts", format!("{} ({})", key.public, key.state()))?;
        }
        row(f, "fleet", keyring.fleet)?;
        row(f, "ring", keyring.folder.display())?;
    }
    Ok(())
}

fn measurement(
    f: &mut Formatter<'_>,
    domains: &[Domain],
    measurement: &Measurement,
) -> fmt::Result {
    heading(f, "measurement")?;
    row(f, "list", Size(measurement.list))?;
    match measurement.measurer(domains) {
        Some(domain) => row(f, "programs", format!("measured in {}", domain.name))?,
        None => row(f, "programs", "not measured")?,
    }
    let Some(allowed) = &measurement.allowed else {
        return row(f, "allowed", "anything");
    };
    let more = match allowed.digests.len() {
        0 => String::new(),
        count => format!(" and {count} digests"),
    };
    let how = if measurement.enforces {
        "enforced"
    } else {
        "checked by the proxy"
    };
    row(f, "allowed", format!("what the image carries{more}, {how}"))
}

fn access_control(
    f: &mut Formatter<'_>,
    choices: &PolicyChoices,
    access: &AccessControl,
) -> fmt::Result {
    heading(f, "policy")?;
    match &choices.written {
        Some(policy) => row(f, "rules", policy.path().display())?,
        None => row(f, "rules", "the least that this system needs")?,
    }
    let loading = match choices.key.map(Public) {
        Some(key) => format!("signed by {key}, above version {}", choices.version),
        None => "none: there is no key".into(),
    };
    row(f, "loading", loading)?;
    for need in policy::denied(&access.needs, &access.policy) {
        row(f, "denies", need)?;
    }
    Ok(())
}

fn omitted(f: &mut Formatter<'_>, omitted: Omissions) -> fmt::Result {
    heading(f, "checks omitted")?;
    let Some(width) = omitted.iter().map(|it| it.name().len()).max() else {
        return write!(f, "\n  none");
    };
    for omission in omitted.iter() {
        write!(f, "\n  {:width$}  {}", omission.name(), omission.meaning())?;
    }
    Ok(())
}

/// The word for `meaning` among `choices`.
fn word<T: PartialEq>(choices: &[(&'static str, T)], meaning: &T) -> &'static str {
    let found = choices.iter().find(|(_, other)| other == meaning);
    found.expect("everything has a word").0
}

fn size_and_place(span: Span) -> String {
    format!("{} at {}", Size(span.size), Addresses(span))
}

fn heading(f: &mut Formatter<'_>, title: impl Display) -> fmt::Result {
    write!(f, "\n\n{title}")
}

fn row(f: &mut Formatter<'_>, label: &str, value: impl Display) -> fmt::Result {
    write!(f, "\n  {label:<11}{value}")
}
