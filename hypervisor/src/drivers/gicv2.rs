//! A GICv2 with the virtualisation extensions, from the non-secure side.
//!
//! It assumes that the firmware has put every interrupt in group 1, if there is a secure side. EL2
//! maps its registers as Device-nGnRE, so the accesses to one block stay in order with no barrier.
//! That does not order them against RAM, which is why an SGI has one.

use aarch64_cpu::asm::barrier::{ISHST, dsb};
use bartizan_abi::image::{PAGE, Span};
use tock_registers::register_bitfields;

use super::*;
use crate::ids::VcpuId;
use crate::vgic::{Entry, LISTS, Version, v2};

const GICD_IIDR: usize = 0x008;
const GICD_ITARGETSR: usize = 0x800;
const GICC_CTLR: usize = 0x00;
const GICC_PMR: usize = 0x04;
const GICC_IAR: usize = 0x0C;
const GICC_EOIR: usize = 0x10;
const GICC_DIR: usize = 0x1000;
const GICH_HCR: usize = 0x00;
const GICH_VTR: usize = 0x04;
const GICH_VMCR: usize = 0x08;
const GICH_ELRSR: usize = 0x30;
const GICH_APR: usize = 0xF0;
const GICH_LR: usize = 0x100;

register_bitfields![u32,
    GiccCtlr [
        EnableGrp1 OFFSET(0) NUMBITS(1) [],
        EOImodeNS OFFSET(9) NUMBITS(1) [],
    ],
    Iar [InterruptID OFFSET(0) NUMBITS(10) []],
    Vtr [ListRegs OFFSET(0) NUMBITS(6) []],
    Lr [
        VirtualID OFFSET(0) NUMBITS(10) [],
        /// With `HW`. Without it, the next two take its place.
        PhysicalID OFFSET(10) NUMBITS(10) [],
        CPUID OFFSET(10) NUMBITS(3) [],
        EOI OFFSET(19) NUMBITS(1) [],
        Priority OFFSET(23) NUMBITS(5) [],
        PENDING OFFSET(28) NUMBITS(1) [],
        ACTIVE OFFSET(29) NUMBITS(1) [],
        Grp1 OFFSET(30) NUMBITS(1) [],
        HW OFFSET(31) NUMBITS(1) [],
    ]
];

/// Where a board's GICv2 is. Its CPU interfaces are numbered as the cores are.
pub struct GicV2 {
    /// GICD.
    pub distributor: MmioDevice,
    /// GICC, two pages.
    pub cpu: MmioDevice,
    /// GICH.
    pub control: MmioDevice,
    /// GICV.
    pub virtual_cpu: u64,
}

impl GicV2 {
    fn list(slot: usize) -> usize {
        GICH_LR + 4 * (slot % LISTS)
    }
}

impl Gic for GicV2 {
    const VERSION: Version = Version::V2;

    #[inline(always)]
    fn change(&self, core: CoreId, bank: usize, mask: u32, change: Change) {
        self.distributor.write(gicd::word(change, bank), mask);
        if change == Change::Disable {
            // The write has arrived once this returns, and so before any later read of GICC_IAR.
            self.state(core, bank, change);
        }
    }

    #[inline(always)]
    fn state(&self, _: CoreId, bank: usize, change: Change) -> u32 {
        self.distributor.read(gicd::word(change, bank))
    }

    fn set_edge(&self, intid: Intid, edge: bool) {
        set_edge(self.distributor, intid, edge);
    }

    fn route(&self, intid: Intid, core: CoreId) {
        self.distributor
            .write_sized(GICD_ITARGETSR + intid.index(), 1u8 << core.index());
    }

    #[inline(always)]
    fn send_sgi(&self, core: CoreId, intid: Intid) {
        // That core has to see what it is interrupted for.
        dsb(ISHST);
        let request =
            v2::Sgir::CPUTargetList.val(1 << core.index()) + v2::Sgir::SGIINTID.val(intid.0.into());
        self.distributor.write(v2::SGIR, request.value);
    }

    fn list_count(&self) -> usize {
        let count = Vtr::ListRegs.read(self.control.read(GICH_VTR)) as usize + 1;
        count.min(LISTS)
    }

    #[inline(always)]
    fn vacant(&self) -> u32 {
        self.control.read(GICH_ELRSR) % (1 << LISTS)
    }

    #[inline(always)]
    fn read_list(&self, slot: usize) -> Entry {
        let list = self.control.read(Self::list(slot));
        let hardware = Lr::HW.is_set(list);
        let sender = VcpuId::new(Lr::CPUID.read(list) as usize).filter(|_| !hardware);
        Entry {
            intid: Intid(Lr::VirtualID.read(list) as u8),
            sender: sender.unwrap_or_default(),
            priority: (Lr::Priority.read(list) << 3) as u8,
            group1: Lr::Grp1.is_set(list),
            pending: Lr::PENDING.is_set(list),
            active: Lr::ACTIVE.is_set(list),
            hardware,
            notify_end: !hardware && Lr::EOI.is_set(list),
        }
    }

