//! Works out which checks a system does without, for its reference values and for `check`.
//!
//! Monitors add up: a check is omitted only if no monitor of that Linux makes it.

use bartizan_abi::integrity::{Check, Feature, Permission};
use bartizan_attestation::{Omission, Omissions};

use crate::board::Risk;
use crate::model::{Model, Monitor, Role, monitors};

/// All that the system file decides.
pub(super) fn of_system(model: &Model) -> Omissions {
    let allowed = model.measurement.iter().flat_map(|it| &it.allowed);
    of_image(model) | Omissions::of_allow_lists(allowed)
}

/// Those that the image fixes. The rest depend on allow-lists, to which a proxy may add.
pub(super) fn of_image(model: &Model) -> Omissions {
    let measurement = model.measurement.as_ref();
    let mut omitted = Omissions::default();
    // Only a monitor signs quotes, and only a monitor uses the keys.
    omitted.add_if(!model.has_monitor(), Omission::Attestation);
    omitted.add_if(
        model.has_monitor() && !model.trust.is_release(),
        Omission::ReleaseKeys,
    );
    omitted.add_if(
        !measurement.is_some_and(|it| it.enforces),
        Omission::AllowListEnforcement,
    );

    let written = model.policy.written.as_ref();
    omitted.add_if(
        written.is_some_and(|policy| policy.has_permissive_type()),
        Omission::PolicyEnforcement,
    );

    for (index, domain) in model.domains.iter().enumerate() {
        for risk in Risk::ALL {
            let is_accepted = domain.devices.iter().any(|it| risk.of(it).is_some());
            omitted.add_if(is_accepted, of_risk(risk));
        }
        if !domain.is_linux() {
            continue;
        }
        // It has a name of its own, so that it does not hide how the base is checked.
        if domain.role != Role::Base && model.base().is_some() {
            omitted = omitted | Omission::GuestLinux.into();
            continue;
        }
        let is_measured = measurement.is_some_and(|it| it.programs == Some(index));
        omitted.add_if(!is_measured, Omission::ProgramMeasurement);
        let watchers = monitors(&model.domains)
            .map(|(_, monitor)| monitor)
            .filter(|monitor| monitor.watch == index && monitor.own_payload().is_none());
        omitted = omitted | of_kernel(&Vec::from_iter(watchers));
    }
    omitted
}

/// Those of a kernel that `watchers` check with `kernel-integrity`.
fn of_kernel(watchers: &[&Monitor]) -> Omissions {
    let mut omitted = Omissions::default();
    let is_protected = watchers.iter().any(|monitor| monitor.enforces);
    omitted.add_if(!is_protected, Omission::WriteProtection);
    if watchers.is_empty() {
        return omitted | Omission::KernelIntegrity.into();
    }
    let rules = || watchers.iter().map(|monitor| &monitor.rules);
    for (_, check) in Check::ALL {
        let is_skipped = rules().all(|rules| rules.skips(check));
        omitted.add_if(is_skipped, of_check(check));
    }
    for feature in Feature::ALL {
        let passes = rules().all(|rules| rules.permissions[feature as usize] != Permission::Forbid);
        if let Some(omission) = of_feature(feature) {
            omitted.add_if(passes, omission);
        }
    }
    omitted
}

fn of_check(check: Check) -> Omission {
    match check {
        Check::Mappings => Omission::Mappings,
        Check::Registers => Omission::Registers,
        Check::Modules => Omission::Modules,
        Check::ExecutableMemory => Omission::ExecutableMemory,
        Check::ModuleFiles => Omission::ModuleFiles,
        Check::Processes => Omission::Processes,
    }
}

/// `None` for a feature that an ordinary system uses unasked, and that the default allows.
fn of_feature(feature: Feature) -> Option<Omission> {
    match feature {
        Feature::FunctionTracing => Some(Omission::FunctionTracing),
        Feature::Kprobes => Some(Omission::Kprobes),
        Feature::Bpf | Feature::Modules => None,
    }
}

fn of_risk(risk: Risk) -> Omission {
    match risk {
        Risk::Dma => Omission::DmaIsolation,
        Risk::BootMedium => Omission::BootMediumIsolation,
        Risk::Interference => Omission::DeviceIsolation,
    }
}
