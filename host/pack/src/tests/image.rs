//! What the hypervisor finds in an image.

use std::fs;

use bartizan_abi::image::{Header, MAX_FOOTPRINT, NO_DOMAIN, Span, TRAILER, fill, flag, role};
use bartizan_abi::machine::RAM;
use bartizan_abi::monitor::{CONFIG, Config, RUNTIME, STAGING};
use zerocopy::FromBytes;

use super::{Folder, INITRAMFS, TestParts, arm64_image};
use crate::units::MIB;

const SYSTEM: &str = "
    board = 'qemu-virt'
    domain.rtos = { kernel = 'raw.bin', memory = '4MiB', cores = [0], devices = ['rtc'] }
    domain.linux = { role = 'base', kernel = 'debian:6.1', memory = '128MiB', cores = [2, 1] }
    monitor.guard = { payload = 'payload.elf', watch = 'linux', core = 3, period = '1.25s' }
";

#[test]
fn the_header_and_trailer_frame_the_whole_image() {
    let image = Folder::new().pack(SYSTEM).image;
    let (header, _) = Header::read_from_prefix(image.bytes()).unwrap();
    assert_eq!(Span::new(header.address, header.size), image.span());
    assert!(image.bytes().ends_with(&TRAILER));
}

#[test]
fn the_same_input_gives_the_same_bytes_from_any_folder() {
    let [first, second] = [(); 2].map(|()| Folder::new().pack(SYSTEM).image);
    assert!(first.bytes() == second.bytes());
}

#[test]
fn each_domain_has_its_own_role_cores_and_devices() {
    let packed = Folder::new().pack(SYSTEM);
    let [rtos, linux, guard] = &packed.system.domains[..] else {
        panic!("there are not three domains");
    };
    assert_eq!(
        [rtos.role, linux.role, guard.role],
        [role::GUEST, role::BASE, role::MONITOR]
    );
    assert_eq!(
        [rtos.watch, linux.watch, guard.watch],
        [NO_DOMAIN, NO_DOMAIN, 1]
    );
    assert_eq!(
        [&*rtos.cores, &*linux.cores, &*guard.cores],
        [&[0][..], &[2, 1], &[3]]
    );
    assert_eq!(
        [rtos.flags, guard.flags],
        [flag::REAL_TIME, flag::READS_MEMORY]
    );
    assert_eq!(linux.flags, flag::OWNS_SMMU_STREAMS);
    assert_eq!(
        [rtos.bus_masters, linux.bus_masters, guard.bus_masters],
        [0, 1, 0]
    );
    assert_eq!(
        [rtos, linux, guard].map(|d| d.emulated.mailbox),
        [0, 0x0A00_0000, 0]
    );

    let devices = |d: &bartizan_abi::image::Domain| d.devices.iter().map(|m| m.host).collect();
    let devices: [Vec<_>; 3] = [rtos, linux, guard].map(devices);
    let rtc = Span::new(0x0901_0000, 0x1000);
    let pci = Span::new(0x1000_0000, 0x3000_0000);
    assert_eq!(devices, [vec![rtc], vec![pci], vec![]]);
    assert_eq!(rtos.interrupts, [1 << 34, 0, 0, 0]);
    assert_eq!(linux.interrupts, [0b1111 << 35, 0, 0, 0]);
    assert_eq!(guard.interrupts, [0; 4]);
}

#[test]
fn a_device_that_another_domain_asks_for_leaves_the_base() {
    let packed = Folder::new().pack(&SYSTEM.replace("'rtc'", "'pci'"));
    let rtos = packed.domain("rtos");
    let linux = packed.domain("linux");
    assert_eq!(
        (rtos.flags, rtos.bus_masters),
        (flag::OWNS_SMMU_STREAMS | flag::REAL_TIME, 1)
    );
    assert_eq!((linux.flags, linux.bus_masters), (0, 0));
    assert!(linux.devices.is_empty() && linux.interrupts == [0; 4]);
}

#[test]
fn on_fault_overrides_what_the_role_implies() {
    let text = SYSTEM.replace("[0],", "[0], on_fault = 'restart',");
    let packed = Folder::new().pack(&text.replace("'base',", "'base', on_fault = 'stop',"));
    let restarts = |name| packed.domain(name).supervision.max_restarts != 0;
    assert!(restarts("rtos") && !restarts("linux"));
}

#[test]
fn the_console_is_served_by_an_idle_core_and_typed_into_the_base() {
    let folder = Folder::new();
    let console = |text: &str| {
        let system = folder.pack(text).system;
        (system.service_core, system.console_input)
    };
    assert_eq!(console(SYSTEM), (2, 1));
    assert_eq!(console(&SYSTEM.replace("[2, 1]", "[2]")), (1, 1));
    assert_eq!(console(&SYSTEM.replace("role = 'base',", "")), (0, 0));
}

#[test]
fn only_the_monitor_is_given_the_identity() {
    let packed = Folder::new().pack(SYSTEM);
    for domain in packed.system.domains.iter() {
        let has_identity = domain.fills.iter().any(|f| f.kind == fill::IDENTITY);
        assert_eq!(has_identity, domain.name() == "guard");
    }
}

