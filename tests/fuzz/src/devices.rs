//! What a guest reaches: calls, emulated registers and the mailbox.

use bartizan_abi::image::Span;
use bartizan_domain_scaler::{Kind, Outcome, Start, WorkItem};
use bartizan_hypervisor::domain::cores::Cores;
use bartizan_hypervisor::hypercall::psci::{self, Effect};
use bartizan_hypervisor::ids::{DomainId, GuestAddr};
use bartizan_hypervisor::memory::GuestRam;
use bartizan_hypervisor::platform::syndrome::Syndrome;
use bartizan_hypervisor::testing::{FakeMemory, core, mapping, vcpu};
use bartizan_hypervisor::vdev::ports::Ports;
use bartizan_hypervisor::vdev::uart::Uart;
use bartizan_hypervisor::vgic::v3;
use bartizan_model::machine::{Machine, Step, Trap};
use bartizan_virtio::mmio::register;

use crate::each_step;

/// PSCI from a domain on cores 0 and 1, which starts no core outside its RAM, and trapped accesses.
pub fn calls(input: &[u8]) {
    const RAM: u64 = 0x4000_0000;
    let mut scaler = Cores::from_iter([Kind::Fixed([core(0), core(1)].into())]);
    let mut items = [None; 2];
    each_step(input, |input| {
        let on = input.choose_index(2)?;
        let domain = DomainId::FIRST;
        let outcome = match items[on] {
            None => {
                items[on] = scaler.take_work(core(on), 0).map(|(_, item)| item);
                return Ok(());
            }
            Some(WorkItem::Run(_)) if scaler.must_leave(core(on)) => Outcome::Evicted,
            Some(WorkItem::Run(vcpu)) => {
                let start = scaler.take_start(domain, vcpu);
                assert!(start.is_none_or(|start| (RAM..RAM + 4096).contains(&start.entry)));
                let function = input.choose(&[0x8400_0000, 0xC400_0000, 0x8000_0000])?
                    + u32::from(input.arbitrary::<u8>()?);
                let mut argument = || {
                    Ok(input.choose(&[0, RAM])?
                        ^ input.arbitrary::<u64>()? >> input.choose_index(64)?)
                };
                let arguments = [argument()?, argument()?, argument()?];
                let state = |vcpu| scaler.vcpu_state(domain, vcpu);
                if psci::query(function, [arguments[0], arguments[1]], state).is_some() {
                    return Ok(());
                }
                match psci::call(
                    &mut scaler,
                    domain,
                    &[mapping(RAM, 0, 4096)],
                    function,
                    arguments,
                ) {
                    Effect::TurnOff => Outcome::Off,
                    Effect::Halt(halt) => return Ok(_ = scaler.halt(DomainId::FIRST, halt)),
                    _ => {
                        let transfer = Syndrome(arguments[0]).transfer();
                        assert!(transfer.is_none_or(|it| it.size() <= 8 && it.operand() < 32));
                        return Ok(_ = transfer.map(|it| it.loaded(it.stored(arguments[1]))));
                    }
                }
            }
            Some(_) => Outcome::Loaded(Start {
                entry: RAM,
                argument: 0,
            }),
        };
        _ = scaler.leave(core(on), outcome, 0);
        items[on] = None;
        Ok(())
    });
}

/// A GICv2, whose model panics if a neighbour's interrupt is touched, a GICv3's decoding, and the UART.
pub fn registers(input: &[u8]) {
    let mut gic = Machine::new(4);
    let mut uart = Uart::default();
    each_step(input, |input| {
        let on = input.choose_index(2)?;
        let size = *input.choose(&[4, 1, 2, 8])?;
        let offset = input.choose_index(0x1000)? & !(size - 1);
        let value: u32 = input.arbitrary()?;
        match input.choose_index(8)? {
            0 => _ = gic.access(on, offset, size, None),
            1 => _ = gic.access(on, offset, size, Some(value)),
            2 => gic.run(on, Step::Trap(Trap::Send(value))),
            3 => _ = gic.acknowledge(on),
            4 => _ = gic.end(on),
            5 => {
                uart.write(offset, value);
                uart.transmit(value as u8);
                uart.read(offset ^ on << 2);
            }
            6 => {
                let mut typed = value.to_le_bytes().into_iter();
                uart.receive(|| typed.next());
                uart.set_room(on == 0);
            }
            _ => {
                let offset = value as usize & !(size - 1);
                v3::distributor(offset % 0x1_0000, size);
                v3::redistributor(2, offset % 0x4_0000, size);
                v3::sgi(vcpu(on), input.arbitrary()?, false);
            }
        }
        Ok(())
    });
}

/// A virtio driver whose RAM is the middle third of memory. The rest is neither read nor written.
pub fn mailbox(input: &[u8]) {
    const SIZE: usize = 0x400;
    const SECRET: u8 = 0xEE;
    let memory = FakeMemory::new(3 * SIZE, SECRET);
    let banks = [mapping(0, SIZE as u64, SIZE as u64)];
    memory.cached.borrow_mut()[SIZE..2 * SIZE].fill(0);
    let ram = GuestRam {
        banks: &banks,
        protected: Span::new(0, 0),
        memory: &memory,
    };
    let mut ports = Ports::new(2);
    let write = |ports: &mut Ports, offset, value| {
        _ = ports.write(&ram, |_| ["monitor.", "m"], offset, value)
    };
    for queue in 0..6 {
        use register::*;
        let at = queue * 0x80;
        let rings = [
            (QUEUE_DESCRIPTORS, at),
            (QUEUE_AVAILABLE, at + 0x40),
            (QUEUE_USED, at + 0x50),
        ];
        let steps = [(QUEUE_SELECT, queue), (QUEUE_SIZE, 4)]
            .into_iter()
            .chain(rings);
        steps
            .chain([(QUEUE_READY, 1)])
            .for_each(|(offset, value)| write(&mut ports, offset, value));
    }
    // The device writes lengths and indices of its own, so only a run of these shows a leak.
    let leaks = |bytes: &[u8]| bytes.windows(8).any(|run| run == [SECRET; 8]);
    each_step(input, |input| {
        let port = input.choose_index(2)?;
        let room = &mut [0; 64][..input.choose_index(65)?];
        match input.choose_index(7)? {
            0 => write(
                &mut ports,
                4 * input.choose_index(0x48)?,
                input.arbitrary()?,
            ),
            1 => write(
                &mut ports,
                register::QUEUE_NOTIFY,
                input.int_in_range(0..=6)?,
            ),
            2 => {
                let at = input.choose_index(SIZE / 2)? * 2;
                let word: u16 = input.arbitrary()?;
                let word = word - u16::from(word == u16::from_ne_bytes([SECRET; 2]));
                ram.put(GuestAddr(at as u64), word).unwrap();
            }
            3 => _ = ports.receive(&ram, port, room),
            4 => _ = ports.send(&ram, port, room),
            5 => assert!(ports.read_stream(&ram, port, room) <= room.len()),
            _ => assert!(ports.write_stream(&ram, port, room) <= room.len()),
        }
        assert!(!leaks(room));
        Ok(())
    });
    let memory = memory.cached.take();
    assert!(
        memory[..SIZE]
            .iter()
            .chain(&memory[2 * SIZE..])
            .all(|&byte| byte == SECRET)
    );
}

/// A guest with the Pi's SD controller, which reaches neither hidden sectors nor another's RAM.
pub fn sd(input: &[u8]) {
    assert_eq!(bartizan_model::sd::attack::run(input), None);
}
