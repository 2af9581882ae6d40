//! What one domain may want to do to another. Where there is no other, it names itself.
//!
//! Each action is a type, so that a function can demand the permit for just that one.

use bartizan_havc::{Class, Label};

macro_rules! actions {
    ($($(#[$doc:meta])* $name:ident $(($with:ident: $kind:ty))?,)*) => {
        /// Any of the actions.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Action {
            $($(#[$doc])* $name $(($kind))?,)*
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug)]
            pub struct $name $((pub $kind))?;

            impl From<$name> for Action {
                #[inline(always)]
                fn from($name $(($with))?: $name) -> Self {
                    Self::$name $(($with))?
                }
            }
        )*
    };
}

actions! {
    /// Have its RAM mapped, read-only.
    ReadMemory,
    /// Sample its cores' control registers.
    ReadRegisters,
    /// Have its kernel's code write-protected.
    Protect,
    /// Run on one of its cores for a slice.
    Borrow,
    /// Run a new payload.
    LoadPayload,
    /// Have the store of this paged domain mapped, to read and to write.
    MapStore,
    /// Learn of its state, its resets and its faults.
    ReadStatus,
    /// Exchange mailbox messages with it.
    Message,
    /// Raise the doorbell of this monitor.
    NotifyMonitor,
    /// Give it one of the base's cores.
    Lend,
    /// Give it a core that another sandbox has.
    Switch,
    /// Take a core from it.
    Reclaim,
    /// Have it boot, by giving it a core.
    Start,
    /// Have it boot afresh.
    Restart,
    /// Replace its program.
    Load,
    /// Read and type on its console.
    UseConsole,
    /// Share the memory of the channel with this index with it.
    UseChannel(index: usize),
    /// Ring it on the channel with this index.
    NotifyChannel(index: usize),
    /// Have the registers of the device with this label mapped.
    MapDevice(label: Label),
    /// Replace the policy.
    LoadPolicy,
    /// Take lines from the audit log.
    ReadAudit,
    /// Read the policy's version and the caches' counters.
    ReadCounters,
    /// Add to the list of measurements.
    Extend,
    /// Read that list and its register, and have what is in it listed again.
    Quote,
    /// Ask for decisions in a class that the policy defines for guests.
    Decide(class: Class),
}

impl Action {
    /// Whether it is checked only because its subject asked for it. The others are also checked when
    /// a policy loads or the other side stirs, so their denials are no evidence against the subject.
    pub fn is_requested(self) -> bool {
        use Action::*;
        !matches!(
            self,
            ReadMemory
                | Borrow
                | MapStore
                | NotifyMonitor
                | UseConsole
                | UseChannel(_)
                | MapDevice(_)
        )
    }
}
