//! What a guest may expect of a GIC, with no list registers and no hypervisor in it.
//!
//! It is exact but for two things, which a guest cannot tell from a slow signal. An edge or an SGI that
//! comes while the last one is pending need not merge with that. And a level-triggered interrupt whose
//! line has fallen may still come, until it is acknowledged, disabled, cleared or made active.

use bartizan_hypervisor::vgic::{Change, Entry, Intid};

/// One interrupt. The private ones are those of virtual core 1.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Interrupt {
    pub intid: Intid,
    pub is_edge: bool,
    pub is_enabled: bool,
    pub is_active: bool,
    pub priority: u8,
    pub target: usize,
    pub line: bool,
    /// Its line has fallen, and a core may have seen it high.
    lingers: bool,
    /// For each sender, whether it is latched.
    latched: [bool; 2],
    /// For each sender, how often it may come for that.
    allowed: [u8; 2],
}

impl Interrupt {
    /// Enabled and idle, for virtual core 1.
    pub fn new(intid: Intid, is_edge: bool, priority: u8) -> Self {
        Self {
            intid,
            is_edge,
            is_enabled: true,
            priority,
            target: 1,
            ..Self::default()
        }
    }

    pub fn must_be_pending(&self) -> bool {
        self.latched.contains(&true) || self.line && !self.is_edge
    }

    pub fn may_be_pending(&self) -> bool {
        self.allowed != [0; 2] || self.line && !self.is_edge || self.lingers
    }

    /// An edge, a doorbell or an SGI.
    pub fn signal(&mut self, sender: usize) {
        self.latched[sender] = true;
        self.allow_another(sender);
    }

    /// One can be in a list register, and one more behind it.
    pub fn allow_another(&mut self, sender: usize) {
        self.allowed[sender] = (self.allowed[sender] + 1).min(2);
    }

    pub fn drive(&mut self, high: bool) {
        match (self.line, high) {
            (false, true) if self.is_edge => self.signal(0),
            (true, false) if !self.is_edge => self.lingers |= self.is_enabled && !self.is_active,
            _ => {}
        }
        self.line = high;
    }

    pub fn change(&mut self, change: Change) {
        match change {
            Change::Enable => self.is_enabled = true,
            Change::Disable => self.is_enabled = false,
            Change::Pend => (self.latched[0], self.allowed[0]) = (true, 1),
            Change::Unpend => (self.latched[0], self.allowed[0]) = (false, 0),
            Change::Activate => self.is_active = true,
            Change::Deactivate => self.is_active = false,
        }
        self.lingers &= !matches!(change, Change::Disable | Change::Unpend | Change::Activate);
    }

    pub fn acknowledge(&mut self, on: usize, entry: Entry) {
        let sender = entry.sender.index();
        let is_high = self.line && !self.is_edge || self.lingers;
        assert!(is_high || self.allowed[sender] > 0, "it is not pending");
        assert!(self.is_enabled, "it is disabled");
        assert!(!self.is_active, "it is active already");
        assert_eq!(on, self.target, "it reaches the wrong core");
        assert_eq!(entry.priority, self.priority, "it has an old priority");
        self.is_active = true;
        self.lingers = false;
        self.latched[sender] = false;
        self.allowed[sender] = self.allowed[sender].saturating_sub(1);
    }
}
