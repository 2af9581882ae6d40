//! For tests: the hypervisor for a GICv3, for ever moving its guests' cores and pages.

#![no_std]
#![no_main]

use bartizan_hypervisor::drivers::GicV3;
use bartizan_qemu_virt::QemuVirt;

bartizan_hypervisor::entry!(QemuVirt<GicV3, true>);
