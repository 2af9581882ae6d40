//! For running drivers: the controller is the model, with the reflector at the other end of its cable.
//!
//! The model works at EL2, within the access that gives it something to do. Like the real controller,
//! it can reach every domain's RAM.

#![no_std]
#![no_main]

use bartizan_filters::{Registers, genet};
use bartizan_genet_model::{Bus, Controller, LONGEST, reflector};
use bartizan_hypervisor::boot::Board;
use bartizan_hypervisor::lock::Lock;
use bartizan_raspi4::RaspberryPi4;
use bartizan_raspi4_genet::{Ethernet, Pi, SPARE};

const INTIDS: [usize; 2] = [189, 190];
const GICD_ISPENDR: usize = 0x200;
const GICD_ICPENDR: usize = 0x280;

/// The controller, and room for a frame.
type State = (Controller, [u8; LONGEST]);

/// The state is too large for the hypervisor's footprint.
#[expect(unsafe_code, reason = "it is not a static")]
fn with_state<T>(work: impl FnOnce(&mut State) -> T) -> T {
    static LOCK: Lock<()> = Lock::new(());
    const { assert!(size_of::<State>() as u64 <= SPARE.pages().size) };
    let _turn = LOCK.lock();
    // SAFETY: it fits, nothing else uses that RAM, the lock is held, and zeros are a new controller.
    work(unsafe { &mut *(SPARE.pages().start as *mut State) })
}

struct Model;

impl Ethernet for Model {
    fn registers() -> impl Registers {
        Self
    }

    fn stop() {
        assert!(genet::stop(&mut Self, || ()), "the model will not stop");
    }
}

impl Registers for Model {
    #[inline(never)]
    fn read(&mut self, offset: usize) -> u32 {
        with_state(|(controller, _)| {
            let value = controller.read(offset);
            drive_interrupts(controller);
            value
        })
    }

    #[inline(never)]
    fn write(&mut self, offset: usize, value: u32) {
        with_state(|(controller, room)| {
            controller.write(offset, value);
            controller.settle();
            move_frames(controller, room);
            drive_interrupts(controller);
        });
    }

    fn wait(&mut self, _: u32) {}
}

fn move_frames(controller: &mut Controller, room: &mut [u8; LONGEST]) {
    let receiver = controller.steered_ring();
    for sender in 0..17 {
        // The cable has flow control.
        while !controller.is_full(receiver)
            && let Some(frame) = controller.transmit(&mut AllRam, sender, room)
        {
            if controller.loops_back() || reflector::answer(frame) {
                controller.receive(&mut AllRam, receiver, frame);
            }
        }
    }
}

/// Acknowledging an interrupt undoes this, and the handler's first access does it again.
fn drive_interrupts(controller: &Controller) {
    assert_eq!(controller.bus_errors, 0, "GENET did not answer");
    for (intid, is_high) in INTIDS.into_iter().zip(controller.interrupts()) {
        let register = if is_high { GICD_ISPENDR } else { GICD_ICPENDR };
        let distributor = RaspberryPi4::GIC.distributor;
        distributor.write(register + intid / 32 * 4, 1 << (intid % 32));
    }
}

struct AllRam;

#[expect(unsafe_code, reason = "a bus master asks nobody")]
impl Bus for AllRam {
    fn read(&mut self, address: u64, into: &mut [u8]) {
        // SAFETY: only the filter keeps this within the base's RAM, which is what is tested.
        unsafe { core::ptr::copy(address as *const u8, into.as_mut_ptr(), into.len()) };
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        // SAFETY: likewise.
        unsafe { core::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
    }
}

bartizan_hypervisor::entry!(Pi<Model>);
