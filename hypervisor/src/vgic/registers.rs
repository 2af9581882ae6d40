//! What the distributor's registers do, whichever version's addresses they were decoded from. No access
//! shows or changes a physical interrupt that is not the domain's.
//!
//! An access returns `None` while it waits for a core that it has recalled. It has had no effect then,
//! and has to be repeated until it has, or until the caller detaches.

use core::ops::Range;

use bartizan_abi::image::{MAX_CORES, MAX_INTIDS};

use super::{
    BANKS, Bank, Change, Gic, Interrupts, Intid, ListRegisters, PRIORITY_BITS, SGI_BITS, Version,
    Vgic,
};
use crate::ids::{CoreId, VcpuId, VcpuSet, bits};

/// GICv3's GICD_CTLR.ARE and DS: affinity routing, and one security state.
const V3_CONTROL: u32 = 1 << 4 | 1 << 6;
/// GICR_WAKER.ProcessorSleep and ChildrenAsleep.
const ASLEEP: u32 = 0b110;
const PROCESSOR_SLEEP: u32 = 0b010;

/// A decoded access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register {
    kind: Kind,
    /// The interrupts that it has a field for.
    which: Interrupts,
    /// What a constant one reads as.
    constant: u64,
}

/// Which register it is, or which array. The first are numbered as their blocks of 128 bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Ignores writes.
    Constant,
    /// IGROUPR.
    Group,
    /// ISENABLER.
    Enable,
    /// ICENABLER.
    Disable,
    /// ISPENDR.
    Pend,
    /// ICPENDR.
    Unpend,
    /// ISACTIVER.
    Activate,
    /// ICACTIVER.
    Deactivate,
    /// IPRIORITYR.
    Priority,
    /// ITARGETSR, or the lowest affinity level of IROUTER.
    Target,
    /// ICFGR.
    Trigger,
    /// SPENDSGIR.
    AddSenders,
    /// CPENDSGIR.
    RemoveSenders,
    /// GICD_CTLR.
    Control,
    /// GICR_WAKER.
    Waker,
}

impl Register {
    /// Reads as `constant`, and ignores writes.
    #[inline(always)]
    pub fn constant(constant: u64) -> Self {
        Self {
            constant,
            ..Self::new(Kind::Constant, VcpuId::FIRST, 0, 0)
        }
    }

    #[inline(always)]
    pub(super) fn new(kind: Kind, vcpu: VcpuId, bank: usize, mask: u32) -> Self {
        Self {
            kind,
            which: Interrupts::new(vcpu, bank, mask),
            constant: 0,
        }
    }

    /// Decodes the registers that distributors and redistributors of both versions share. Only
    /// those for `banks` exist.
    #[inline(always)]
    pub(super) fn common(vcpu: VcpuId, banks: Range<usize>, offset: usize, size: usize) -> Self {
        use Kind::*;
        const BITS: [Kind; 8] = [
            Constant, Group, Enable, Disable, Pend, Unpend, Activate, Deactivate,
        ];
        let word = |kind, bank, mask| match size == 4 && banks.contains(&bank) {
            true => Self::new(kind, vcpu, bank, mask),
            false => Self::constant(0),
        };
        if let Some(&kind) = BITS.get(offset / 0x80) {
            return word(kind, offset % 0x80 / 4, u32::MAX);
        }
        match offset {
            ..0x800 if banks.contains(&(offset % 0x400 / 32)) => {
                Self::bytes(vcpu, offset % 0x400, size, Priority)
            }
            0xC00..0xC80 => word(Trigger, offset % 0x80 / 8, 0xFFFF << ((offset & 4) * 4)),
            _ => Self::constant(0),
        }
    }

    /// A byte each for `size` interrupts from `first`, which is a multiple of that.
    #[inline(always)]
    pub(super) fn bytes(vcpu: VcpuId, first: usize, size: usize, kind: Kind) -> Self {
        if size > 4 || first >= MAX_INTIDS {
            return Self::constant(0);
        }
        Self::new(kind, vcpu, first / 32, !(u32::MAX << size) << (first % 32))
    }
}

impl Vgic {
    /// Reads a register.
    #[inline(always)]
    pub fn read(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        register: Register,
    ) -> Option<u64> {
        let which = register.which;
        match register.kind {
            Kind::Enable | Kind::Disable => Some(self.bank(which).enabled.into()),
            Kind::Constant => Some(register.constant),
            kind => self.compute(gic, lists, kind, which.vcpu, which.bank, which.mask),
        }
    }