#[test]
fn a_monitor_gets_its_runtime_payload_and_configuration() {
    let packed = Folder::new().pack(SYSTEM);
    let guard = packed.domain("guard");
    assert_eq!((guard.entry, guard.argument), (RUNTIME.start, CONFIG.start));
    assert_eq!(packed.read("guard", RUNTIME.start, 7), b"runtime");

    let config = packed.read("guard", CONFIG.start, size_of::<Config>());
    let config = Config::read_from_bytes(&config).unwrap();
    let mut file = packed.read("guard", STAGING.start, config.payload_length as usize);
    let opened = bartizan_loader::open(&mut file, &config.signers, &[0; _]).unwrap();
    assert_eq!(
        (opened.image, opened.claims.version),
        (&super::payload()[..], 1)
    );
    assert_eq!((config.gic_version, config.period_ms), (2, 1250));
    assert_eq!(*config.watched, *packed.domain("linux").ram);
    assert_eq!(config.workspace.end(), RAM + guard.ram[0].host.size);
}

#[test]
fn an_initramfs_is_generated_for_linux_and_nothing_else() {
    let folder = Folder::new();
    folder.put("bare", &arm64_image(0, 0x1000, b"not a kernel"));
    let with = |kernel: &str| {
        let packed = folder.pack(&SYSTEM.replace("'debian:6.1'", kernel));
        let span = packed.image.contents("linux").unwrap().initramfs;
        let bytes = span.map(|span| packed.read("linux", span.start, span.size as usize));
        (packed.asked.concat(), bytes.unwrap_or_default())
    };
    let wanted = r#"["guard"] ["virtio_pci", "virtio_net"]"#;
    assert_eq!(
        with("'debian:6.1'"),
        (format!(r#"Some("6.1") {wanted}"#), INITRAMFS.into())
    );
    assert_eq!(
        with("'linux'"),
        (format!("None {wanted}"), INITRAMFS.into())
    );
    assert_eq!(
        with("'linux', initramfs = 'raw.bin'"),
        (String::new(), super::RAW.into())
    );
    assert_eq!(with("'linux', initramfs = false"), (String::new(), vec![]));
    assert_eq!(with("'bare'"), (String::new(), vec![]));
}

#[test]
fn a_hypervisor_that_does_not_match_is_refused() {
    let system = Folder::new().check(SYSTEM).unwrap();
    let refuses = |alter, reason: &str| {
        let mut parts = TestParts {
            alter,
            ..TestParts::new()
        };
        let error = system.pack(&mut parts).err().expect(reason);
        assert!(error.message().contains(reason), "{error}");
    };
    refuses(|h| h.magic[0] ^= 1, "Bartizan's header");
    refuses(|h| h.version += 1, "version");
    refuses(|h| h.gic_version = 3, "GICv3");
    refuses(|h| h.address += 0x1000, "not linked at");
    refuses(|h| h.footprint = 0, "footprint");
    refuses(|h| h.footprint = MAX_FOOTPRINT + 0x1000, "footprint");
}

#[test]
fn a_part_that_cannot_be_had_is_reported_at_the_line_that_wants_it() {
    let system = Folder::new().check(&SYSTEM.replace("6.1", "2.6")).unwrap();
    let error = system.pack(&mut TestParts::new()).err().unwrap();
    assert_eq!(
        error.message(),
        "cannot get debian:2.6: Debian has no such kernel"
    );
    assert_eq!(error.line(), Some(4));
}

#[test]
fn an_image_never_grows_into_a_domains_memory() {
    let text = "board = 'qemu-virt'\nmemory = '88MiB'
                domain.a = { kernel = 'linux', memory = '64MiB', cores = [0] }";
    let system = Folder::new().check(text).unwrap();
    let mut parts = TestParts::new();
    parts.initramfs = vec![1; 22 * MIB as usize];
    let error = system.pack(&mut parts).err().unwrap();
    assert!(error.message().contains("outgrows"), "{error}");
}

#[test]
fn an_initramfs_whose_programs_cannot_be_listed_is_refused_if_they_are_measured() {
    let own = SYSTEM.replace("'debian:6.1'", "'linux', initramfs = 'raw.bin'");
    let system = Folder::new().check(&(own + "measurement.allow = []"));
    let error = system.unwrap().pack(&mut TestParts::new()).err().unwrap();
    let cause = "the initramfs of `linux`: it is not a `newc` cpio archive";
    assert!(error.message().contains(cause), "{error}");
}

#[test]
fn writing_replaces_a_file_whole_and_leaves_nothing_else() {
    let image = Folder::new().pack(SYSTEM).image;
    let folder = tempfile::tempdir().unwrap();
    let [path, old] = ["image", "old"].map(|name| folder.path().join(name));
    fs::write(&path, "before").unwrap();
    fs::hard_link(&path, &old).unwrap();

    image.write(&path).unwrap();
    assert!(fs::read(&path).unwrap() == image.bytes());
    assert_eq!(
        fs::read(&old).unwrap(),
        b"before",
        "it was overwritten in place"
    );
    assert!(image.write(folder.path()).is_err());
    assert!(image.write(folder.path().join("absent/image")).is_err());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}
