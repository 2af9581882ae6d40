//! What the hypervisor and the user are told about a paged domain.

use bartizan_abi::image::{PAGE, Span, flag};
use bartizan_abi::machine::RAM;
use bartizan_abi::pager::{Local, Primitive};
use zerocopy::IntoBytes;

use super::{Folder, elf};
use crate::units::{KIB, MIB};

const LINKED: u64 = 0xFFFF_0000_0000_0000;

fn system(board: &str, kernel: &str, paging: &str) -> String {
    format!(
        "board = '{board}'\n[domain.rtos]\nkernel = '{kernel}'\nmemory = '4MiB'\ncores = [1]\n\
         paging = {{ local = '256KiB', {paging} }}\n"
    )
}

/// An ELF file that is linked high, with a `.text` that straddles two pages and a `.stack`.
fn with_sections() -> Vec<u8> {
    let names = b"\0.text\0.stack\0";
    let mut file = elf(LINKED, &[(LINKED, Span::new(RAM, MIB), names)]);
    let names_at = file.len() - names.len();
    let table_at = file.len().next_multiple_of(8);
    file.resize(table_at, 0);
    // The name and type, flags, address, offset and size of each section.
    for section in [
        [0; 5],
        [3 << 32, 0, 0, names_at as u64, names.len() as u64],
        [1 | 8 << 32, 2, LINKED + 0xFF0, 0, 0x20],
        [7 | 8 << 32, 2, LINKED + 0x8000, 0, PAGE],
    ] {
        file.extend([section.as_bytes(), &[0; 24]].concat());
    }
    file[40..48].copy_from_slice((table_at as u64).as_bytes());
    file[58..64].copy_from_slice([64u16, 4, 1].as_bytes());
    file
}

#[test]
fn pins_become_whole_pages_at_their_physical_addresses_and_come_out_of_the_pool() {
    let folder = Folder::new();
    folder.put("rtos.elf", &with_sections());
    let pins = "mode = 'hashed', pin = ['.stack', '.text', { address = 0x4000_2001, size = 1 }]";
    let packed = folder.pack(&system("qemu-virt", "rtos.elf", pins));
    let domain = packed.domain("rtos");
    let paging = domain.paging;
    assert_eq!(paging.frames, 64 - 4);

    let pool = Local::new(paging.local.start, 4 * MIB, 256 * KIB).pool;
    let pins: Vec<_> = paging.pins.iter().map(|p| (p.guest, p.host)).collect();
    let first = (RAM, Span::new(pool.end() - 4 * PAGE, 3 * PAGE));
    let second = (RAM + 0x8000, Span::new(pool.end() - PAGE, PAGE));
    assert_eq!(pins, [first, second]);
    for other in [domain.tables, domain.ram[0].host, packed.image.span()] {
        assert!(!paging.local.overlaps(other));
    }
    assert_eq!(domain.flags & flag::EXPOSE_STORE, 0);
}

#[test]
fn a_misspelt_section_is_refused_with_the_right_name() {
    let folder = Folder::new();
    folder.put("rtos.elf", &with_sections());
    let text = system("qemu-virt", "rtos.elf", "mode = 'hashed', pin = '.stak'");
    let report = folder.check(&text).unwrap_err().to_string();
    assert!(report.contains("did you mean `.stack`?"), "{report}");
}

#[test]
fn the_default_primitive_and_the_worker_suit_the_cpu() {
    use Primitive::*;
    let folder = Folder::new();
    for (board, keys, primitive, worker) in [
        ("qemu-virt", "mode = 'hashed'", Sha256, "crypto"),
        ("qemu-virt", "mode = 'sealed'", AesGcm, "crypto"),
        ("awkward", "mode = 'hashed'", Poly1305, "plain"),
        ("awkward", "mode = 'sealed'", ChaCha20Poly1305, "plain"),
        (
            "awkward",
            "mode = 'hashed', primitive = 'SHA-256'",
            Sha256,
            "plain",
        ),
        (
            "qemu-virt",
            "mode = 'hashed', crypto_extension = false",
            Poly1305,
            "plain",
        ),
    ] {
        let packed = folder.pack(&system(board, "raw.bin", keys));
        let paging = packed.domain("rtos").paging;
        assert_eq!(paging.primitive, primitive as u32, "{board}: {keys}");
        let file = &packed.image.bytes()[paging.worker.start as usize..];
        assert_eq!(&file[..paging.worker.size as usize], worker.as_bytes());
    }
}

#[test]
fn check_shows_what_the_records_cost() {
    let text = system("qemu-virt", "raw.bin", "mode = 'sealed'");
    let summary = Folder::new().check(&text).unwrap().to_string();
    let cost = "32KiB of tags and versions, 28KiB of other state";
    assert!(summary.contains(cost), "{summary}");
}
