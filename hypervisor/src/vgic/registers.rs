//! What the distributor's registers do, whichever version's addresses they were decoded from. No access
//! shows or changes a physical interrupt that is not the domain's.

use bartizan_abi::image::MAX_INTIDS;

use super::{BANKS, Change, Gic, Intid, SGI_BITS, Version, Vgic};
use crate::ids::{VcpuId, VcpuSet};

/// List registers hold five bits of priority.
const PRIORITY_BITS: u8 = 0xF8;
/// GICv3's GICD_CTLR.ARE and DS: affinity routing, and one security state.
const V3_CONTROL: u64 = 1 << 4 | 1 << 6;
/// GICR_WAKER.ProcessorSleep and ChildrenAsleep.
const ASLEEP: u64 = 0b110;
const PROCESSOR_SLEEP: u32 = 0b010;

/// A decoded access. Where there is a core, it is the one whose bank 0 is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// Ignores writes.
    Constant(u64),
    /// GICD_CTLR.
    Control,
    /// GICR_WAKER.
    Waker(VcpuId),
    /// IGROUPR, for a bank.
    Group(VcpuId, u8),
    /// A set or clear register, for a bank.
    Bits(VcpuId, u8, Change),
    /// ICFGR, for the 16 interrupts from this one.
    Trigger(VcpuId, Intid),
    /// A byte each for so many interrupts from this one.
    Bytes(VcpuId, Intid, u8, ByteField),
}

/// The fields that take a byte for each interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteField {
    /// IPRIORITYR.
    Priority,
    /// ITARGETSR, or the lowest affinity level of IROUTER.
    Target,
    /// SPENDSGIR.
    AddSenders,
    /// CPENDSGIR.
    RemoveSenders,
}

impl Register {
    /// Reads as zero and ignores writes.
    pub const RESERVED: Self = Self::Constant(0);

    /// Decodes the registers that distributors and redistributors of both versions share. Only
    /// those for `banks` exist.
    #[inline(always)]
    pub(super) fn common(
        vcpu: VcpuId,
        banks: core::ops::Range<usize>,
        offset: usize,
        size: usize,
    ) -> Self {
        let bits = |change| match offset % 0x80 / 4 {
            bank if size == 4 && banks.contains(&bank) => match change {
                Some(change) => Self::Bits(vcpu, bank as u8, change),
                None => Self::Group(vcpu, bank as u8),
            },
            _ => Self::RESERVED,
        };
        let exists = |intid: usize| banks.contains(&(intid / 32));
        match offset / 0x80 {
            1 => bits(None),
            2 => bits(Some(Change::Enable)),
            3 => bits(Some(Change::Disable)),
            4 => bits(Some(Change::Pend)),
            5 => bits(Some(Change::Unpend)),
            6 => bits(Some(Change::Activate)),
            7 => bits(Some(Change::Deactivate)),
            8..16 if exists(offset - 0x400) => {
                Self::bytes(vcpu, offset - 0x400, size, ByteField::Priority)
            }
            24 if size == 4 && exists((offset - 0xC00) * 4) => {
                Self::Trigger(vcpu, Intid(((offset - 0xC00) * 4) as u8))
            }
            _ => Self::RESERVED,
        }
    }

    /// The bank whose ISENABLER or ICENABLER is at `offset`, if any.
    #[inline(always)]
    pub fn enables(offset: usize) -> Option<u8> {
        let bank = (offset & !0x80).wrapping_sub(Change::Enable as usize) / 4;
        (bank < BANKS).then_some(bank as u8)
    }

    pub(super) fn bytes(vcpu: VcpuId, first: usize, size: usize, field: ByteField) -> Self {
        if size > 4 || first + size > MAX_INTIDS {
            return Self::RESERVED;
        }
        Self::Bytes(vcpu, Intid(first as u8), size as u8, field)
    }

    /// Whether what it reads may be in list registers, so that a read too needs a
    /// [recall](Vgic::recall).
    #[inline(always)]
    pub fn reads_lists(self) -> bool {
        match self {
            Self::Bits(.., change) => !matches!(change, Change::Enable | Change::Disable),
            Self::Bytes(.., field) => !matches!(field, ByteField::Priority | ByteField::Target),
            _ => false,
        }
    }
}

fn run(first: Intid, count: u8) -> impl DoubleEndedIterator<Item = Intid> {
    (0..count).map(move |step| Intid(first.0 + step))
}

impl Vgic {
    /// Asks every core whose list registers an access concerns to fold, and to stay folded. True
    /// once they all have. `caller` has folded, and calls [`Self::release`] afterwards.
    pub fn recall(
        &mut self,
        gic: &impl Gic,
        caller: VcpuId,
        register: Register,
        written: Option<u32>,
    ) -> bool {
        let concerned = self.concerned(register, written).without(caller);
        for vcpu in concerned.iter() {
            let recalled_by = &mut self.vcpus[vcpu.index()].recalled_by;
            if !recalled_by.contains(caller) {
                *recalled_by = recalled_by.with(caller);
                self.wake(gic, vcpu);
            }
        }
        concerned & self.listing == VcpuSet::EMPTY
    }