    /// Reads a register that is not stored as it is read.
    #[inline(never)]
    fn compute<G: Gic>(
        &mut self,
        gic: &G,
        lists: &mut ListRegisters,
        kind: Kind,
        vcpu: VcpuId,
        bank: usize,
        mask: u32,
    ) -> Option<u64> {
        let which = Interrupts::new(vcpu, bank, mask);
        // The timers of a core that is not loaded are someone else's.
        let is_wired = which.bank != 0 || self.attached.contains(vcpu);
        let core = self.cores[vcpu.index()];
        let bank = self.bank(which);
        Some(u64::from(match kind {
            Kind::Group => bank.group1,
            Kind::Trigger => gather(which, 2, |bit| (bank.edge >> bit & 1) as u8 * 2),
            Kind::Priority => gather(which, 8, |bit| bank.priority[bit]),
            Kind::Target if which.bank == 0 => gather(which, 8, |_| VcpuSet::only(vcpu).0),
            Kind::Target => gather(which, 8, |bit| bank.target[bit]),
            Kind::Waker => u32::from(!self.awake.contains(vcpu)) * ASLEEP,
            Kind::Control => {
                let fixed = u32::from(G::VERSION == Version::V3) * V3_CONTROL;
                fixed | u32::from(self.groups[0]) | u32::from(self.groups[1]) << 1
            }
            _ => self.access(gic, lists, which, |bank| match kind {
                Kind::Activate | Kind::Deactivate => bank.active,
                Kind::AddSenders | Kind::RemoveSenders => {
                    gather(which, 8, |sgi| bank.senders[sgi].0)
                }
                _ if is_wired => {
                    bank.asserted() | bank.hardware & gic.state(core, which.bank, Change::Pend)
                }
                _ => bank.asserted(),
            })?,
        }))
    }

    /// Writes a register.
    #[inline(always)]
    pub fn write<G: Gic>(
        &mut self,
        gic: &G,
        lists: &mut ListRegisters,
        register: Register,
        value: u32,
    ) -> Option<()> {
        let Register {
            kind, mut which, ..
        } = register;
        match kind {
            Kind::Enable | Kind::Disable | Kind::Activate | Kind::Deactivate => which.mask = value,
            Kind::Pend | Kind::Unpend => {
                // GICv2's SGIs have registers of their own, which name the sender.
                let has_sgis = G::VERSION == Version::V2 && which.bank == 0;
                which.mask = if has_sgis { value & !SGI_BITS } else { value };
            }
            Kind::Constant => return Some(()),
            Kind::Control => return self.write_control(gic, lists, value),
            Kind::Waker => {
                self.awake = match value & PROCESSOR_SLEEP {
                    0 => self.awake.with(which.vcpu),
                    _ => self.awake.without(which.vcpu),
                };
                return Some(());
            }
            _ => {}
        }
        let claimed = self.claim(gic, lists, which);
        if claimed.is_some() {
            self.change(gic, kind, which, value);
        }
        self.deliver(gic, lists, which);
        claimed
    }

