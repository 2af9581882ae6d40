//! The Raspberry Pi 4: its card, its device trees, and its hypervisor on QEMU's `raspi4b`.
//!
//! The tamper and reboot tests on this board are in the `linux` suite.

mod card;
mod devices;
mod disk;
mod ethernet;
mod instructions;
mod pins;
mod rig;
mod self_test;
mod sharing;
mod start;
mod trees;
mod update;