    /// Lets the cores that `caller` recalled fill again.
    pub fn release(&mut self, caller: VcpuId) {
        for vcpu in &mut self.vcpus {
            vcpu.recalled_by = vcpu.recalled_by.without(caller);
        }
    }

    fn concerned(&self, register: Register, written: Option<u32>) -> VcpuSet {
        let (vcpu, bank, mask) = match register {
            Register::Constant(_) | Register::Waker(_) => return VcpuSet::EMPTY,
            Register::Control => return self.present,
            Register::Group(vcpu, bank) => (vcpu, bank.into(), u32::MAX),
            Register::Bits(vcpu, bank, _) => (vcpu, bank.into(), written.unwrap_or(u32::MAX)),
            Register::Trigger(vcpu, first) => (vcpu, first.bank(), 0xFFFF * first.bit()),
            Register::Bytes(vcpu, first, count, _) => {
                (vcpu, first.bank(), ((1 << count) - 1) * first.bit())
            }
        };
        if bank == 0 {
            return VcpuSet::only(vcpu);
        }
        // A hardware interrupt may be on its route's core unknown to the distributor.
        Intid::each(bank, mask)
            .flat_map(|intid| [self.home(vcpu, intid), self.route[intid.index()]])
            .flatten()
            .fold(VcpuSet::EMPTY, VcpuSet::with)
    }

    /// Which interrupts of a bank are enabled.
    #[inline(always)]
    pub fn enabled(&self, vcpu: VcpuId, bank: u8) -> u32 {
        self.bank(vcpu, bank.into()).enabled
    }

    /// Reads a register.
    pub fn read<G: Gic>(&self, gic: &G, register: Register) -> u64 {
        match register {
            Register::Constant(value) => value,
            Register::Control => {
                let fixed = if G::VERSION == Version::V3 {
                    V3_CONTROL
                } else {
                    0
                };
                fixed | u64::from(self.groups[0]) | u64::from(self.groups[1]) << 1
            }
            Register::Waker(vcpu) if self.vcpus[vcpu.index()].awake => 0,
            Register::Waker(_) => ASLEEP,
            Register::Group(vcpu, bank) => self.bank(vcpu, bank.into()).group1.into(),
            Register::Bits(vcpu, index, change) => {
                let bank = self.bank(vcpu, index.into());
                u64::from(match change {
                    Change::Enable | Change::Disable => bank.enabled,
                    Change::Activate | Change::Deactivate => bank.active,
                    Change::Pend | Change::Unpend => {
                        let physical = gic.pending(self.vcpus[vcpu.index()].core, index.into());
                        bank.asserted() | bank.forced | physical & self.wired(vcpu, index.into())
                    }
                })
            }
            Register::Trigger(vcpu, first) => self.read_triggers(vcpu, first),
            Register::Bytes(vcpu, first, count, field) => {
                self.read_bytes(vcpu, first, count, field)
            }
        }
    }

    fn read_triggers(&self, vcpu: VcpuId, first: Intid) -> u64 {
        let edge = self.bank(vcpu, first.bank()).edge;
        run(first, 16).rfold(0, |word, intid| {
            word << 2 | u64::from(edge & intid.bit() != 0) << 1
        })
    }

    fn read_bytes(&self, vcpu: VcpuId, first: Intid, count: u8, field: ByteField) -> u64 {
        let byte = |intid: Intid| match field {
            ByteField::Priority => self.priority(vcpu, intid),
            ByteField::Target if intid.bank() == 0 => VcpuSet::only(vcpu).0,
            ByteField::Target => self.target[intid.index()],
            _ => self.vcpus[vcpu.index()].senders[intid.index()].0,
        };
        run(first, count).rfold(0, |word, intid| word << 8 | u64::from(byte(intid)))
    }

    /// Writes a register for `caller`, after a [recall](Self::recall).
    pub fn write(&mut self, gic: &impl Gic, caller: VcpuId, register: Register, value: u32) {
        match register {
            Register::Constant(_) => {}
            Register::Waker(vcpu) => self.vcpus[vcpu.index()].awake = value & PROCESSOR_SLEEP == 0,
            Register::Control => {
                self.groups = [value & 1 != 0, value & 2 != 0];
                (0..BANKS).for_each(|bank| self.mark_stale(bank));
            }
            Register::Group(vcpu, bank) => {
                self.bank_mut(vcpu, bank.into()).group1 = value;
                self.mark_stale(bank.into());
            }
            Register::Bits(vcpu, bank, change) => {
                self.write_bits(gic, caller, vcpu, bank.into(), change, value);
            }
            Register::Trigger(vcpu, first) => {
                for (intid, field) in run(first, 16).zip(0..) {
                    self.set_edge(gic, vcpu, intid, value >> (2 * field) & 2 != 0);
                }
            }
            Register::Bytes(vcpu, first, count, field) => {
                for (intid, byte) in run(first, count).zip(value.to_le_bytes()) {
                    self.write_byte(gic, vcpu, intid, field, byte);
                }
                self.mark_stale(first.bank());
            }
        }
    }

