use bartizan_abi::call::{self, Error};
use bartizan_abi::channel::{RING, WRITTEN};
use bartizan_abi::machine::RAM;
use bartizan_virtio::mmio::{register, status};
use bartizan_virtio::queue::{DESC_F_INDIRECT, DESC_F_NEXT, DESC_F_WRITE, Descriptor};
use zerocopy::IntoBytes;

use super::{channel, console, doorbell};
use crate::domain::Signal;
use crate::fake::system::*;
use crate::fake::{BUFFER, Driver, Rig, id};
use crate::ids::PhysAddr;
use crate::memory::PhysicalMemory;
use crate::platform::pl011;
use crate::vdev::ports::Port;

fn signals(rig: &Rig, domain: usize) -> Vec<Signal> {
    rig.domain(domain).signals.take().collect()
}

#[test]
fn a_mailbox_carries_whole_messages_and_a_bad_buffer_loses_none() {
    let rig = Rig::new();
    let port = Driver::open(rig.domain(BASE), Port::Monitor(id(EYES)));
    let receive = |to| rig.call(EYES, call::MAILBOX_RECEIVE, &[to, 64]);
    assert_eq!(receive(BUFFER), Err(Error::Again));
    assert!(signals(&rig, BASE).is_empty());
    port.write(b"challenge");
    assert_eq!(receive(0x1000), Err(Error::Invalid));
    assert_eq!(receive(BUFFER), Ok(9));
    assert_eq!(rig.read(EYES, BUFFER, 9), b"challenge");
    assert!(matches!(signals(&rig, BASE)[..], [Signal::PortsInterrupt]));

    let send = |size| rig.call(EYES, call::MAILBOX_SEND, &[BUFFER, size]);
    assert_eq!(send(4), Err(Error::Again));
    port.make_room();
    assert_eq!(send(4097), Err(Error::Invalid));
    assert_eq!(send(4), Ok(4));
    assert_eq!(port.read(), b"chal");
}

/// One thing that a driver gets wrong, in the queue that a call is about to use.
#[derive(Clone, Copy, Debug)]
enum Lie {
    /// A register of the queue has this value.
    Register(usize, u64),
    /// The buffer is at this address.
    Address(u64),
    /// Its descriptor has this length, these flags turned over, and this next one.
    Chain(u32, u16, u16),
}

fn lies(victims: [u64; 5]) -> impl Iterator<Item = Lie> {
    let misdirections = victims.into_iter().flat_map(|victim| {
        [
            Lie::Address(victim),
            Lie::Register(register::QUEUE_DESCRIPTORS, victim),
            // The available ring's index lies two bytes in.
            Lie::Register(register::QUEUE_AVAILABLE, victim + 6),
            Lie::Register(register::QUEUE_USED, victim),
        ]
    });
    misdirections.chain([
        Lie::Register(register::QUEUE_SIZE, 0),
        Lie::Register(register::QUEUE_SIZE, u32::MAX.into()),
        Lie::Chain(16, DESC_F_INDIRECT, 0),
        Lie::Chain(16, DESC_F_WRITE, 0),
        Lie::Chain(16, DESC_F_NEXT, 0),
        Lie::Chain(0, DESC_F_NEXT, 0),
        Lie::Chain(16, DESC_F_NEXT, u16::MAX),
    ])
}

/// The fake's RAM panics at any address outside its owner's.
#[test]
fn a_lying_driver_breaks_only_its_own_device_and_only_until_it_resets_that() {
    let rig = Rig::new();
    let base = rig.domain(BASE);
    let physical = |domain| rig.domain(domain).config.ram[0].host.start;
    let straddling = RAM + MEMORY - 8;
    let victims = [
        physical(EYES),
        physical(SANDBOX),
        IMAGE.start,
        straddling,
        !0xF,
    ];
    let mut port = Driver::open(base, Port::Monitor(id(EYES)));
    for lie in lies(victims) {
        for (function, queue, flags) in [
            (call::MAILBOX_SEND, port.input(), DESC_F_WRITE),
            (call::MAILBOX_RECEIVE, port.input() + 1, 0),
        ] {
            let honest = Descriptor {
                address: BUFFER,
                length: 16,
                flags,
                next: 0,
            };
            let mut descriptor = honest;
            match lie {
                Lie::Register(register, value) => port.set_for_queue(queue, register, value),
                Lie::Address(address) => descriptor.address = address,
                Lie::Chain(length, flags, next) => {
                    descriptor.length = length;
                    descriptor.flags ^= flags;
                    descriptor.next = next;
                }
            }
            let call = || rig.call(EYES, function, &[BUFFER, 16]);
            port.offer_as_is(queue, descriptor);
            assert_eq!(call(), Err(Error::Again), "{lie:x?}");
            let status = base.ports.lock().read(register::STATUS);
            assert_eq!(status, status::NEEDS_RESET, "{lie:x?}");

            port = port.restart();
            port.offer_as_is(queue, honest);
            assert_eq!(call(), Ok(16), "{lie:x?}");
        }
    }
}

