//! The checks that a device does without, under the names that every command and file gives them.
//!
//! `pack` works out those of an image and writes them into its reference values. The proxy adds
//! those of its own file. None is ever a device's own word.

use std::fmt::{self, Display};
use std::ops::BitOr;

use serde::{Deserialize, Serialize};

use crate::allow::AllowList;

/// Declares [`Omission`] from one table, so that none can lack a name or a meaning.
macro_rules! omissions {
    ($($variant:ident $name:literal $meaning:literal,)*) => {
        /// One check that a device does without.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Omission {
            $(#[doc = $meaning] #[serde(rename = $name)] $variant,)*
        }

        impl Omission {
            /// Every one, in the order in which they are shown.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// What logs, the API and reference values call it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// What its absence means, for an operator.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }
        }
    };
}

omissions! {
    Gate "gate" "the gate stays open whatever is found",
    Attestation "attestation" "nothing shows which image booted or what has run",
    CleanShutdown "clean-shutdown" "a power cut can hide a finding",
    ProgramMeasurement "program-measurement" "Linux's programs are not measured",
    AllowList "allow-list" "no program or download is judged",
    AllowListEnforcement "allow-list-enforcement" "the device starts unknown programs and downloads",
    ExcludedPaths "excluded-paths" "programs under some paths are never judged",
    KernelIntegrity "kernel-integrity" "no monitor checks Linux's kernel",
    WriteProtection "write-protection" "a change to kernel code lands, and can be undone unseen",
    Mappings "mappings" "the kernel's page tables are not checked",
    Registers "registers" "the cores' control registers are not checked",
    Modules "modules" "changed and hidden modules are not found",
    ModuleFiles "module-files" "a module is trusted as it is first seen",
    ExecutableMemory "executable-memory" "unknown code in the kernel is not found",
    Processes "processes" "hidden processes are not found",
    FunctionTracing "function-tracing" "a hook on a kernel function is no finding",
    Kprobes "kprobes" "a kprobe is no finding",
    GuestLinux "guest-linux" "a Linux other than the base is neither watched nor measured",
    PolicyEnforcement "policy-enforcement" "the policy has a type whose denials are only logged",
    ReleaseKeys "release-keys" "the image trusts the development key, which everyone has",
    DmaIsolation "dma-isolation" "a device's owner can read and write all RAM",
    BootMediumIsolation "boot-medium-isolation" "a domain can read the keys and replace the boot image",
    DeviceIsolation "device-isolation" "a domain can disturb others' clocks, pins or power",
    OthersUnknown "others-unknown" "no attestation is in force, or the reference values are too old to say what else is omitted",
}

const _: () = assert!(Omission::ALL.len() <= u32::BITS as usize);

impl Omission {
    /// The one with this name, unless only a later release knows it.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|it| it.name() == name)
    }
}

/// A set of omissions. It is one word, since a proxy keeps it for each device, and is stored as a
/// list of names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Omission>", into = "Vec<Omission>")]
pub struct Omissions(u32);

impl Omissions {
    /// Those of a device whose programs are judged by all of `lists` together.
    pub fn of_allow_lists<'a>(lists: impl Iterator<Item = &'a AllowList>) -> Self {
        let mut lists = lists.peekable();
        let mut omitted = Self::default();
        omitted.add_if(lists.peek().is_none(), Omission::AllowList);
        let has_excludes = lists.any(|list| list.excludes().next().is_some());
        omitted.add_if(has_excludes, Omission::ExcludedPaths);
        omitted
    }

    /// Adds `omission` if it `applies`.
    pub fn add_if(&mut self, applies: bool, omission: Omission) {
        if applies {
            *self = *self | omission.into();
        }
    }

    /// Whether `omission` is a member.
    pub fn has(self, omission: Omission) -> bool {
        self.0 & Self::from(omission).0 != 0
    }

    /// Its members, in the order of [`Omission::ALL`].
    pub fn iter(self) -> impl Iterator<Item = Omission> {
        let all = Omission::ALL.iter().copied();
        all.filter(move |&omission| self.has(omission))
    }

    /// Its members' names.
    pub fn names(self) -> Vec<String> {
        self.iter().map(|it| it.name().to_owned()).collect()
    }
}

impl BitOr for Omissions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl From<Omission> for Omissions {
    fn from(omission: Omission) -> Self {
        Self(1 << omission as u32)
    }
}

impl From<Vec<Omission>> for Omissions {
    fn from(list: Vec<Omission>) -> Self {
        let sets = list.into_iter().map(Self::from);
        sets.fold(Self::default(), Self::bitor)
    }
}

impl From<Omissions> for Vec<Omission> {
    fn from(set: Omissions) -> Self {
        set.iter().collect()
    }
}

impl Display for Omissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("none"),
            _ => f.write_str(&self.names().join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_explains_every_name() {
        let manual = include_str!("../../../docs/reference/omitted-checks.md");
        for omission in Omission::ALL {
            let name = omission.name();
            assert!(manual.contains(&format!("`{name}`")), "{name}");
            assert_eq!(Omission::named(name), Some(*omission));
        }
    }
}
