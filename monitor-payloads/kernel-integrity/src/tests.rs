//! The payload against a small kernel in host memory.

use std::sync::atomic::AtomicBool;
use std::thread;

use zerocopy::IntoBytes;

use super::*;

const START: u64 = 0x6021_0000;
const SIZE: u64 = 2 * PAGE;
const NOP: u32 = 0xD503_201F;
/// Both halves of one unit, and the last word of the code.
const SITES: [Site; 3] = [site(0x100), site(0x104), site(PAGE as u32 - 4)];

const fn site(offset: u32) -> Site {
    let legal = [NOP, 0x1400_0000 | offset];
    Site { offset, legal }
}

/// The kernel, with a page that is not watched on each side.
struct Ram(Vec<AtomicU64>);

impl Ram {
    const SPAN: Span = Span::new(START - PAGE, SIZE + 2 * PAGE);

    fn new() -> Self {
        let noise = |unit: u64| unit.wrapping_mul(0x9E37_79B9_7F4A_7C15).into();
        let ram = Self((0..Self::SPAN.size / 8).map(noise).collect());
        for site in SITES {
            ram.patch(site, site.legal[0]);
        }
        ram
    }

    fn unit(&self, address: u64) -> &AtomicU64 {
        &self.0[(address - Self::SPAN.start) as usize / 8]
    }

    fn xor(&self, address: u64, bits: u32) {
        let bits = u64::from(bits) << (address % 8 * 8);
        self.unit(address).fetch_xor(bits, Relaxed);
    }

    fn patch(&self, site: Site, word: u32) {
        let address = START + u64::from(site.offset);
        let old = self.unit(address).load(Relaxed) >> (address % 8 * 8);
        self.xor(address, old as u32 ^ word);
    }
}

impl Memory for Ram {
    fn read(&self, span: Span) -> Option<&[AtomicU64]> {
        let first = span.start.checked_sub(Self::SPAN.start)? as usize / 8;
        self.0.get(first..first + span.size as usize / 8)
    }
}

impl Watched for Ram {
    fn cores(&self) -> usize {
        0
    }

    fn registers(&self, _: usize) -> Option<bartizan_payload::ControlRegisters> {
        None
    }

    fn order(&self, count: usize) -> bartizan_payload::Order {
        bartizan_payload::Order::new(count, 0)
    }
}

fn header() -> Header {
    Header {
        magic: MAGIC,
        version: VERSION,
        sites: SITES.len() as u32,
        watched: Span::new(START, SIZE),
        code_size: PAGE,
    }
}

fn start(header: Header, sites: &[Site]) -> Option<KernelIntegrity<'static>> {
    let bytes = [header.as_bytes(), sites.as_bytes()].concat();
    let settings = vec![0u32; bytes.len() / 4].leak().as_mut_bytes();
    settings.copy_from_slice(&bytes);
    KernelIntegrity::new(settings, vec![0; SIZE as usize / 8].leak())
}

fn watching(ram: &Ram) -> KernelIntegrity<'static> {
    let mut payload = start(header(), &SITES).unwrap();
    payload.take_reference(ram).unwrap();
    payload
}

fn finding(source: Source, address: u64) -> Result<(), Finding> {
    Err(Finding { source, address })
}

#[test]
fn a_bit_flipped_in_any_byte_is_reported_with_that_bytes_address() {
    let ram = Ram::new();
    let mut payload = watching(&ram);
    for address in START..START + SIZE {
        let source = match address - START {
            ..PAGE => Source::KERNEL_CODE,
            _ => Source::KERNEL_DATA,
        };
        let bit = 1 << (address / 8 % 8);
        ram.xor(address, bit);
        assert_eq!(payload.check(&ram), finding(source, address));
        ram.xor(address, bit);
    }
    assert_eq!(payload.check(&ram), Ok(()));
}

