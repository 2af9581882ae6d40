//! For tests: the hypervisor for a GICv2, for ever moving its guests' cores and pages.

#![no_std]
#![no_main]

use bartizan_hypervisor::drivers::GicV2;
use bartizan_qemu_virt::QemuVirt;

bartizan_hypervisor::entry!(QemuVirt<GicV2, true>);
