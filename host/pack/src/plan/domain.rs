//! One domain's share of the plan: all that `emit` needs to know of the rest of the system to write
//! that domain's device tree and fill its RAM.

use bartizan_abi::image::Emulated;

use super::channels::{self, MappedChannel};
use super::layout::{Layout, Placement};
use super::{cmdline, emulated};
use crate::model::{Domain, Hardware, Model, base_index, monitors, relayed_by};

/// A domain, and what has been decided about it.
pub(crate) struct DomainPlan<'a> {
    /// Its index among the model's domains, and in the boot image.
    pub index: usize,
    pub domain: &'a Domain,
    pub hardware: Hardware,
    pub placement: &'a Placement,
    pub emulated: Emulated,
    /// Its whole command line. A monitor's is empty.
    pub bootargs: String,
    /// The channels that it maps.
    pub channels: Vec<MappedChannel>,
    /// The names of the monitors whose messages it carries.
    pub relays: Vec<&'a str>,
    /// Whether its programs are measured.
    pub measures: bool,
    /// The modules that it needs beside those of its devices.
    pub modules: &'a [String],
}

/// The plan of each domain, in the model's order.
pub(crate) fn domains<'a>(model: &'a Model, layout: &'a Layout) -> Vec<DomainPlan<'a>> {
    let channels = channels::describe_all(model, layout);
    let measurer = model.measurement.as_ref().and_then(|it| it.programs);
    let release = (model.hardware.board.release.as_ref()).filter(|_| model.release.is_some());
    let plan = |(index, domain): (usize, &'a Domain)| {
        let emulated = emulated::addresses(&model.hardware, &model.domains, index);
        let is_watched = monitors(&model.domains).any(|(_, monitor)| monitor.watch == index);
        let measures = measurer == Some(index);
        let bootargs = match domain.guest() {
            Some(guest) => cmdline::bootargs(guest, emulated.uart, is_watched, measures),
            None => String::new(),
        };
        DomainPlan {
            index,
            domain,
            hardware: model.hardware,
            placement: &layout.domains[index],
            emulated,
            bootargs,
            channels: channels::mapped_by(&channels, index),
            relays: relayed_by(&model.domains, index),
            measures,
            modules: release.filter(|_| is_watched).map_or(&[], |it| &it.modules),
        }
    };
    model.domains.iter().enumerate().map(plan).collect()
}

/// The core for the hypervisor's own interrupts: an idle one, or else the base's first.
pub(crate) fn service_core(hardware: &Hardware, domains: &[Domain]) -> u8 {
    let is_idle = |core: &u8| domains.iter().all(|domain| !domain.cores.contains(core));
    let idle = (0..hardware.cores as u8).find(is_idle);
    let bases_first = base_index(domains).map(|base| domains[base].cores[0]);
    // A scheduled monitor would take the idle core for whole slices, and doorbells and polls would
    // wait for those.
    let is_scheduled = monitors(domains).any(|(_, monitor)| monitor.every.is_some());
    let is_urgent = |it: &Domain| it.is_real_time() || it.sharing.wiring.polled != 0;
    let is_needed = is_scheduled && domains.iter().any(is_urgent);
    bases_first
        .filter(|_| is_needed)
        .or(idle)
        .or(bases_first)
        .unwrap_or(0)
}
