//! The kernel features that change code, and what a system file can say about each.

/// A way in which a healthy kernel gains or changes code, and which an intruder can use too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// Hooks at the entries of functions.
    FunctionTracing,
    /// Breakpoints anywhere in code.
    Kprobes,
    /// Programs that the kernel compiles.
    Bpf,
    /// Loadable modules.
    Modules,
}

impl Feature {
    /// Every feature, in the order of [`Header::permissions`](super::Header::permissions).
    pub const ALL: [Self; 4] = [
        Self::FunctionTracing,
        Self::Kprobes,
        Self::Bpf,
        Self::Modules,
    ];
}

/// What follows when a [`Feature`] is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// A finding.
    Forbid,
    /// A notice.
    Report,
    /// Nothing.
    Allow,
}
