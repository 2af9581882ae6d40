//! A GICv3, from the non-secure side, with every physical interrupt in group 1.
//!
//! Its CPU interface is system registers, whose writes take effect only after an ISB. A virtual CPU
//! interface that it cannot drive is refused at boot.

use aarch64_cpu::asm::barrier::{ISHST, SY, dsb, isb};
use bartizan_abi::image::Span;
use bartizan_abi::machine::GIC_REDISTRIBUTOR_STRIDE;
use tock_registers::register_bitfields;

use super::*;
use crate::arch::Cpu;
use crate::arch::gic_registers::{read, write};
use crate::ids::VcpuId;
use crate::platform::Processor;
use crate::vgic::v3::{SGI_FRAME, Sgir};
use crate::vgic::{Entry, LISTS, Version};

const GICD_IROUTER: usize = 0x6000;
const GICR_CTLR: usize = 0x00;
const GICR_AFFINITY: usize = 0x0C;
const GICR_WAKER: usize = 0x14;

register_bitfields![u32,
    GicdCtlr [
        EnableGrp1A OFFSET(1) NUMBITS(1) [],
        ARE_NS OFFSET(4) NUMBITS(1) [],
        RWP OFFSET(31) NUMBITS(1) [],
    ],
    GicrCtlr [RWP OFFSET(3) NUMBITS(1) []],
    Waker [
        ProcessorSleep OFFSET(1) NUMBITS(1) [],
        ChildrenAsleep OFFSET(2) NUMBITS(1) [],
    ]
];

register_bitfields![u64,
    Sre [
        SRE OFFSET(0) NUMBITS(1) [],
        DFB_DIB OFFSET(1) NUMBITS(2) [],
        Enable OFFSET(3) NUMBITS(1) [],
    ],
    IccCtlr [EOImode OFFSET(1) NUMBITS(1) []],
    Vtr [
        ListRegs OFFSET(0) NUMBITS(5) [],
        TDS OFFSET(19) NUMBITS(1) [],
        PREbits OFFSET(26) NUMBITS(3) [],
    ],
    Lr [
        vINTID OFFSET(0) NUMBITS(32) [],
        /// With `HW`. Without it, the next one takes its place.
        pINTID OFFSET(32) NUMBITS(13) [],
        EOI OFFSET(41) NUMBITS(1) [],
        Priority OFFSET(48) NUMBITS(8) [],
        Group OFFSET(60) NUMBITS(1) [],
        HW OFFSET(61) NUMBITS(1) [],
        PENDING OFFSET(62) NUMBITS(1) [],
        ACTIVE OFFSET(63) NUMBITS(1) [],
    ]
];

/// Where a board's GICv3 is. The cores form one cluster, and their redistributors are in order.
pub struct GicV3 {
    /// GICD.
    pub distributor: MmioDevice,
    /// Every core's GICR.
    pub redistributors: MmioDevice,
}

impl GicV3 {
    fn redistributor(&self, core: CoreId) -> MmioDevice {
        self.redistributors
            .from(core.index() * GIC_REDISTRIBUTOR_STRIDE as usize)
    }

    fn frame(&self, core: CoreId, bank: usize) -> MmioDevice {
        if bank == 0 {
            self.redistributor(core).from(SGI_FRAME)
        } else {
            self.distributor
        }
    }

    /// Waits until a disable has taken effect.
    fn settle(&self, core: CoreId, bank: usize) {
        if bank == 0 {
            while GicrCtlr::RWP.is_set(self.redistributor(core).read(GICR_CTLR)) {}
        } else {
            while GicdCtlr::RWP.is_set(self.distributor.read(gicd::CTLR)) {}
        }
    }

    fn reset_bank(&self, core: CoreId, bank: usize) {
        reset_bank(self.frame(core, bank), bank);
        self.frame(core, bank)
            .write(gicd::IGROUPR + 4 * bank, u32::MAX);
        self.settle(core, bank);
    }
}

fn enable_system_registers() {
    let registers = Sre::SRE::SET + Sre::DFB_DIB::SET;
    write::icc_sre_el2((registers + Sre::Enable::SET).value);
    // The other system registers exist only from here on.
    isb(SY);
    write::icc_sre_el1(registers.value);
}

impl Gic for GicV3 {
    const VERSION: Version = Version::V3;

    #[inline(always)]
    fn change(&self, core: CoreId, bank: usize, mask: u32, change: Change) {
        self.frame(core, bank).write(gicd::word(change, bank), mask);
        if change == Change::Disable {
            self.settle(core, bank);
        }
    }

    #[inline(always)]
    fn state(&self, core: CoreId, bank: usize, change: Change) -> u32 {
        self.frame(core, bank).read(gicd::word(change, bank))
    }

    fn set_edge(&self, intid: Intid, edge: bool) {
        set_edge(self.distributor, intid, edge);
    }

    fn route(&self, intid: Intid, core: CoreId) {
        self.distributor
            .write_sized(GICD_IROUTER + 8 * intid.index(), core.index() as u64);
    }

    #[inline(always)]
    fn send_sgi(&self, core: CoreId, intid: Intid) {
        // That core has to see what it is interrupted for.
        dsb(ISHST);
        let request = Sgir::TargetList.val(1 << core.index()) + Sgir::INTID.val(intid.0.into());
        write::icc_sgi1r_el1(request.value);
        // The SGI is sure to be sent only after this.
        isb(SY);
    }

    fn list_count(&self) -> usize {
        Vtr::ListRegs.read(read::ich_vtr_el2()) as usize + 1
    }

    #[inline(always)]
    fn vacant(&self) -> u32 {
        // It shows writes to the list registers only after this.
        isb(SY);
        read::ich_elrsr_el2() as u32
    }

