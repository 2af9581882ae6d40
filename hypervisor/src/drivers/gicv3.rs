//! A GICv3, from the non-secure side, with every physical interrupt in group 1.

use aarch64_cpu::asm::barrier::{ISHST, SY, dsb, isb};
use bartizan_abi::image::Span;
use bartizan_abi::machine::GIC_REDISTRIBUTOR_STRIDE;
use tock_registers::register_bitfields;

use super::*;
use crate::arch::gic_registers::{LISTS, read, write};
use crate::ids::VcpuId;
use crate::vgic::v3::{SGI_FRAME, Sgir};
use crate::vgic::{Entry, Version};

const GICD_IROUTER: usize = 0x6000;
const GICR_CTLR: usize = 0x00;
const GICR_AFFINITY: usize = 0x0C;
const GICR_WAKER: usize = 0x14;

register_bitfields![u32,
    Control [
        GROUP1 OFFSET(1) NUMBITS(1) [],
        AFFINITY_ROUTING OFFSET(4) NUMBITS(1) [],
        WRITE_PENDING OFFSET(31) NUMBITS(1) [],
    ],
    CoreControl [WRITE_PENDING OFFSET(3) NUMBITS(1) []],
    Waker [
        SLEEP OFFSET(1) NUMBITS(1) [],
        ASLEEP OFFSET(2) NUMBITS(1) [],
    ]
];

register_bitfields![u64,
    Sre [
        SYSTEM_REGISTERS OFFSET(0) NUMBITS(1) [],
        NO_BYPASS OFFSET(1) NUMBITS(2) [],
        EL1_MAY_ACCESS OFFSET(3) NUMBITS(1) [],
    ],
    CpuControl [SPLIT_END OFFSET(1) NUMBITS(1) []],
    Vtr [
        LAST_LIST OFFSET(0) NUMBITS(5) [],
        CAN_TRAP_DEACTIVATE OFFSET(19) NUMBITS(1) [],
        LAST_PREEMPTION_BIT OFFSET(26) NUMBITS(3) [],
    ],
    List [
        INTID OFFSET(0) NUMBITS(32) [],
        /// With `HARDWARE`. Without it, the next one takes its place.
        PHYSICAL OFFSET(32) NUMBITS(13) [],
        NOTIFY_END OFFSET(41) NUMBITS(1) [],
        PRIORITY OFFSET(48) NUMBITS(8) [],
        GROUP1 OFFSET(60) NUMBITS(1) [],
        HARDWARE OFFSET(61) NUMBITS(1) [],
        PENDING OFFSET(62) NUMBITS(1) [],
        ACTIVE OFFSET(63) NUMBITS(1) [],
    ]
];

/// Where a board's GICv3 is. The cores form one cluster, and their redistributors are in order.
pub struct GicV3 {
    /// GICD.
    pub distributor: Device,
    /// Every core's GICR.
    pub redistributors: Device,
}

impl GicV3 {
    fn redistributor(&self, core: CoreId) -> Device {
        self.redistributors
            .from(core.index() * GIC_REDISTRIBUTOR_STRIDE as usize)
    }

    fn frame(&self, core: CoreId, bank: usize) -> Device {
        if bank == 0 {
            self.redistributor(core).from(SGI_FRAME)
        } else {
            self.distributor
        }
    }

    /// Waits until a disable has taken effect.
    fn settle(&self, core: CoreId, bank: usize) {
        if bank == 0 {
            while CoreControl::WRITE_PENDING.is_set(self.redistributor(core).read(GICR_CTLR)) {}
        } else {
            while Control::WRITE_PENDING.is_set(self.distributor.read(gicd::CTLR)) {}
        }
    }

    fn reset_bank(&self, core: CoreId, bank: usize) {
        reset_bank(self.frame(core, bank), bank);
        self.frame(core, bank)
            .write(gicd::IGROUPR + 4 * bank, u32::MAX);
        self.settle(core, bank);
    }
}

impl Gic for GicV3 {
    const VERSION: Version = Version::V3;

    fn change(&self, core: CoreId, bank: usize, mask: u32, change: Change) {
        self.frame(core, bank)
            .write(change as usize + 4 * bank, mask);
        if change == Change::Disable {
            self.settle(core, bank);
        }
    }

    fn pending(&self, core: CoreId, bank: usize) -> u32 {
        self.frame(core, bank)
            .read(Change::Pend as usize + 4 * bank)
    }

    fn set_edge(&self, intid: Intid, edge: bool) {
        set_edge(self.distributor, intid, edge);
    }

    fn route(&self, intid: Intid, core: CoreId) {
        self.distributor
            .write_sized(GICD_IROUTER + 8 * intid.index(), core.index() as u64);
    }

    fn kick(&self, core: CoreId) {
        dsb(ISHST);
        let request = Sgir::TARGETS.val(1 << core.index()) + Sgir::INTID.val(KICK.0.into());
        write::icc_sgi1r_el1(request.value);
        isb(SY);
    }

    fn list_count(&self) -> usize {
        Vtr::LAST_LIST.read(read::ich_vtr_el2()) as usize + 1
    }

    #[inline(always)]
    fn vacant(&self) -> u32 {
        isb(SY);
        read::ich_elrsr_el2() as u32
    }

