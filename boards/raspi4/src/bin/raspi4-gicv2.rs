//! The hypervisor for the Raspberry Pi 4, entered from the firmware's stock stub.

#![no_std]
#![no_main]

use bartizan_raspi4::RaspberryPi4;

bartizan_hypervisor::entry!(RaspberryPi4);
