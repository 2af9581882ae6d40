use bartizan_abi::call::Error;
use bartizan_abi::image::Mapping;
use bartizan_virtio::mmio::register::*;
use bartizan_virtio::queue::{DESC_F_NEXT, DESC_F_WRITE};
use proptest::prelude::*;

use super::ports::Ports;
use super::uart::Uart;
use crate::ids::GuestAddr;
use crate::memory::GuestRam;
use crate::platform::pl011::*;
use crate::testing::{FakeMemory, mapping};

const SIZE: u64 = 0x8000;
const BUFFER: u64 = 0x4000;

/// A virtio driver whose RAM is the middle third of memory. Each queue has a page.
struct Driver {
    ports: Ports,
    banks: [Mapping; 1],
    memory: FakeMemory,
}

impl Driver {
    fn new() -> Self {
        let mut driver = Self {
            ports: Ports::new(1),
            banks: [mapping(0, SIZE, SIZE)],
            memory: FakeMemory::new(3 * SIZE as usize, 0),
        };
        driver.set_up_queues();
        driver
    }

    /// One that has reset the device with its port open, and has begun to resume.
    fn suspended() -> Self {
        let mut driver = Self::new();
        driver.open();
        // Linux does it once on the way down, and again on the way up.
        driver.write(STATUS, 0);
        driver.write(STATUS, 0);
        driver.memory = FakeMemory::new(3 * SIZE as usize, 0);
        driver.set_up_queues();
        driver
    }

    fn set_up_queues(&mut self) {
        for queue in 0..4 {
            let page = queue << 12;
            self.write(QUEUE_SELECT, queue);
            self.write(QUEUE_SIZE, 4);
            self.write(QUEUE_DESCRIPTORS, page);
            self.write(QUEUE_AVAILABLE, page + 0x100);
            self.write(QUEUE_USED, page + 0x200);
            self.write(QUEUE_READY, 1);
        }
    }

    fn parts(&mut self) -> (&mut Ports, GuestRam<'_, FakeMemory>) {
        (
            &mut self.ports,
            GuestRam {
                banks: &self.banks,
                protected: bartizan_abi::image::Span::new(0, 0),
                memory: &self.memory,
            },
        )
    }

    fn write(&mut self, offset: usize, value: u32) {
        let (ports, ram) = self.parts();
        ports.write(&ram, |_| ["monitor.", "eyes"], offset, value);
    }

    /// Offers a chain that starts at descriptor 0: each part's address, length, flags and next.
    fn offer(&mut self, queue: u32, chain: &[(u64, u32, u16, u16)]) {
        let page = GuestAddr(u64::from(queue) << 12);
        let ram = self.parts().1;
        for (&(address, length, flags, next), index) in chain.iter().zip(0..) {
            let rest = u64::from(length) | u64::from(flags) << 32 | u64::from(next) << 48;
            ram.put(page.offset(16 * index), [address, rest]).unwrap();
        }
        let count: u16 = ram.get(page.offset(0x102)).unwrap();
        ram.put(page.offset(0x102), count.wrapping_add(1)).unwrap();
        self.write(QUEUE_NOTIFY, queue);
    }

    fn say(&mut self, queue: u32, message: &[u8]) {
        self.parts().1.write(GuestAddr(BUFFER), message).unwrap();
        self.offer(queue, &[(BUFFER, message.len() as u32, 0, 0)]);
    }

    fn buffer<const N: usize>(&mut self) -> [u8; N] {
        self.parts().1.get(GuestAddr(BUFFER)).unwrap()
    }

    fn receive(&mut self, room: usize) -> Result<Vec<u8>, Error> {
        let (ports, ram) = self.parts();
        let mut message = vec![0; room];
        ports
            .receive(&ram, 0, &mut message)
            .map(|length| message[..length].to_vec())
    }

    fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        let (ports, ram) = self.parts();
        ports.send(&ram, 0, message)
    }

    fn open(&mut self) {
        self.say(3, &[0, 0, 0, 0, 6, 0, 1, 0]);
    }
}

#[test]
fn the_port_is_named_after_the_monitor() {
    let mut driver = Driver::new();
    driver.say(3, &[0, 0, 0, 0, 3, 0, 1, 0]);
    driver.offer(2, &[(BUFFER, 64, DESC_F_WRITE, 0)]);
    assert_eq!(&driver.buffer(), b"\0\0\0\0\x07\0\x01\0monitor.eyes\0");
    assert!(driver.ports.interrupt());
}

#[test]
fn messages_keep_their_bounds() {
    let mut driver = Driver::new();
    assert_eq!(driver.receive(8), Err(Error::Again));
    driver.say(1, b"far too long");
    assert_eq!(driver.receive(8), Err(Error::Invalid));
    driver.offer(1, &[(BUFFER + 8, 4, DESC_F_NEXT, 1), (BUFFER, 3, 0, 0)]);
    assert_eq!(driver.receive(8).unwrap(), b"longfar");

    driver.offer(
        0,
        &[
            (BUFFER + 2, 2, DESC_F_WRITE | DESC_F_NEXT, 1),
            (BUFFER, 9, DESC_F_WRITE, 0),
        ],
    );
    assert_eq!(
        driver.send(b"abcd"),
        Err(Error::Again),
        "the port is closed"
    );
    driver.open();
    assert_eq!(driver.send(b"abcd"), Ok(()));
    assert_eq!(&driver.buffer(), b"cdab");
    assert_eq!(driver.send(b"more"), Err(Error::Again));
}

