//! The hypervisor's own classes and permissions.
//!
//! They have the same numbers in every table, however a policy orders them, so a check names them
//! by constants. Both lists only ever grow at the end.

/// A class of object, by its place in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class(pub u8);

impl Class {
    /// The first number of the classes that a policy defines for its guests.
    pub const FIRST_GUEST: usize = 16;
    /// Every class's number is below this.
    pub const LIMIT: usize = 64;
    /// The most permissions in a class.
    pub const PERMISSIONS: usize = 32;
    /// The permission, on [`HYPERVISOR`], that lets a domain ask about a guests' class.
    pub const DECIDE: &str = "decide";

    /// Its [`Self::DECIDE`] permission, which comes first if it has one.
    pub const fn decide(self) -> Permission {
        Permission::new(self, 0)
    }
}

/// The hypervisor's own type.
pub const HYPERVISOR: &str = "hypervisor_t";

/// One permission of one class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    /// The class.
    pub class: Class,
    bit: u8,
}

impl Permission {
    /// The permission at `bit`, modulo 32, of an access vector.
    pub const fn new(class: Class, bit: u8) -> Self {
        let bit = bit % Class::PERMISSIONS as u8;
        Self { class, bit }
    }

    /// Its place in an access vector.
    pub const fn bit(self) -> u8 {
        self.bit
    }

    /// An access vector with only this in it.
    pub const fn mask(self) -> u32 {
        1 << self.bit
    }
}

macro_rules! classes {
    ($($(#[$about:meta])* $class:ident = $number:literal {
        $($(#[$doc:meta])* $constant:ident = $bit:literal $name:literal,)*
    })*) => {
        $($(#[$about])* pub mod $class {
            use super::{Class, Permission};
            $($(#[$doc])* pub const $constant: Permission = Permission::new(Class($number), $bit);)*
        })*

        /// The name of each of the hypervisor's classes and of its permissions, in order.
        pub const BUILT_IN: &[(&str, &[&str])] = &[$((stringify!($class), &[$($name),*])),*];

        #[test]
        fn every_constant_stands_at_its_name() {
            $($(assert_eq!(
                (BUILT_IN[$number].0, BUILT_IN[$number].1[$bit]),
                (stringify!($class), stringify!($constant).to_lowercase().as_str()),
            );)*)*
        }
    };
}

classes! {
    /// The policy itself. The target is [`HYPERVISOR`].
    security = 0 {
        /// Replace the policy.
        LOAD_POLICY = 0 "load_policy",
        /// Take the records that wait for the proxy.
        READ_AUDIT = 1 "read_audit",
        /// Read the policy's version and the caches' counters.
        STATUS = 2 "status",
    }
    /// A domain.
    domain = 1 {
        /// Learn of its state, resets and faults.
        STATUS = 0 "status",
        /// Have it boot, by giving it a core.
        START = 1 "start",
        /// Replace its program.
        LOAD = 2 "load",
        /// Have it scrubbed and booted afresh.
        RESTART = 3 "restart",
        /// Exchange mailbox messages with it.
        MESSAGE = 4 "message",
        /// Raise its mailbox doorbell.
        NOTIFY = 5 "notify",
    }
    /// A domain's cores.
    core = 2 {
        /// Give it one of the base's.
        LEND = 0 "lend",
        /// Give it one of another sandbox's.
        SWITCH = 1 "switch",
        /// Take one from it.
        RECLAIM = 2 "reclaim",
        /// Run on one of the base's, for a slice.
        BORROW = 3 "borrow",
        /// Sample their control registers.
        INSPECT = 4 "inspect",
    }
    /// A domain's memory.
    memory = 3 {
        /// Have its RAM mapped, read-only.
        READ = 0 "read",
        /// Have its pager's backing store mapped.
        MAP_STORE = 1 "map_store",
        /// Have its kernel's code write-protected.
        PROTECT = 2 "protect",
    }
    /// A channel.
    channel = 4 {
        /// Send and receive.
        USE = 0 "use",
        /// Ring its doorbell.
        RING = 1 "ring",
    }
    /// A domain's console.
    console = 5 {
        /// Read it and type on it.
        USE = 0 "use",
    }
    /// A real device.
    device = 6 {
        /// Have its registers mapped.
        MAP = 0 "map",
    }
    /// A monitor's payload.
    payload = 7 {
        /// Replace it.
        LOAD = 0 "load",
    }
    /// The list of measurements. The target is [`HYPERVISOR`].
    measurement = 8 {
        /// Add one.
        EXTEND = 0 "extend",
        /// Read them, to sign them.
        QUOTE = 1 "quote",
    }
}
