//! Access control as the boot image describes it to the hypervisor: the label of each object.
//!
//! A label is an index into a list of type names. The hypervisor looks those names up in each
//! policy that it loads, so a later policy may number its types differently.

use bartizan_abi::image::Span;
use bartizan_abi::policy::Settings;
use zerocopy::FromZeros;

use crate::board::BoardDevice;
use crate::model::{Domain, Model, ObjectKind};
use crate::plan::devices;

/// What the hypervisor is told, given where the `table` is in the image and the `memory` for
/// policies.
pub(super) fn describe(model: &Model, table: Span, memory: Span) -> Settings {
    let choices = &model.policy;
    let mut settings = Settings {
        table,
        memory,
        version: choices.version,
        cache_entries: choices.cache_entries as u32,
        ..Settings::new_zeroed()
    };
    for index in &choices.quarantine {
        settings.quarantine |= 1 << index;
    }
    let labels = choices.types.labels();
    for (slot, name) in settings.types.iter_mut().zip(&labels) {
        slot[..name.len()].copy_from_slice(name.as_bytes());
    }
    let label = |kind, name: &str| {
        let name = choices.types.of(kind, name);
        let position = labels.iter().position(|other| *other == name);
        position.expect("every type has a label") as u8
    };
    for (slot, channel) in settings.channels.iter_mut().zip(&model.channels) {
        *slot = label(ObjectKind::Channel, &channel.name);
    }
    for (index, domain) in model.domains.iter().enumerate() {
        settings.domains[index] = label(ObjectKind::Domain, &domain.name);
        if domain.monitor().is_some() {
            settings.payloads[index] = label(ObjectKind::Payload, &domain.name);
        }
        for (slot, mapping) in settings.devices[index]
            .iter_mut()
            .zip(devices::mappings(domain))
        {
            for device in &domain.devices {
                if lies_in(domain, device, mapping.pages) {
                    *slot |= 1 << label(ObjectKind::Device, &device.name);
                }
            }
        }
    }
    settings
}

/// Whether `span` has a page of `device`, or of its stand-in, which takes the device's label.
fn lies_in(domain: &Domain, device: &BoardDevice, span: Span) -> bool {
    let stand_in = device.qemu.stand_in.as_deref().into_iter();
    let own = devices::extent(domain, device).into_iter();
    let mut pages = own.chain(stand_in.flat_map(BoardDevice::pages));
    pages.any(|pages| pages.overlaps(span))
}
