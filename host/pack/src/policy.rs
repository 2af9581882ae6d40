//! A system's access control: its policy, and the type of each of its objects.

mod derive;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bartizan_abi::image::Span;
use bartizan_abi::policy::{MAX_TABLE, Settings};
use bartizan_abi::signed::PublicKey;
use bartizan_havc::class::{BUILT_IN, HYPERVISOR};
use bartizan_havc::compile::{self, Hint, Kind};
use bartizan_havc::{Name, Permission, Type, Vector, table};
use zerocopy::FromZeros;

pub(crate) use self::derive::{Need, derive, needs};
use crate::board::Device;
use crate::error::{Error, Place, Result, Source, error};
use crate::read;
use crate::system::System;

const _: () = assert!(MAX_TABLE == table::MAX_BYTES);

/// What `file = "sample:sandbox"` names.
pub(crate) const SANDBOX_SAMPLE: &str = include_str!("../../../../havc/policies/sandbox.te");

/// A policy that has compiled, with its text.
pub struct Policy {
    source: Source,
    compiled: compile::Policy,
}

/// What a policy says of one action.
pub struct Ruling {
    /// Whether a rule allows it.
    pub allowed: bool,
    /// Whether its source's denials are not enforced.
    pub permissive: bool,
    /// Whether it is logged.
    pub logged: bool,
    /// Each rule that has a bearing, as `FILE:LINE: TEXT`.
    pub rules: Vec<String>,
}

impl Policy {
    /// Reads and compiles the policy at `path`.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&read::text(path)?, path)
    }

    /// Compiles `text` as if it were the file at `path`.
    pub fn parse(text: &str, path: impl Into<PathBuf>) -> Result<Self> {
        let (text, path) = (read::normalise(text), path.into());
        let source = Source::new(path, text);
        match compile::Policy::compile(&source.text) {
            Ok(compiled) => Ok(Self { source, compiled }),
            Err(fault) => {
                let error = Error::new(fault.message).at(&fault.place);
                let error = match fault.hint {
                    Hint::Help(help) => error.help(help),
                    Hint::Against(place, label) => error.against(&place, label),
                    Hint::Choices(choices) => {
                        error.suggest(&source.text[fault.place], choices.iter().map(|c| &**c))
                    }
                };
                Err(error.within(&Arc::new(source)))
            }
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.source.path
    }

    /// Its text.
    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// Its compiled table.
    pub fn bytes(&self) -> &[u8] {
        self.compiled.bytes()
    }

    /// Whether `source` may do `permission` of `class` to `target`, and by which rules.
    pub fn query(&self, [source, target, class, permission]: [&str; 4]) -> Result<Ruling> {
        let table = self.compiled.table();
        let (source, target) = (self.find_type(source)?, self.find_type(target)?);
        let found = Name::new(class).and_then(|name| table.find_class(&name));
        let Some(number) = found else {
            let error = error!("there is no class `{class}`");
            return Err(error.suggest(class, table.class_names().map(Name::as_str)));
        };
        let found = Name::new(permission).and_then(|name| table.find_permission(number, &name));
        let Some(permission) = found else {
            let choices = table.permission_names(number).unwrap_or_default();
            let error = error!("class `{class}` has no permission `{permission}`");
            return Err(error.suggest(permission, choices.iter().map(Name::as_str)));
        };

        let decision = table.decide(source, target, number);
        let allowed = decision.masks.allow & permission.mask() != 0;
        let rules = self.compiled.rules(source, target, permission);
        let rules = rules.filter(|r| matches!(r.kind, Kind::Allow | Kind::AuditAllow) == allowed);
        Ok(Ruling {
            allowed,
            permissive: decision.permissive,
            logged: Vector::from(decision).logs(permission),
            rules: rules.map(|rule| self.cite(&rule.place)).collect(),
        })
    }

    fn find_type(&self, name: &str) -> Result<Type> {
        let table = self.compiled.table();
        let found = Name::new(name).and_then(|name| table.find_type(&name));
        found.ok_or_else(|| {
            let error = error!("{} has no type `{name}`", self.source.path.display());
            error.suggest(name, table.type_names().map(Name::as_str))
        })
    }

    fn cite(&self, place: &Place) -> String {
        let Source { path, text, .. } = &self.source;
        let line = text[..place.start].matches('\n').count() + 1;
        let code = text[place.clone()]
            .lines()
            .flat_map(|line| line.split('#').next());
        let words = Vec::from_iter(code.flat_map(str::split_whitespace));
        format!("{}:{line}: {}", path.display(), words.join(" "))
    }
}

/// The kinds of thing that have a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sort {
    Domain,
    Channel,
    Device,
    /// Named after its monitor.
    Payload,
}

impl Sort {
    pub const ALL: [Self; 4] = [Self::Domain, Self::Channel, Self::Device, Self::Payload];

    /// Its key in `[policy.types]`.
    pub fn key(self) -> &'static str {
        ["domain", "channel", "device", "payload"][self as usize]
    }

    /// The type that the thing called `name` has unless it is given one.
    pub fn default_type(self, name: &str) -> String {
        let is_identifier = name.starts_with(|c: char| c.is_ascii_alphabetic());
        let prefix = if is_identifier { "" } else { "x" };
        match self {
            Self::Domain => format!("{prefix}{name}_t"),
            _ => format!("{prefix}{name}_{}_t", self.key()),
        }
    }
}