    fn write_bits<G: Gic>(
        &mut self,
        gic: &G,
        caller: VcpuId,
        vcpu: VcpuId,
        index: usize,
        change: Change,
        mut mask: u32,
    ) {
        if index == 0
            && G::VERSION == Version::V2
            && matches!(change, Change::Pend | Change::Unpend)
        {
            // GICv2's SGIs have registers of their own, which name the sender.
            mask &= !SGI_BITS;
        }
        match change {
            Change::Enable => {
                self.bank_mut(vcpu, index).enabled |= mask;
                self.write_through(gic, vcpu, index, mask, change);
                self.mark_stale(index);
            }
            Change::Disable => {
                self.bank_mut(vcpu, index).enabled &= !mask;
                self.write_through(gic, vcpu, index, mask, change);
                self.give_back(gic, vcpu, index, mask);
                self.mark_stale(index);
            }
            Change::Pend => {
                let bank = self.bank_mut(vcpu, index);
                let fresh = mask & !bank.pending;
                bank.pending |= fresh & !bank.hardware;
                self.force(vcpu, index, mask, true);
                self.write_through(gic, vcpu, index, fresh, change);
            }
            Change::Unpend => {
                self.force(vcpu, index, mask, false);
                let bank = self.bank_mut(vcpu, index);
                let held = mask & bank.pending & !bank.active;
                bank.pending &= !mask;
                // In this order, or another core could take it in between.
                self.write_through(gic, vcpu, index, mask, change);
                self.write_through(gic, vcpu, index, held, Change::Deactivate);
            }
            Change::Activate => {
                let fresh = mask & !self.bank(vcpu, index).active;
                for intid in Intid::each(index, fresh) {
                    self.holder[intid.index()] = self.route[intid.index()].unwrap_or(caller);
                }
                self.bank_mut(vcpu, index).active |= fresh;
                self.write_through(gic, vcpu, index, fresh, change);
                self.give_back(gic, vcpu, index, fresh);
            }
            Change::Deactivate => {
                for intid in Intid::each(index, mask & self.bank(vcpu, index).active) {
                    self.deactivate(gic, vcpu, intid);
                }
            }
        }
    }

    /// Private interrupts' triggers are fixed.
    fn set_edge(&mut self, gic: &impl Gic, vcpu: VcpuId, intid: Intid, edge: bool) {
        let index = intid.bank();
        let bit = intid.bit();
        let bank = self.bank_mut(vcpu, index);
        if index == 0 || edge == (bank.edge & bit != 0) {
            return;
        }
        bank.edge ^= bit;
        if bank.hardware & bit != 0 {
            let enabled = bank.enabled & bit;
            self.write_through(gic, vcpu, index, enabled, Change::Disable);
            gic.set_edge(intid, edge);
            self.write_through(gic, vcpu, index, enabled, Change::Enable);
        }
    }

    fn write_byte(
        &mut self,
        gic: &impl Gic,
        vcpu: VcpuId,
        intid: Intid,
        field: ByteField,
        byte: u8,
    ) {
        let bank = &mut self.banks[Self::place(vcpu, intid.bank())];
        match field {
            ByteField::Priority => bank.priority[intid.index() % 32] = byte & PRIORITY_BITS,
            ByteField::Target if intid.bank() == 0 => {}
            ByteField::Target => self.retarget(gic, intid, byte),
            ByteField::AddSenders | ByteField::RemoveSenders => {
                let senders = &mut self.vcpus[vcpu.index()].senders[intid.index()];
                senders.0 = match field {
                    ByteField::AddSenders => senders.0 | byte & self.present.0,
                    _ => senders.0 & !byte,
                };
                bank.pending &= !intid.bit();
                bank.pending |= if senders.0 == 0 { 0 } else { intid.bit() };
            }
        }
    }

    /// Of several targets, the lowest gets the interrupt.
    fn retarget<G: Gic>(&mut self, gic: &G, intid: Intid, byte: u8) {
        let (target, cores) = match G::VERSION {
            Version::V2 if self.present == VcpuSet::first(1) => (byte & 1, self.present),
            Version::V2 => (byte & self.present.0, VcpuSet(byte)),
            Version::V3 => (byte, VcpuSet(1u8.unbounded_shl(byte.into()))),
        };
        self.target[intid.index()] = target;
        self.route[intid.index()] = (cores & self.present).iter().next();
        self.route_hardware(gic, intid);
        self.wake_home(gic, VcpuId::FIRST, intid);
    }
}
