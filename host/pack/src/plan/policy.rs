//! The permissions that a system needs, and the least policy that grants them.
//!
//! A system that names no policy boots with that one. A written policy may grant less, and `check`
//! then lists what it denies.

use std::fmt::{self, Display};
use std::sync::Arc;

use bartizan_havc::Permission;
use bartizan_havc::class::{
    BUILT_IN, HYPERVISOR, channel, console, core, device, domain, measurement, memory, payload,
    security,
};

use crate::error::Result;
use crate::model::{Domain, Model, ObjectKind, Role, Software, Types, monitors};
use crate::policy::Policy;

/// The policy that a system boots with, and what the system needs of any policy.
pub(crate) struct AccessControl {
    pub policy: Arc<Policy>,
    pub needs: Vec<Need>,
}

/// Has the first monitor that can enforce do so, unless the system file has decided.
///
/// A policy of the user's own may lack the permission, and the gate would then never open. Its
/// monitor goes without, which the omitted checks name.
pub(crate) fn enforce_by_default(model: &mut Model) {
    let choices = &model.policy;
    let domains = &model.domains;
    let type_of = |domain: &Domain| choices.types.of(ObjectKind::Domain, &domain.name);
    let can_enforce = |domain: &Domain| {
        domain.monitor().is_some_and(|monitor| {
            let [source, target] = [domain, &domains[monitor.watch]].map(type_of);
            let may_protect = |policy: &Arc<_>| lets(policy, source, target, memory::PROTECT);
            monitor.has_default_enforcement
                && monitor.own_payload().is_none()
                && choices.written.as_ref().is_none_or(may_protect)
        })
    };
    if !monitors(domains).any(|(_, monitor)| monitor.enforces)
        && let Some(index) = domains.iter().position(can_enforce)
        && let Software::Monitor(monitor) = &mut model.domains[index].software
    {
        monitor.enforces = true;
    }
}

/// Takes the policy that the system file names, or else derives the least one.
pub(crate) fn access_control(model: &Model) -> Result<AccessControl> {
    let needs = needs(model);
    let policy = match &model.policy.written {
        Some(written) => Arc::clone(written),
        None => {
            let text = derive(&model.policy.types, &needs);
            Arc::new(Policy::parse(&text, "derived policy")?)
        }
    };
    Ok(AccessControl { policy, needs })
}

/// What `policy` refuses of `needs`. A permission that it does not declare is refused.
pub(crate) fn denied(needs: &[Need], policy: &Policy) -> Vec<Need> {
    let mut denied = needs.to_vec();
    for need in &mut denied {
        (need.permissions).retain(|&it| !lets(policy, &need.source, &need.target, it));
    }
    denied.retain(|need| !need.permissions.is_empty());
    denied
}

/// What `policy` refuses of that without which a release's monitor does not start.
pub(crate) fn denied_for_release(model: &Model, policy: &Policy) -> Vec<Need> {
    let types = &model.policy.types;
    let mut needs = Needs {
        types,
        reason: "",
        list: Vec::new(),
    };
    for (monitor, settings) in monitors(&model.domains) {
        needs.devices(monitor);
        needs.add(
            monitor,
            needs.of(&model.domains[settings.relay]),
            &[domain::RESTART],
        );
    }
    denied(&needs.list, policy)
}

/// Whether an action goes ahead under `policy`.
fn lets(policy: &Policy, source: &str, target: &str, permission: Permission) -> bool {
    let [class, permission] = names(permission);
    let ruling = policy.query([source, target, class, permission]);
    ruling.is_ok_and(|ruling| ruling.allowed || ruling.permissive)
}

/// The names of a permission's class and of the permission.
fn names(permission: Permission) -> [&'static str; 2] {
    let (class, permissions) = BUILT_IN[usize::from(permission.class.0)];
    [class, permissions[usize::from(permission.bit())]]
}

/// Permissions of one class that the system file implies.
#[derive(Clone, PartialEq)]
pub(crate) struct Need {
    /// The heading that it goes under.
    reason: &'static str,
    source: String,
    target: String,
    permissions: Vec<Permission>,
}

/// A rule, less its first word and its semicolon.
impl Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [class, first] = names(self.permissions[0]);
        write!(f, "{} {}:{class} ", self.source, self.target)?;
        match Vec::from_iter(self.permissions.iter().map(|&p| names(p)[1])) {
            all if all.len() > 1 => write!(f, "{{ {} }}", all.join(" ")),
            _ => f.write_str(first),
        }
    }
}

/// The needs that have been found so far, each once.
struct Needs<'a> {
    types: &'a Types,
    reason: &'static str,
    list: Vec<Need>,
}