    #[inline(always)]
    fn write_list(&self, slot: usize, encoded: u64) {
        self.control.write(Self::list(slot), encoded as u32);
    }

    #[inline(always)]
    fn encode(entry: Entry) -> u64 {
        let link = if entry.hardware {
            Lr::HW::SET + Lr::PhysicalID.val(entry.intid.0.into())
        } else {
            Lr::CPUID.val(entry.sender.index() as u32) + Lr::EOI.val(entry.notify_end.into())
        };
        let fields = Lr::VirtualID.val(entry.intid.0.into())
            + Lr::Priority.val(u32::from(entry.priority) >> 3)
            + Lr::Grp1.val(entry.group1.into())
            + Lr::PENDING.val(entry.pending.into())
            + Lr::ACTIVE.val(entry.active.into());
        (fields + link).value.into()
    }

    fn request(&self, maintenance: Maintenance) {
        self.control
            .write(GICH_HCR, hypervisor_control(maintenance));
    }

    fn unlisted_ends(&self) -> u32 {
        if self.guest_has_eoimode1() {
            return 0;
        }
        Hcr::EOIcount.read(self.control.read(GICH_HCR))
    }
}

impl GicDriver for GicV2 {
    fn devices(&self) -> impl Iterator<Item = MmioDevice> {
        [self.distributor, self.cpu, self.control].into_iter()
    }

    fn reset(&self) -> Result<(), &'static str> {
        self.distributor.write(gicd::CTLR, 0);
        shared_banks(self.distributor).for_each(|bank| reset_bank(self.distributor, bank));
        self.distributor.write(gicd::CTLR, 1);
        Ok(())
    }
}

impl Controller for GicV2 {
    fn guest_interface(&self) -> Option<Span> {
        Some(Span::new(self.virtual_cpu, PAGE))
    }

    fn reset_core(&self, core: CoreId) {
        let interface = self.distributor.read(GICD_ITARGETSR) as u8;
        assert!(
            interface == 0 || interface == 1 << core.index(),
            "the GIC numbers cores differently"
        );
        reset_bank(self.distributor, 0);
        self.control.write(GICH_HCR, 0);
        for slot in 0..=Vtr::ListRegs.read(self.control.read(GICH_VTR)) as usize {
            self.control.write(GICH_LR + 4 * slot, 0);
        }
        self.set_priority_mask(Priority::Guest);
        // The other bits say whether the legacy interrupt lines bypass the GIC.
        let control = GiccCtlr::EnableGrp1::SET + GiccCtlr::EOImodeNS::SET;
        self.cpu
            .write(GICC_CTLR, control.modify(self.cpu.read(GICC_CTLR)));
    }

    fn set_priority(&self, _: CoreId, intid: Intid, priority: Priority) {
        self.distributor
            .write_sized(gicd::IPRIORITYR + intid.index(), priority as u8);
    }

    fn set_priority_mask(&self, lowest: Priority) {
        self.cpu.write(GICC_PMR, lowest.mask());
    }

    #[inline(always)]
    fn acknowledge(&self) -> u32 {
        self.cpu.read(GICC_IAR)
    }

    fn number(acknowledged: u32) -> u32 {
        Iar::InterruptID.read(acknowledged)
    }

    #[inline(always)]
    fn drop_priority(&self, acknowledged: u32) {
        self.cpu.write(GICC_EOIR, acknowledged);
    }

    fn deactivate(&self, acknowledged: u32) {
        self.cpu.write(GICC_DIR, acknowledged);
    }

    fn load(&self, interface: &InterfaceState) {
        self.control.write(GICH_VMCR, interface.vmcr as u32);
        self.control
            .write(GICH_APR, interface.active_priorities[0] as u32);
        self.request(Maintenance::default());
    }

    fn save(&self) -> InterfaceState {
        self.control.write(GICH_HCR, 0);
        InterfaceState {
            vmcr: self.control.read(GICH_VMCR).into(),
            active_priorities: [self.control.read(GICH_APR).into(), 0],
        }
    }

    fn misses_linked_ends(&self) -> bool {
        // QEMU's model names no product, unlike a real GIC.
        u64::from(self.distributor.read(GICD_IIDR)) == v2::IMPLEMENTER
    }

    fn guest_has_eoimode1(&self) -> bool {
        Vmcr::VEOIM.is_set(self.control.read(GICH_VMCR))
    }
}