    #[inline(always)]
    fn read_list(&self, slot: usize) -> Entry {
        let list = read::list(slot);
        let hardware = Lr::HW.is_set(list);
        Entry {
            intid: Intid(Lr::vINTID.read(list) as u8),
            sender: VcpuId::FIRST,
            priority: Lr::Priority.read(list) as u8,
            group1: Lr::Group.is_set(list),
            pending: Lr::PENDING.is_set(list),
            active: Lr::ACTIVE.is_set(list),
            hardware,
            notify_end: !hardware && Lr::EOI.is_set(list),
        }
    }

    #[inline(always)]
    fn write_list(&self, slot: usize, encoded: u64) {
        write::list(slot, encoded);
    }

    #[inline(always)]
    fn encode(entry: Entry) -> u64 {
        let link = if entry.hardware {
            Lr::HW::SET + Lr::pINTID.val(entry.intid.0.into())
        } else {
            Lr::EOI.val(entry.notify_end.into())
        };
        let fields = Lr::vINTID.val(entry.intid.0.into())
            + Lr::Priority.val(entry.priority.into())
            + Lr::Group.val(entry.group1.into())
            + Lr::PENDING.val(entry.pending.into())
            + Lr::ACTIVE.val(entry.active.into());
        (fields + link).value
    }

    fn request(&self, maintenance: Maintenance) {
        // The hardware would not say which interrupt, if it were not listed on this core.
        let trap = Hcr::TDIR::SET;
        write::ich_hcr_el2((hypervisor_control(maintenance) | trap.value).into());
        // A cause of maintenance has to be gone before its interrupt is deactivated.
        isb(SY);
    }

    fn unlisted_ends(&self) -> u32 {
        if self.guest_has_eoimode1() {
            return 0;
        }
        Hcr::EOIcount.read(read::ich_hcr_el2() as u32)
    }
}

impl GicDriver for GicV3 {
    fn devices(&self) -> impl Iterator<Item = MmioDevice> {
        [self.distributor, self.redistributors].into_iter()
    }

    fn reset(&self) -> Result<(), &'static str> {
        enable_system_registers();
        let shape = read::ich_vtr_el2();
        if !Vtr::TDS.is_set(shape) {
            return Err("the GICv3 cannot trap deactivations alone (ICH_VTR_EL2.TDS)");
        }
        if !(2..=LISTS).contains(&self.list_count()) || Vtr::PREbits.read(shape) != 4 {
            return Err("the GICv3 does not have 2 to 4 list registers and 5 preemption bits");
        }
        let control = |value: u32| {
            self.distributor.write(gicd::CTLR, value);
            self.settle(CoreId::FIRST, 1);
        };
        control(GicdCtlr::ARE_NS::SET.value);
        shared_banks(self.distributor).for_each(|bank| self.reset_bank(CoreId::FIRST, bank));
        control((GicdCtlr::ARE_NS::SET + GicdCtlr::EnableGrp1A::SET).value);
        Ok(())
    }
}

impl Controller for GicV3 {
    fn guest_interface(&self) -> Option<Span> {
        None
    }

    fn reset_core(&self, core: CoreId) {
        let own = self.redistributor(core);
        assert!(
            own.read(GICR_AFFINITY) as usize == core.index(),
            "the GIC numbers cores differently"
        );
        own.write(
            GICR_WAKER,
            Waker::ProcessorSleep::CLEAR.modify(own.read(GICR_WAKER)),
        );
        while Waker::ChildrenAsleep.is_set(own.read(GICR_WAKER)) {}
        self.reset_bank(core, 0);

        enable_system_registers();
        write::ich_hcr_el2(0);
        (0..self.list_count()).for_each(|slot| write::list(slot, 0));
        self.set_priority_mask(Priority::Guest);
        write::icc_bpr1_el1(0);
        write::icc_ctlr_el1(IccCtlr::EOImode::SET.value);
        write::icc_igrpen1_el1(1);
        // The interface has to be on before this core sleeps until a kick.
        isb(SY);
    }

    fn set_priority(&self, core: CoreId, intid: Intid, priority: Priority) {
        self.frame(core, intid.bank())
            .write_sized(gicd::IPRIORITYR + intid.index(), priority as u8);
    }

    fn set_priority_mask(&self, lowest: Priority) {
        write::icc_pmr_el1(lowest.mask().into());
        // The redistributor may hold interrupts back by the old mask until it has seen the new one.
        Cpu::complete_writes();
    }

    #[inline(always)]
    fn acknowledge(&self) -> u32 {
        let acknowledged = read::icc_iar1_el1() as u32;
        // The acknowledgement has to reach the redistributor before anything acts on it.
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

    fn deactivate(&self, acknowledged: u32) {
        // After the drop in priority, and before whatever may raise the interrupt again.
        isb(SY);
        write::icc_dir_el1(acknowledged.into());
        isb(SY);
    }

    fn load(&self, interface: &InterfaceState) {
        write::ich_vmcr_el2(interface.vmcr);
        write::ich_ap0r0_el2(interface.active_priorities[0]);
        write::ich_ap1r0_el2(interface.active_priorities[1]);
        self.request(Maintenance::default());
    }

    fn save(&self) -> InterfaceState {
        write::ich_hcr_el2(0);
        // The interface has to be off before its state is read, or its next guest's is written.
        isb(SY);
        InterfaceState {
            vmcr: read::ich_vmcr_el2(),
            active_priorities: [read::ich_ap0r0_el2(), read::ich_ap1r0_el2()],
        }
    }

    fn guest_has_eoimode1(&self) -> bool {
        Vmcr::VEOIM.is_set(read::ich_vmcr_el2() as u32)
    }
}