#[test]
fn memory_beside_the_kernel_may_change() {
    let ram = Ram::new();
    let mut payload = watching(&ram);
    ram.xor(START - 1, 1);
    ram.xor(START + SIZE, 1);
    assert_eq!(payload.check(&ram), Ok(()));
}

#[test]
fn a_site_holds_its_two_values_and_no_others() {
    for site in SITES {
        for [recorded, switched] in [site.legal, [site.legal[1], site.legal[0]]] {
            let ram = Ram::new();
            ram.patch(site, recorded);
            let mut payload = watching(&ram);
            ram.patch(site, switched);
            assert_eq!(payload.check(&ram), Ok(()));
            for bit in 0..32 {
                ram.patch(site, switched ^ 1 << bit);
                let address = START + u64::from(site.offset) + bit / 8;
                assert_eq!(payload.check(&ram), finding(Source::KERNEL_CODE, address));
            }
        }
    }
}

#[test]
fn a_sites_values_are_legal_nowhere_else() {
    for (place, word) in [(SITES[0], SITES[1].legal[1]), (site(0x108), NOP)] {
        let ram = Ram::new();
        let mut payload = watching(&ram);
        ram.patch(place, word);
        let found = payload.check(&ram).unwrap_err();
        assert_eq!(found.address & !3, START + u64::from(place.offset));
    }
}

#[test]
fn a_key_that_flips_without_pause_raises_no_alarm_and_hides_nothing() {
    let ram = Ram::new();
    let mut payload = watching(&ram);
    let done = AtomicBool::new(false);
    let neighbour = START + 0x10A;
    let (healthy, tampered) = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                for word in SITES[1].legal {
                    ram.patch(SITES[1], word);
                }
            }
        });
        let healthy = (0..2000).try_for_each(|_| payload.check(&ram));
        ram.xor(neighbour, 4);
        let tampered = payload.check(&ram);
        done.store(true, Relaxed);
        (healthy, tampered)
    });
    assert_eq!(healthy, Ok(()));
    assert_eq!(tampered, finding(Source::KERNEL_CODE, neighbour));
}

#[test]
fn a_change_never_becomes_the_reference() {
    let ram = Ram::new();
    let mut payload = watching(&ram);
    ram.xor(START, 1);
    for _ in 0..3 {
        assert_eq!(payload.check(&ram), finding(Source::KERNEL_CODE, START));
    }
}

#[test]
fn a_site_that_is_already_wrong_spoils_the_reference() {
    let ram = Ram::new();
    ram.patch(SITES[1], NOP ^ 0x100);
    let outcome = start(header(), &SITES).unwrap().take_reference(&ram);
    assert_eq!(outcome, finding(Source::KERNEL_CODE, START + 0x105));
}

#[test]
fn a_kernel_outside_ram_is_a_finding() {
    let mut elsewhere = header();
    elsewhere.watched.start = Ram::SPAN.end() - PAGE;
    let mut payload = start(elsewhere, &SITES).unwrap();
    let outcome = payload.take_reference(&Ram::new());
    assert_eq!(outcome, finding(Source::PAYLOAD, Ram::SPAN.end()));
}

#[test]
fn unsound_settings_are_refused() {
    let spoilers: [fn(&mut Header, &mut [Site; 3]); 10] = [
        |header, _| header.magic[0] = 0,
        |header, _| header.version += 1,
        |header, _| header.sites += 1,
        |header, _| header.sites -= 1,
        |header, _| header.watched.start += 8,
        |header, _| header.watched.start = 0u64.wrapping_sub(PAGE),
        |header, _| header.watched.size += PAGE,
        |_, sites| sites.swap(0, 1),
        |_, sites| sites[0].offset += 1,
        |_, sites| sites[2].offset = SIZE as u32,
    ];
    for (number, spoil) in spoilers.into_iter().enumerate() {
        let (mut header, mut sites) = (header(), SITES);
        spoil(&mut header, &mut sites);
        assert!(start(header, &sites).is_none(), "spoiler {number}");
    }
}
