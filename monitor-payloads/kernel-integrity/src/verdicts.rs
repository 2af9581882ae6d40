//! Turns what the checks see into findings and notices.
//!
//! A *finding* is latched at once. A *suspicion* is something that a healthy kernel can show in
//! passing, and becomes a finding only when every sweep has seen it for a [`GracePeriod`]. A *sweep* is
//! one run of all the checks.

use core::fmt::Arguments;

use bartizan_abi::integrity::{Feature, Header, Permission};
use bartizan_payload::{Finding, Source, Watched};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most findings in one sweep from any one check, give or take those that share a counter.
const MAX_FINDINGS: u8 = 8;

/// How long a suspicion must last, unbroken, before it is a finding.
#[derive(Clone, Copy)]
pub enum GracePeriod {
    /// For what a healthy kernel never shows, but a walk that races with it may seem to see.
    Short,
    /// For what a healthy kernel shows while it waits for something.
    Long,
    /// For a driver that waits for its hardware or its firmware as it starts.
    Start,
}

impl GracePeriod {
    /// The sweeps, and the milliseconds from the first to the last.
    fn limits(self) -> (u64, u64) {
        match self {
            Self::Short => (3, 2_000),
            Self::Long => (10, 30_000),
            Self::Start => (10, 600_000),
        }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Suspicion {
    /// Its source, its address, and a value that tells one use of that address from the next.
    key: [u64; 3],
    since_ms: u64,
    first_sweep: u64,
    last_sweep: u64,
}

/// What one sweep leaves for the next.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct History {
    sweep: u64,
    /// For each feature, the last sweep that saw it in use.
    last_use: [u64; 4],
    /// How many findings this sweep has made, by the low bits of their source.
    findings: [u8; 32],
    /// The open suspicions by source, so that one check's do not crowd out another's.
    suspicions: [[Suspicion; 64]; 8],
}

pub struct Verdicts<'a, W> {
    watched: &'a W,
    header: &'a Header,
    history: &'a mut History,
}

impl<'a, W: Watched> Verdicts<'a, W> {
    /// Starts a sweep.
    pub fn begin(watched: &'a W, header: &'a Header, history: &'a mut History) -> Self {
        // The first is 2, so that a zeroed entry does not seem to be from the sweep before.
        history.sweep = history.sweep.max(1) + 1;
        history.findings.fill(0);
        Self::resume(watched, header, history)
    }

    /// Goes on with the sweep that was begun last.
    pub fn resume(watched: &'a W, header: &'a Header, history: &'a mut History) -> Self {
        Self {
            watched,
            header,
            history,
        }
    }

    pub fn find(&mut self, source: Source, address: u64, detail: Arguments) {
        let count = &mut self.history.findings[usize::from(source.0) % 32];
        if *count < MAX_FINDINGS {
            *count += 1;
            self.watched.report(Finding { source, address }, detail);
        }
    }

    /// Makes a finding once the suspicion [has lasted](Self::has_lasted).
    pub fn suspect(&mut self, grace: GracePeriod, what: Finding, instance: u64, detail: Arguments) {
        if self.has_lasted(grace, what, instance) {
            self.find(what.source, what.address, detail);
        }
    }

    /// Notes a suspicion, and returns whether every sweep for long enough has had the same one.
    /// `instance` must differ if a healthy kernel comes to show it at the same address again.
    pub fn has_lasted(
        &mut self,
        grace: GracePeriod,
        Finding { source, address }: Finding,
        instance: u64,
    ) -> bool {
        let sweep = self.history.sweep;
        let now = self.watched.now().as_millis() as u64;
        let key = [source.0.into(), address, instance];
        let is_current = |suspicion: &Suspicion| suspicion.last_sweep + 1 >= sweep;
        let all = &mut self.history.suspicions[usize::from(source.0) % 8];
        let Some(known) = all.iter_mut().find(|it| is_current(it) && it.key == key) else {
            // A full table is no finding, since a burst of new processes can fill it.
            if let Some(free) = all.iter_mut().find(|it| !is_current(it)) {
                *free = Suspicion {
                    key,
                    since_ms: now,
                    first_sweep: sweep,
                    last_sweep: sweep,
                };
            }
            return false;
        };
        if core::mem::replace(&mut known.last_sweep, sweep) == sweep {
            return false;
        }
        let (sweeps, ms) = grace.limits();
        sweep - known.first_sweep + 1 >= sweeps && now.saturating_sub(known.since_ms) >= ms
    }

    /// Notes that `feature` is in use. It is reported once, until a sweep finds it out of use.
    pub fn in_use(&mut self, feature: Feature, address: u64, detail: Arguments) {
        let sweep = self.history.sweep;
        let last = core::mem::replace(&mut self.history.last_use[feature as usize], sweep);
        if last + 1 < sweep {
            self.used(feature, address, detail);
        }
    }

    /// Does what the system file asks for when `feature` is used.
    pub fn used(&mut self, feature: Feature, address: u64, detail: Arguments) {
        let source = match feature {
            Feature::FunctionTracing => Source::FUNCTION_TRACING,
            Feature::Kprobes => Source::KPROBE,
            Feature::Bpf => Source::BPF,
            Feature::Modules => Source::MODULE_LOADED,
        };
        match self.header.permission(feature) {
            Permission::Allow => {}
            Permission::Report => self.watched.notice(format_args!("{source} ({detail})")),
            Permission::Forbid => self.find(source, address, detail),
        }
    }
}
