//! A GICv2 with the virtualisation extensions, from the non-secure side.

use aarch64_cpu::asm::barrier::{ISHST, dsb};
use bartizan_abi::image::{PAGE, Span};
use tock_registers::register_bitfields;

use super::*;
use crate::ids::VcpuId;
use crate::vgic::{Entry, Version, v2};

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
    CpuControl [
        ENABLE OFFSET(0) NUMBITS(1) [],
        SPLIT_END OFFSET(9) NUMBITS(1) [],
    ],
    Iar [NUMBER OFFSET(0) NUMBITS(10) []],
    Vtr [LAST_LIST OFFSET(0) NUMBITS(6) []],
    List [
        INTID OFFSET(0) NUMBITS(10) [],
        /// With `HARDWARE`. Without it, the next two take its place.
        PHYSICAL OFFSET(10) NUMBITS(10) [],
        SENDER OFFSET(10) NUMBITS(3) [],
        NOTIFY_END OFFSET(19) NUMBITS(1) [],
        PRIORITY OFFSET(23) NUMBITS(5) [],
        PENDING OFFSET(28) NUMBITS(1) [],
        ACTIVE OFFSET(29) NUMBITS(1) [],
        GROUP1 OFFSET(30) NUMBITS(1) [],
        HARDWARE OFFSET(31) NUMBITS(1) [],
    ]
];

/// Where a board's GICv2 is. Its CPU interfaces are numbered as the cores are.
pub struct GicV2 {
    /// GICD.
    pub distributor: Device,
    /// GICC, two pages.
    pub cpu: Device,
    /// GICH.
    pub control: Device,
    /// GICV.
    pub virtual_cpu: u64,
}

impl GicV2 {
    fn list(slot: usize) -> usize {
        GICH_LR + 4 * (slot % 16)
    }

    /// QEMU's model names no product, unlike a real GIC.
    fn is_qemus(&self) -> bool {
        u64::from(self.distributor.read(GICD_IIDR)) == v2::IMPLEMENTER
    }
}

impl Gic for GicV2 {
    const VERSION: Version = Version::V2;

    fn change(&self, _: CoreId, bank: usize, mask: u32, change: Change) {
        self.distributor.write(change as usize + 4 * bank, mask);
    }

    fn pending(&self, _: CoreId, bank: usize) -> u32 {
        self.distributor.read(Change::Pend as usize + 4 * bank)
    }

    fn set_edge(&self, intid: Intid, edge: bool) {
        set_edge(self.distributor, intid, edge);
    }

    fn route(&self, intid: Intid, core: CoreId) {
        self.distributor
            .write_sized(GICD_ITARGETSR + intid.index(), 1u8 << core.index());
    }

    /// QEMU's model knows that it is active only for the core that took it, so another could too.
    fn spread_active(&self, intid: Intid) {
        if self.is_qemus() {
            let register = Change::Activate as usize + 4 * intid.bank();
            let active = self.distributor.read(register) & intid.bit();
            self.distributor.write(register, active);
        }
    }

    fn kick(&self, core: CoreId) {
        dsb(ISHST);
        let request = v2::Sgir::TARGETS.val(1 << core.index()) + v2::Sgir::INTID.val(KICK.0.into());
        self.distributor.write(v2::SGIR, request.value);
    }

    fn list_count(&self) -> usize {
        let count = Vtr::LAST_LIST.read(self.control.read(GICH_VTR)) as usize + 1;
        count.min(16)
    }

    #[inline(always)]
    fn vacant(&self) -> u32 {
        self.control.read(GICH_ELRSR)
    }

    #[inline(always)]
    fn read_list(&self, slot: usize) -> Entry {
        let list = self.control.read(Self::list(slot));
        let hardware = List::HARDWARE.is_set(list);
        let sender = VcpuId::new(List::SENDER.read(list) as usize).filter(|_| !hardware);
        Entry {
            intid: Intid(List::INTID.read(list) as u8),
            sender: sender.unwrap_or_default(),
            priority: (List::PRIORITY.read(list) << 3) as u8,
            group1: List::GROUP1.is_set(list),
            pending: List::PENDING.is_set(list),
            active: List::ACTIVE.is_set(list),
            hardware,
            notify_end: !hardware && List::NOTIFY_END.is_set(list),
        }
    }