#[test]
fn a_suspend_keeps_a_port_held_and_is_told_once_to_the_other_side() {
    let mut driver = Driver::suspended();
    assert!(driver.ports.is_held(0));
    assert_eq!(driver.send(b"asleep"), Err(Error::Again));
    driver.open();
    driver.say(1, b"awake");
    assert!(driver.ports.is_held(0));
    assert_eq!(driver.receive(8), Err(Error::Lost));
    assert_eq!(driver.receive(8).unwrap(), b"awake");

    let mut driver = Driver::suspended();
    driver.open();
    driver.offer(0, &[(BUFFER, 8, DESC_F_WRITE, 0)]);
    assert_eq!(driver.send(b"late"), Err(Error::Lost));
    assert_eq!(driver.send(b"new"), Ok(()));
}

#[test]
fn a_reset_hides_no_closing_of_a_port() {
    let close = [0, 0, 0, 0, 6, 0, 0, 0];
    let start_afresh = [0, 0, 0, 0, 0, 0, 1, 0];
    for (queue, message) in [(3, &close), (3, &start_afresh), (1, b"it's run")] {
        let mut driver = Driver::suspended();
        driver.say(queue, message);
        assert!(!driver.ports.is_held(0), "{message:?}");
    }
}

#[test]
fn a_stream_takes_a_buffer_in_pieces_and_passes_over_empty_ones() {
    let mut driver = Driver::new();
    driver.say(1, b"abcdef");
    driver.offer(1, &[(BUFFER + 4, 2, DESC_F_NEXT, 1), (BUFFER, 3, 0, 0)]);
    let (ports, ram) = driver.parts();
    let piece = &mut [0; 4];
    assert_eq!((ports.read_stream(&ram, 0, piece), &*piece), (4, b"efab"));
    assert!(!ports.interrupt());
    assert_eq!((ports.read_stream(&ram, 0, piece), piece[0]), (1, b'c'));
    assert!(ports.interrupt() && ports.has_output(&ram, 0));
    driver.say(1, b"");
    let (ports, ram) = driver.parts();
    assert_eq!(ports.read_stream(&ram, 0, piece), 0);
    assert!(!ports.has_output(&ram, 0));
}

#[test]
fn a_broken_queue_stops_the_device_until_it_is_reset() {
    for chain in [
        (BUFFER, 1, DESC_F_NEXT, 0),
        (BUFFER, 1, DESC_F_NEXT, 4),
        (SIZE - 1, 2, 0, 0),
        (BUFFER, 1, 4, 0),
    ] {
        let mut driver = Driver::new();
        driver.offer(1, &[chain]);
        assert_eq!(driver.receive(8), Err(Error::Again));
        driver.write(STATUS, 0xF);
        assert_eq!(driver.ports.read(STATUS), 0x4F);
        driver.write(STATUS, 0);
        assert_eq!(
            (driver.ports.read(STATUS), driver.ports.interrupt()),
            (0, false)
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn a_hostile_driver_reaches_only_its_own_ram(
        queue in 0..4u32,
        chain in prop::collection::vec(
            (prop_oneof![SIZE - 64..SIZE + 64, any::<u64>()], prop_oneof![0..128u32, any::<u32>()], 0..4u16, 0..5u16),
            1..4,
        ),
        writes in prop::collection::vec((0..0x2Ausize, prop_oneof![0..5u32, 0x7FF0..0x8010u32, any::<u32>()]), 0..4),
    ) {
        let mut driver = Driver::new();
        driver.open();
        driver.memory.cached.borrow_mut()[2 * SIZE as usize..].fill(0xEE);
        driver.write(QUEUE_SELECT, queue);
        for (register, value) in writes {
            driver.write(4 * register, value);
        }
        driver.offer(queue, &chain);
        let _ = driver.send(&[1; 100]);
        prop_assert!(!driver.receive(4096).unwrap_or_default().contains(&0xEE));
        let memory = driver.memory.cached.take();
        prop_assert!(memory[..SIZE as usize].iter().all(|&byte| byte == 0));
        prop_assert!(memory[2 * SIZE as usize..].iter().all(|&byte| byte == 0xEE));
    }
}

#[test]
fn a_blocked_uart_interrupts_when_there_is_room_again() {
    let mut uart = Uart::default();
    uart.write(IMSC, INT_TX);
    uart.transmit(b'A');
    uart.set_room(false);
    assert!(uart.read(FR) & FR_TXFF != 0 && !uart.interrupt());
    uart.set_room(true);
    assert!(uart.read(FR) & FR_TXFF == 0 && uart.interrupt());
    uart.write(ICR, INT_TX);
    uart.set_room(true);
    assert!(!uart.interrupt());
}

#[test]
fn input_beyond_the_uarts_room_is_left_where_it_is() {
    let mut uart = Uart::default();
    let mut typed = (0..=255).cycle().take(300);
    assert!(!uart.receive(|| typed.next()));
    assert!((0..256).all(|byte| uart.read(DR) == byte));
    assert!(uart.receive(|| typed.next()));
    assert_eq!((uart.read(DR), uart.read(DR)), (0, 1));
}