    /// Changes interrupts that have been claimed.
    #[inline(always)]
    fn change<G: Gic>(&mut self, gic: &G, kind: Kind, which: Interrupts, value: u32) {
        let mask = which.mask;
        let present = self.present.0;
        let bank = &mut self.banks[which.place % (BANKS + MAX_CORES)];
        match kind {
            Kind::Enable => bank.enabled |= mask,
            Kind::Disable => bank.enabled &= !mask,
            Kind::Pend | Kind::Unpend => {
                bank.pending = bank.pending & !mask | if kind == Kind::Pend { mask } else { 0 };
                // An edge that the hardware has latched is cleared too, or merges with this one.
                if which.bank != 0 && mask & bank.hardware != 0 {
                    gic.change(
                        CoreId::FIRST,
                        which.bank,
                        mask & bank.hardware,
                        Change::Unpend,
                    );
                }
            }
            Kind::Activate => {
                bank.activated |= mask & !bank.active;
                bank.active |= mask;
            }
            Kind::Deactivate => bank.active &= !mask,
            Kind::Group => {
                bank.group1 = value;
                bank.enable_groups(self.groups);
                bank.stale = u32::MAX;
            }
            Kind::Priority => {
                bank.stale |= mask;
                scatter(which, 8, value, |bit, to| {
                    bank.priority[bit] = to & PRIORITY_BITS
                });
            }
            Kind::AddSenders | Kind::RemoveSenders => scatter(which, 8, value, |sgi, named| {
                let senders = &mut bank.senders[sgi].0;
                *senders = match kind {
                    Kind::AddSenders => *senders | named & present,
                    _ => *senders & !named,
                };
                bank.pending = bank.pending & !(1 << sgi) | u32::from(*senders != 0) << sgi;
            }),
            // A private interrupt's target and trigger are fixed.
            Kind::Target if which.bank != 0 => {
                let valid = if G::VERSION == Version::V2 {
                    present
                } else {
                    u8::MAX
                };
                bank.moving |= mask;
                scatter(which, 8, value, |bit, to| bank.target[bit] = to & valid);
            }
            Kind::Trigger if which.bank != 0 => scatter(which, 2, value, |bit, trigger| {
                let intid = Intid((which.bank * 32 + bit) as u8);
                set_edge(gic, bank, intid, trigger & 2 != 0)
            }),
            _ => {}
        }
    }

    /// A write to GICV_DIR or ICC_DIR_EL1.
    pub fn deactivate(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        intid: Intid,
    ) -> Option<()> {
        let one = Interrupts::one(lists.vcpu(), intid);
        self.access(gic, lists, one, |bank| bank.active &= !one.mask)
    }

    /// It concerns every interrupt, so every core has to fill afresh.
    #[cold]
    fn write_control(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        value: u32,
    ) -> Option<()> {
        self.fold(gic, lists);
        self.recall(gic, lists.vcpu(), self.present)?;
        self.groups = [value & 1 != 0, value & 2 != 0];
        for bank in &mut self.banks {
            bank.enable_groups(self.groups);
        }
        Some(())
    }

    /// Runs `work` on interrupts that have been claimed.
    fn access<T>(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        which: Interrupts,
        work: impl FnOnce(&mut Bank) -> T,
    ) -> Option<T> {
        let result = self
            .claim(gic, lists, which)
            .map(|()| work(self.bank(which)));
        self.deliver(gic, lists, which);
        result
    }

    /// Brings all the state of some interrupts into their bank, and keeps any more from arriving.
    /// Whether or not it has to wait for that, the caller then delivers them.
    #[inline(always)]
    fn claim(
        &mut self,
        gic: &impl Gic,
        lists: &mut ListRegisters,
        which: Interrupts,
    ) -> Option<()> {
        let caller = lists.vcpu();
        let linked = self.withdraw(gic, lists, which);
        let bank = self.bank(which);
        let foreign = which.mask & !bank.homes[caller.index()];
        let held = linked | foreign & (bank.listed | bank.active);
        if held == 0 {
            return self.recall(gic, caller, VcpuSet::EMPTY);
        }
        let holds = |other: &VcpuId| bank.homes[other.index()] & held != 0;
        let holders = VcpuId::all(MAX_CORES)
            .filter(holds)
            .fold(VcpuSet::EMPTY, VcpuSet::with);
        self.recall(gic, caller, holders)
    }
}

/// A register's value, from the field of `width` bits that each interrupt has in it.
#[inline(never)]
fn gather(which: Interrupts, width: u32, field: impl Fn(usize) -> u8) -> u32 {
    let fields = bits(which.mask.into()).zip(0..);
    fields.fold(0, |word, (bit, at)| {
        word | u32::from(field(bit)) << (at * width)
    })
}

/// The reverse of [`gather`]. Above its own bits, a narrow field has those of the next.
#[inline(always)]
fn scatter(which: Interrupts, width: u32, mut value: u32, mut set: impl FnMut(usize, u8)) {
    for bit in bits(which.mask.into()) {
        set(bit % 32, value as u8);
        value >>= width;
    }
}

fn set_edge(gic: &impl Gic, bank: &mut Bank, intid: Intid, edge: bool) {
    if edge != (bank.edge & intid.bit() != 0) {
        bank.edge ^= intid.bit();
        if bank.hardware & intid.bit() != 0 {
            gic.set_edge(intid, edge);
        }
    }
}