    #[inline(always)]
    fn write_list(&self, slot: usize, encoded: u64) {
        self.control.write(Self::list(slot), encoded as u32);
    }

    #[inline(always)]
    fn encode(entry: Entry) -> u64 {
        let link = if entry.hardware {
            List::HARDWARE::SET + List::PHYSICAL.val(entry.intid.0.into())
        } else {
            List::SENDER.val(entry.sender.index() as u32)
                + List::NOTIFY_END.val(entry.notify_end.into())
        };
        let fields = List::INTID.val(entry.intid.0.into())
            + List::PRIORITY.val(u32::from(entry.priority) >> 3)
            + List::GROUP1.val(entry.group1.into())
            + List::PENDING.val(entry.pending.into())
            + List::ACTIVE.val(entry.active.into());
        (fields + link).value.into()
    }

    fn request(&self, maintenance: Maintenance) {
        self.control
            .write(GICH_HCR, hypervisor_control(maintenance));
    }

    fn unlisted_ends(&self) -> u32 {
        if self.guest_splits_end() {
            return 0;
        }
        Hcr::UNLISTED_ENDS.read(self.control.read(GICH_HCR))
    }
}

impl Controller for GicV2 {
    fn devices(&self) -> impl Iterator<Item = Device> {
        [self.distributor, self.cpu, self.control].into_iter()
    }

    fn guest_interface(&self) -> Option<Span> {
        Some(Span::new(self.virtual_cpu, PAGE))
    }

    fn reset(&self) {
        self.distributor.write(gicd::CTLR, 0);
        shared_banks(self.distributor).for_each(|bank| reset_bank(self.distributor, bank));
        self.distributor.write(gicd::CTLR, 1);
    }

    fn reset_core(&self, core: CoreId) {
        let interface = self.distributor.read(GICD_ITARGETSR) as u8;
        assert!(
            interface == 0 || interface == 1 << core.index(),
            "the GIC numbers cores differently"
        );
        reset_bank(self.distributor, 0);
        self.control.write(GICH_HCR, 0);
        for slot in 0..=Vtr::LAST_LIST.read(self.control.read(GICH_VTR)) as usize {
            self.control.write(GICH_LR + 4 * slot, 0);
        }
        self.admit(Rank::Guest);
        // The other bits say whether the legacy interrupt lines bypass the GIC.
        let control = CpuControl::ENABLE::SET + CpuControl::SPLIT_END::SET;
        self.cpu
            .write(GICC_CTLR, control.modify(self.cpu.read(GICC_CTLR)));
    }

    fn set_rank(&self, _: CoreId, intid: Intid, rank: Rank) {
        self.distributor
            .write_sized(gicd::IPRIORITYR + intid.index(), rank as u8);
    }

    fn admit(&self, lowest: Rank) {
        self.cpu.write(GICC_PMR, lowest.mask());
    }

    #[inline(always)]
    fn acknowledge(&self) -> u32 {
        self.cpu.read(GICC_IAR)
    }

    fn number(acknowledged: u32) -> u32 {
        Iar::NUMBER.read(acknowledged)
    }

    #[inline(always)]
    fn drop_priority(&self, acknowledged: u32) {
        self.cpu.write(GICC_EOIR, acknowledged);
    }

    fn finish(&self, acknowledged: u32) {
        self.cpu.write(GICC_DIR, acknowledged);
    }

    fn load(&self, interface: &Interface) {
        self.control.write(GICH_VMCR, interface.control as u32);
        self.control
            .write(GICH_APR, interface.active_priorities[0] as u32);
        self.request(Maintenance::default());
    }

    fn save(&self) -> Interface {
        self.control.write(GICH_HCR, 0);
        Interface {
            control: self.control.read(GICH_VMCR).into(),
            active_priorities: [self.control.read(GICH_APR).into(), 0],
        }
    }

    fn misses_linked_ends(&self) -> bool {
        self.is_qemus()
    }

    fn guest_splits_end(&self) -> bool {
        Vmcr::SPLIT_END.is_set(self.control.read(GICH_VMCR))
    }
}
