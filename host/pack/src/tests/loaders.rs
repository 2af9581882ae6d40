//! Boot loaders, and the `Image` of NuttX, whose header does not say where it goes.

use bartizan_abi::machine::RAM;
use zerocopy::IntoBytes;

use super::{Folder, INITRAMFS, arm64_image};
use crate::units::MIB;

const U_BOOT: &[u8] = b"code\0board=qemu-arm\0";

fn folder() -> Folder {
    let folder = Folder::new();
    folder.put("u-boot", U_BOOT);
    folder.put("nuttx", &nuttx(0x4028_0000));
    folder
}

fn system(keys: &str) -> String {
    format!("board = 'qemu-virt'\n[domain.a]\nmemory = '128MiB'\ncores = [0]\n{keys}")
}

/// Its header, `ldr x25, 1f; br x25; 1: .quad 2f; 2: wfi`.
fn nuttx(linked: u64) -> Vec<u8> {
    let code = [0xD61F_0320_5800_0059, linked + 80, 0xD503_207F];
    let mut image = arm64_image(0x48_0000, MIB, code.as_bytes());
    image[..8].copy_from_slice([0x9100_5A4D_u32, 0x1400_000F].as_bytes());
    image
}

#[test]
fn u_boot_starts_in_flash_with_its_tree_at_the_start_of_ram() {
    let packed = folder().pack(&system("kernel = 'u-boot'"));
    let domain = packed.domain("a");
    assert_eq!((domain.entry, domain.argument), (0, RAM));
    assert_eq!(packed.read("a", 0, U_BOOT.len()), U_BOOT);
    assert_eq!(packed.read("a", RAM, 4), b"\xD0\x0D\xFE\xED");
    let banks = Vec::from_iter(domain.ram.iter().map(|bank| bank.guest));
    assert_eq!(banks, [RAM, 0, 0x0400_0000]);
}

#[test]
fn a_boot_loader_is_told_where_its_kernel_and_initramfs_are() {
    let packed = folder().pack(&system("kernel = 'debian:6.1'\nboot_loader = 'u-boot'"));
    let tree = packed.read("a", RAM, 4096);
    let command = format!(
        "booti 0x40400000 0x40600000:{:#x} 0x40000000",
        INITRAMFS.len()
    );
    assert!(String::from_utf8_lossy(&tree).contains(&command));
    assert_eq!(packed.read("a", 0x4040_0038, 4), b"ARM\x64");
    assert_eq!(packed.read("a", 0x4060_0000, INITRAMFS.len()), INITRAMFS);
}

#[test]
fn nuttx_is_loaded_only_where_it_is_linked() {
    let folder = folder();
    let packed = folder.pack(&system("kernel = 'nuttx'\nload_address = 0x4028_0000"));
    assert_eq!(packed.domain("a").entry, 0x4028_0000);
    for keys in ["", "load_address = 0x4000_0000"] {
        let error = folder.check(&system(&format!("kernel = 'nuttx'\n{keys}")));
        let error = error.unwrap_err().to_string();
        assert!(
            error.contains("linked to have code at 0x40280050"),
            "{error}"
        );
        assert!(error.contains("load_address = 0x4028_0000"), "{error}");
    }
    folder.put("nuttx", &nuttx(0x4048_0000));
    assert_eq!(
        folder.pack(&system("kernel = 'nuttx'")).domain("a").entry,
        0x4048_0000
    );
}

#[test]
fn a_boot_loader_that_could_not_run_is_refused_with_the_reason() {
    let folder = folder();
    let u_boot = system("kernel = 'u-boot'\n");
    let paging = "paging = { local = '1MiB', mode = 'hashed' }";
    for (text, reason) in [
        (u_boot.replace("128MiB", "32MiB"), "needs 36MiB of memory"),
        (u_boot.replace("cores = [0]", ""), "a sandbox does not have"),
        (format!("{u_boot}updatable = true"), "`updatable` domain"),
        (format!("{u_boot}role = 'base'"), "the base does not have"),
        (format!("{u_boot}{paging}"), "a paged domain does not have"),
        (
            system("kernel = 'raw.bin'\nboot_loader = 'u-boot'"),
            "can boot only Linux",
        ),
        (
            system("kernel = 'linux'\nboot_loader = 'linux'"),
            "not a boot loader",
        ),
        (
            system("kernel = 'linux'\nboot_loader = 'runtime.elf'"),
            "but the flash is",
        ),
    ] {
        let error = folder.check(&text).expect_err(reason);
        assert!(error.message().contains(reason), "{reason}: {error}");
    }
}