/// A domain, channel, device or payload.
pub(crate) struct Object {
    pub sort: Sort,
    pub name: String,
    pub type_name: String,
    /// Where the system file gives its type, or else its name.
    pub place: Place,
}

/// The type of each of a system's objects.
pub(crate) struct Types(pub Vec<Object>);

impl Types {
    pub fn of(&self, sort: Sort, name: &str) -> &str {
        let found = self.0.iter().find(|o| o.sort == sort && o.name == name);
        &found.expect("every object has a type").type_name
    }

    /// The type of each label, the hypervisor's first.
    pub fn labels(&self) -> Vec<&str> {
        let mut labels = vec![HYPERVISOR];
        for object in &self.0 {
            if !labels.contains(&&*object.type_name) {
                labels.push(&object.type_name);
            }
        }
        labels
    }

    /// Refuses a policy that lacks one of them.
    pub fn check(&self, policy: &Policy) -> Result<()> {
        let own = policy.find_type(HYPERVISOR);
        own.map_err(|error| error.help(format!("add `type {HYPERVISOR};` to it")))?;
        self.0.iter().try_for_each(|object| {
            let (key, name) = (object.sort.key(), &object.name);
            let help = format!("declare it, or set {key}.{name} in [policy.types]");
            let found = policy.find_type(&object.type_name).map(drop);
            found.map_err(|error| error.help(help).at(&object.place))
        })
    }
}

/// What `[policy]` comes to.
pub(crate) struct AccessControl {
    pub policy: Policy,
    pub is_derived: bool,
    pub types: Types,
    pub needs: Vec<Need>,
    pub key: Option<PublicKey>,
    pub version: u64,
    pub cache_entries: usize,
    /// The indices of the domains whose denials are findings.
    pub quarantine: Vec<usize>,
}

impl AccessControl {
    /// What the hypervisor is told, given where the table is in the image.
    pub fn describe(&self, system: &System, table: Span) -> Settings {
        let mut settings = Settings {
            table,
            memory: system.layout.policy,
            version: self.version,
            cache_entries: self.cache_entries as u32,
            quarantine: self
                .quarantine
                .iter()
                .fold(0, |bits, index| bits | 1 << index),
            ..Settings::new_zeroed()
        };
        let labels = self.types.labels();
        for (slot, name) in settings.types.iter_mut().zip(&labels) {
            slot[..name.len()].copy_from_slice(name.as_bytes());
        }
        let label = |sort, name: &str| {
            let name = self.types.of(sort, name);
            labels.iter().take_while(|other| **other != name).count() as u8
        };
        for (slot, channel) in settings.channels.iter_mut().zip(system.channels()) {
            *slot = label(Sort::Channel, &channel.name);
        }
        for (index, domain) in system.domains().iter().enumerate() {
            settings.domains[index] = label(Sort::Domain, &domain.name);
            if domain.monitor().is_some() {
                settings.payloads[index] = label(Sort::Payload, &domain.name);
            }
            let real = crate::devices::mappings(domain).into_iter().map(|m| m.host);
            let spans = real.chain(domain.stand_ins().flat_map(Device::pages));
            for (slot, span) in settings.devices[index].iter_mut().zip(spans) {
                // A stand-in has the label of the device that it replaces.
                let is_there = |d: &&&Device| {
                    let stand_in = d.qemu.stand_in.as_deref().into_iter();
                    let mut pages = d.pages().chain(stand_in.flat_map(Device::pages));
                    pages.any(|pages| pages.overlaps(span))
                };
                for device in domain.devices.iter().filter(is_there) {
                    *slot |= 1 << label(Sort::Device, &device.name);
                }
            }
        }
        settings
    }
}

/// The names of a permission's class and of the permission.
fn names(permission: Permission) -> [&'static str; 2] {
    let (class, permissions) = BUILT_IN[usize::from(permission.class.0)];
    [class, permissions[usize::from(permission.bit())]]
}

impl System {
    /// The policy that it boots with.
    pub fn policy(&self) -> &Policy {
        &self.access.policy
    }

    /// The key that a policy must be signed with to be loaded, if any can be.
    pub fn policy_key(&self) -> Option<PublicKey> {
        self.access.key
    }

    /// The version of the policy that it boots with.
    pub fn policy_version(&self) -> u64 {
        self.access.version
    }

    /// Checks that it could load `policy`, and returns what it needs that `policy` refuses.
    pub fn denied_by(&self, policy: &Policy) -> Result<Vec<impl Display + use<>>> {
        let check = self.access.types.check(policy);
        check.map_err(|error| error.within(&self.source))?;
        let mut denied = Vec::new();
        for need in &self.access.needs {
            let mut need = need.clone();
            need.permissions.retain(|&permission| {
                let [class, permission] = names(permission);
                let ruling = policy.query([&need.source, &need.target, class, permission]);
                !ruling.is_ok_and(|ruling| ruling.allowed || ruling.permissive)
            });
            denied.extend((!need.permissions.is_empty()).then_some(need));
        }
        Ok(denied)
    }
}