    #[inline(always)]
    fn read_list(&self, slot: usize) -> Entry {
        let list = read::list(slot);
        let hardware = List::HARDWARE.is_set(list);
        Entry {
            intid: Intid(List::INTID.read(list) as u8),
            sender: VcpuId::FIRST,
            priority: List::PRIORITY.read(list) as u8,
            group1: List::GROUP1.is_set(list),
            pending: List::PENDING.is_set(list),
            active: List::ACTIVE.is_set(list),
            hardware,
            notify_end: !hardware && List::NOTIFY_END.is_set(list),
        }
    }

    #[inline(always)]
    fn write_list(&self, slot: usize, encoded: u64) {
        write::list(slot, encoded);
    }

    #[inline(always)]
    fn encode(entry: Entry) -> u64 {
        let link = if entry.hardware {
            List::HARDWARE::SET + List::PHYSICAL.val(entry.intid.0.into())
        } else {
            List::NOTIFY_END.val(entry.notify_end.into())
        };
        let fields = List::INTID.val(entry.intid.0.into())
            + List::PRIORITY.val(entry.priority.into())
            + List::GROUP1.val(entry.group1.into())
            + List::PENDING.val(entry.pending.into())
            + List::ACTIVE.val(entry.active.into());
        (fields + link).value
    }

    fn request(&self, maintenance: Maintenance) {
        // The hardware would not say which interrupt, if it were not listed on this core.
        let trap = Hcr::TRAP_DEACTIVATE::SET;
        write::ich_hcr_el2((hypervisor_control(maintenance) | trap.value).into());
        isb(SY);
    }

    fn unlisted_ends(&self) -> u32 {
        if self.guest_splits_end() {
            return 0;
        }
        Hcr::UNLISTED_ENDS.read(read::ich_hcr_el2() as u32)
    }
}

impl Controller for GicV3 {
    fn devices(&self) -> impl Iterator<Item = Device> {
        [self.distributor, self.redistributors].into_iter()
    }

    fn guest_interface(&self) -> Option<Span> {
        None
    }

    fn reset(&self) {
        let control = |value: u32| {
            self.distributor.write(gicd::CTLR, value);
            self.settle(CoreId::FIRST, 1);
        };
        control(Control::AFFINITY_ROUTING::SET.value);
        shared_banks(self.distributor).for_each(|bank| self.reset_bank(CoreId::FIRST, bank));
        control((Control::AFFINITY_ROUTING::SET + Control::GROUP1::SET).value);
    }

    fn reset_core(&self, core: CoreId) {
        let own = self.redistributor(core);
        assert!(
            own.read(GICR_AFFINITY) as usize == core.index(),
            "the GIC numbers cores differently"
        );
        own.write(GICR_WAKER, Waker::SLEEP::CLEAR.modify(own.read(GICR_WAKER)));
        while Waker::ASLEEP.is_set(own.read(GICR_WAKER)) {}
        self.reset_bank(core, 0);

        let registers = Sre::SYSTEM_REGISTERS::SET + Sre::NO_BYPASS::SET;
        write::icc_sre_el2((registers + Sre::EL1_MAY_ACCESS::SET).value);
        isb(SY);
        write::icc_sre_el1(registers.value);
        let shape = read::ich_vtr_el2();
        let supported = (2..=LISTS).contains(&self.list_count())
            && Vtr::LAST_PREEMPTION_BIT.read(shape) == 4
            && Vtr::CAN_TRAP_DEACTIVATE.is_set(shape);
        assert!(
            supported,
            "this GICv3 virtual CPU interface is not supported"
        );
        write::ich_hcr_el2(0);
        (0..self.list_count()).for_each(|slot| write::list(slot, 0));
        self.admit(Rank::Guest);
        write::icc_bpr1_el1(0);
        write::icc_ctlr_el1(CpuControl::SPLIT_END::SET.value);
        write::icc_igrpen1_el1(1);
        isb(SY);
    }

    fn set_rank(&self, core: CoreId, intid: Intid, rank: Rank) {
        self.frame(core, intid.bank())
            .write_sized(gicd::IPRIORITYR + intid.index(), rank as u8);
    }

    fn admit(&self, lowest: Rank) {
        write::icc_pmr_el1(lowest.mask().into());
        // The redistributor may hold interrupts back by the old mask until it has seen the new one.
        crate::arch::cpu::complete_writes();
    }

    #[inline(always)]
    fn acknowledge(&self) -> u32 {
        let acknowledged = read::icc_iar1_el1() as u32;
        dsb(SY);
        acknowledged
    }

    fn number(acknowledged: u32) -> u32 {
        acknowledged
    }

    #[inline(always)]
    fn drop_priority(&self, acknowledged: u32) {
        write::icc_eoir1_el1(acknowledged.into());
    }

    fn finish(&self, acknowledged: u32) {
        isb(SY);
        write::icc_dir_el1(acknowledged.into());
        isb(SY);
    }

    fn load(&self, interface: &Interface) {
        write::ich_vmcr_el2(interface.control);
        write::ich_ap0r0_el2(interface.active_priorities[0]);
        write::ich_ap1r0_el2(interface.active_priorities[1]);
        self.request(Maintenance::default());
    }

    fn save(&self) -> Interface {
        write::ich_hcr_el2(0);
        isb(SY);
        Interface {
            control: read::ich_vmcr_el2(),
            active_priorities: [read::ich_ap0r0_el2(), read::ich_ap1r0_el2()],
        }
    }

    fn guest_splits_end(&self) -> bool {
        Vmcr::SPLIT_END.is_set(read::ich_vmcr_el2() as u32)
    }
}