#[test]
fn a_buffer_that_claims_all_memory_is_used_only_as_far_as_the_message_goes() {
    let rig = Rig::new();
    let port = Driver::open(rig.domain(BASE), Port::Monitor(id(EYES)));
    for (function, queue, flags, result) in [
        (call::MAILBOX_SEND, port.input(), DESC_F_WRITE, Ok(16)),
        (
            call::MAILBOX_RECEIVE,
            port.input() + 1,
            0,
            Err(Error::Invalid),
        ),
    ] {
        let descriptor = Descriptor {
            address: RAM + MEMORY - 16,
            length: u32::MAX,
            flags,
            next: 0,
        };
        port.offer_as_is(queue, descriptor);
        assert_eq!(rig.call(EYES, function, &[BUFFER, 16]), result);
    }
}

#[test]
fn a_message_passes_through_no_buffer_but_its_callers() {
    let rig = Rig::new();
    let port = Driver::open(rig.domain(BASE), Port::Monitor(id(EYES)));
    port.write(b"secret");
    rig.call(EYES, call::MAILBOX_RECEIVE, &[BUFFER, 64])
        .unwrap();
    for domain in rig.hv.domains.iter() {
        let has_it = domain.storage.buffer.lock().0.starts_with(b"secret");
        assert_eq!(has_it, domain.id == id(EYES));
    }
    rig.domain(EYES).reset_devices();
    assert_eq!(rig.domain(EYES).storage.buffer.lock().0, [0; _]);
}

#[test]
fn a_mailbox_and_a_doorbell_need_the_policys_consent() {
    let rig = Rig::denying(&["domain message", "domain notify"]);
    Driver::open(rig.domain(BASE), Port::Monitor(id(EYES))).write(b"challenge");
    assert_eq!(
        rig.call(EYES, call::MAILBOX_RECEIVE, &[BUFFER, 64]),
        Err(Error::Denied)
    );
    doorbell::notify_monitors(rig.caller(BASE));
    assert!(signals(&rig, EYES).is_empty());
}

#[test]
fn only_an_end_of_a_channel_rings_it_and_only_the_other_end_hears() {
    let rig = Rig::new();
    let ring = |domain, index| rig.call(domain, call::CHANNEL_RING, &[index]);
    for (domain, index) in [(PAGED, 0), (BASE, 1), (BASE, u64::MAX)] {
        assert_eq!(ring(domain, index), Err(Error::Denied));
    }
    assert_eq!(ring(BASE, 0), Ok(0));
    assert!(matches!(
        signals(&rig, SANDBOX)[..],
        [Signal::Channel(0, _)]
    ));
    assert!(signals(&rig, BASE).is_empty());
    assert_eq!(ring(SANDBOX, 0), Ok(0));
    let port = rig.domain(BASE).port(Port::Channel(0)).unwrap();
    assert!(matches!(signals(&rig, BASE)[..], [Signal::Port(number)] if number == port));
}

#[test]
fn a_port_streams_to_and_from_the_ring_that_the_other_end_maps() {
    let rig = Rig::new();
    let port = Driver::open(rig.domain(BASE), Port::Channel(0));
    let memory = &rig.hv.channels[0];
    let at = |end, offset: usize| {
        PhysAddr(rig.hv.image.system.channels[0].half(end).start + offset as u64)
    };
    let serve = || channel::serve(rig.caller(BASE), port.number, 0, memory);
    assert!(!serve());

    port.write(b"ping");
    assert!(serve());
    let mut sent = [0; 4];
    memory.read(at(0, RING), &mut sent);
    assert_eq!(&sent, b"ping");
    assert!(matches!(
        signals(&rig, SANDBOX)[..],
        [Signal::Channel(0, _)]
    ));

    memory.write(at(1, RING), b"pong");
    memory.write(at(1, WRITTEN), 4u32.as_bytes());
    assert!(!serve(), "the base has offered no buffer");
    port.make_room();
    assert!(serve());
    assert_eq!(port.read(), b"pong");
}

#[test]
fn a_channel_that_the_policy_denies_moves_nothing() {
    let rig = Rig::denying(&["base_t link_t"]);
    let port = Driver::open(rig.domain(BASE), Port::Channel(0));
    port.write(b"ping");
    assert!(!channel::serve(
        rig.caller(BASE),
        port.number,
        0,
        &rig.hv.channels[0]
    ));
    assert!(signals(&rig, SANDBOX).is_empty());
}

#[test]
fn the_base_types_on_a_sandboxs_console_and_reads_it_if_it_may() {
    for (denied, typed, shown) in [(&[][..], b'y', &b"?"[..]), (&["sandbox_t:console"], 0, b"")] {
        let rig = Rig::denying(denied);
        let port = Driver::open(rig.domain(BASE), Port::Console(id(SANDBOX)));
        let uart = &rig.domain(SANDBOX).uart;
        uart.lock().transmit(b'?');
        port.make_room();
        port.write(b"y");
        assert_eq!(
            console::serve(rig.caller(BASE), port.number, id(SANDBOX)),
            typed != 0
        );
        assert_eq!(uart.lock().read(pl011::DR), typed.into());
        assert_eq!(port.read(), shown);
    }
}