impl<'a> Needs<'a> {
    fn of(&self, domain: &Domain) -> &'a str {
        self.types.of(ObjectKind::Domain, &domain.name)
    }

    fn add(&mut self, source: &Domain, target: &str, permissions: &[Permission]) {
        let need = Need {
            reason: self.reason,
            source: self.of(source).to_owned(),
            target: target.to_owned(),
            permissions: permissions.to_vec(),
        };
        if !self.list.contains(&need) {
            self.list.push(need);
        }
    }

    fn devices(&mut self, owner: &Domain) {
        for owned in &owner.devices {
            self.add(
                owner,
                self.types.of(ObjectKind::Device, &owned.name),
                &[device::MAP],
            );
        }
    }

    fn monitors(&mut self, domains: &[Domain], loads_policies: bool) {
        self.reason = "Monitors";
        for monitor in domains {
            let Some(settings) = monitor.monitor() else {
                continue;
            };
            let watched = &domains[settings.watch];
            let relay = &domains[settings.relay];
            if settings.access.memory {
                self.add(monitor, self.of(watched), &[memory::READ]);
            }
            if settings.enforces {
                self.add(monitor, self.of(watched), &[memory::PROTECT]);
            }
            if settings.access.registers {
                self.add(monitor, self.of(watched), &[core::INSPECT]);
            }
            if settings.every.is_some() && relay.role == Role::Base {
                self.add(monitor, self.of(relay), &[core::BORROW]);
            }
            self.add(monitor, self.of(watched), &[domain::STATUS]);
            self.add(monitor, self.of(relay), &[domain::MESSAGE]);
            for other in [watched, relay] {
                self.add(other, self.of(monitor), &[domain::NOTIFY]);
            }
            self.add(
                monitor,
                self.types.of(ObjectKind::Payload, &monitor.name),
                &[payload::LOAD],
            );
            self.add(monitor, HYPERVISOR, &[security::READ_AUDIT]);
            if loads_policies {
                self.add(monitor, HYPERVISOR, &[security::LOAD_POLICY]);
            }
        }
    }

    /// What the proxy learns and does through the first monitor.
    fn proxy(&mut self, domains: &[Domain]) {
        self.reason = "Attestation and administration, through the first monitor";
        let Some((monitor, settings)) = domains.iter().find_map(|d| Some((d, d.monitor()?))) else {
            return;
        };
        self.add(monitor, HYPERVISOR, &[measurement::QUOTE]);
        self.add(monitor, HYPERVISOR, &[security::STATUS]);
        self.add(monitor, self.of(&domains[settings.watch]), &[console::USE]);
        self.add(
            monitor,
            self.of(&domains[settings.relay]),
            &[domain::RESTART],
        );
        let others = domains
            .iter()
            .enumerate()
            .filter(|(index, d)| *index != settings.watch && d.name != monitor.name);
        for (_, other) in others {
            self.add(monitor, self.of(other), &[domain::STATUS]);
            // For its last words, if it fails.
            if other.role != Role::Monitor {
                self.add(monitor, self.of(other), &[console::USE]);
            }
        }
    }

    fn updates(&mut self, base: &Domain, domains: &[Domain]) {
        self.reason = "Restarts and signed updates";
        for other in domains {
            if other.care.is_restartable {
                self.add(base, self.of(other), &[domain::RESTART]);
            }
            if other.updates.is_some() {
                self.add(base, self.of(other), &[domain::LOAD]);
                for (monitor, _) in monitors(domains) {
                    self.add(monitor, self.of(other), &[domain::LOAD, domain::RESTART]);
                }
            }
        }
    }

    fn base(&mut self, base: &Domain, domains: &[Domain]) {
        self.reason = "What the base sees";
        self.add(base, HYPERVISOR, &[security::STATUS]);
        for other in domains.iter().filter(|other| other.role != Role::Base) {
            self.add(base, self.of(other), &[domain::STATUS]);
            if other.paging.as_ref().is_some_and(|p| p.expose_store) {
                self.add(base, self.of(other), &[memory::MAP_STORE]);
            }
            if other.attachable {
                self.add(base, self.of(other), &[console::USE]);
            }
        }

        self.reason = "Sandboxes";
        let sandboxes = Vec::from_iter(
            domains
                .iter()
                .filter_map(|d| Some((self.of(d), d.sandbox?))),
        );
        for &(target, sandbox) in &sandboxes {
            let mut cores = vec![core::LEND, core::RECLAIM];
            let mut life = vec![domain::START, domain::RESTART];
            cores.extend((sandboxes.len() > 1).then_some(core::SWITCH));
            life.extend((sandbox.max_download > 0).then_some(domain::LOAD));
            self.add(base, target, &cores);
            self.add(base, target, &life);
        }
    }
}

/// Everything that the system's domains have to be allowed.
fn needs(model: &Model) -> Vec<Need> {
    let types = &model.policy.types;
    let domains = &model.domains;
    let mut needs = Needs {
        types,
        reason: "Devices",
        list: Vec::new(),
    };
    domains.iter().for_each(|owner| needs.devices(owner));
    needs.monitors(domains, model.policy.key.is_some());
    needs.proxy(domains);
    if let Some(measurement) = &model.measurement
        && let Some(measurer) = measurement.measurer(domains)
    {
        needs.reason = "Measuring programs";
        needs.add(measurer, HYPERVISOR, &[measurement::EXTEND]);
    }
    if let Some(base) = model.base() {
        needs.base(base, domains);
        needs.updates(base, domains);
    }
    needs.reason = "Channels";
    for shared in &model.channels {
        for end in shared.between {
            let all = [channel::USE, channel::RING];
            needs.add(
                &domains[end],
                types.of(ObjectKind::Channel, &shared.name),
                &all,
            );
        }
    }
    needs.list
}

/// The text of a policy that allows just `needs`, in the order that `checkpolicy` wants.
fn derive(types: &Types, needs: &[Need]) -> String {
    let mut text = String::from("# The least policy that the system file needs.\n\n");
    text.extend(BUILT_IN.iter().map(|(class, _)| format!("class {class}\n")));
    text += "\nsid kernel\n\n";
    for (class, permissions) in BUILT_IN {
        text += &format!("class {class} {{ {} }}\n", permissions.join(" "));
    }
    text += "\n";
    let labels = types.labels();
    text.extend(labels.iter().map(|name| format!("type {name};\n")));
    for group in needs.chunk_by(|a, b| a.reason == b.reason) {
        text += &format!("\n# {}\n", group[0].reason);
        text.extend(group.iter().map(|need| format!("allow {need};\n")));
    }
    let all = labels.join(" ");
    text + &format!(
        "\nrole r;\nrole r types {{ {all} }};\nuser u roles r;\n\nsid kernel u:r:{HYPERVISOR}\n"
    )
}
