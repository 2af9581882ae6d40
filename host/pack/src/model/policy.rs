//! What `[policy]` says, and the type of each of a system's objects.

use std::sync::Arc;

use bartizan_abi::signed::PublicKey;
use bartizan_havc::class::HYPERVISOR;

use crate::policy::Policy;
use crate::source::Place;

/// What `[policy]` says, with the defaults filled in.
pub(crate) struct PolicyChoices {
    /// The policy that `file` names. It declares every one of `types`.
    pub written: Option<Arc<Policy>>,
    pub types: Types,
    /// The key that a later policy must be signed with. Without one, none can be loaded.
    pub key: Option<PublicKey>,
    pub version: u64,
    pub cache_entries: usize,
    /// The indices of the domains whose denials are findings.
    pub quarantine: Vec<usize>,
}

/// The kinds of thing that have a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ObjectKind {
    Domain,
    Channel,
    Device,
    /// Named after its monitor.
    Payload,
}

impl ObjectKind {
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
    pub kind: ObjectKind,
    pub name: String,
    pub type_name: String,
    /// Where the system file gives its type, or else its name.
    pub place: Place,
}

/// The type of each of a system's objects.
pub(crate) struct Types(pub Vec<Object>);

impl Types {
    pub fn of(&self, kind: ObjectKind, name: &str) -> &str {
        let found = self.0.iter().find(|o| o.kind == kind && o.name == name);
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
}
