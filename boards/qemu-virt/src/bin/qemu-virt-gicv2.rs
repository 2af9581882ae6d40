//! The hypervisor for a GICv2.

#![no_std]
#![no_main]

use bartizan_hypervisor::drivers::GicV2;
use bartizan_qemu_virt::QemuVirt;

bartizan_hypervisor::entry!(QemuVirt<GicV2>);
