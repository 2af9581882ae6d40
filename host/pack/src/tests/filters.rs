//! Devices whose registers the hypervisor filters.

use bartizan_abi::image::Span;

use super::Folder;

fn system(keys: &str) -> String {
    format!(
        "board = 'awkward'\n[domain.linux]\nrole = 'base'\nkernel = 'linux'\n\
         memory = '64MiB'\ncores = [0]\n{keys}"
    )
}

#[test]
fn a_filtered_device_needs_no_acceptance_and_is_never_joined_to_a_mapped_neighbour() {
    let text = system("devices = ['wifi', 'sd']\naccept = { dma = ['sd'], boot_medium = ['sd'] }");
    assert_eq!(Folder::new().check(&text).unwrap().warnings().count(), 0);
    let packed = Folder::new().pack(&text);
    let linux = packed.domain("linux");
    let pages = linux.devices.iter().map(|it| (it.guest, it.host.size));
    assert_eq!(
        Vec::from_iter(pages),
        [(0xFE34_0000, 0x1000), (0xFE34_1000, 0x1000)]
    );
    assert_eq!((linux.filtered, linux.bus_masters), (0b10, 0b1100));
}

#[test]
fn a_needless_acceptance_is_a_warning_that_says_why() {
    let text = system("devices = ['wifi', 'i2c']\naccept.dma = ['wifi', 'i2c', 'sd']");
    let reasons = [
        ("wifi", "the hypervisor filters that device's registers"),
        ("i2c", "that device does not carry the risk"),
        ("sd", "it does not have that device"),
    ];
    assert_eq!(
        Vec::from_iter(Folder::new().check(&text).unwrap().warnings()),
        reasons.map(|(name, why)| format!("`linux` does not need `{name}` in `accept.dma`: {why}"))
    );
}

#[test]
fn only_the_base_can_have_a_filtered_bus_master() {
    let text = "board = 'awkward'
        domain.a = { kernel = 'raw.bin', memory = '1MiB', cores = [0], devices = ['wifi'] }";
    let refusal = Folder::new().check(text).unwrap_err().to_string();
    assert!(refusal.contains("only the base"), "{refusal}");
}

#[test]
fn an_owner_with_ram_beyond_the_devices_reach_has_some_in_the_first_bank() {
    let lowest = |memory| {
        let text = system("devices = ['wifi']").replace("64MiB", memory);
        let system = Folder::new().check(&format!("memory = '8GiB'\n{text}"));
        system.unwrap().layout().domains[0].ram[0].host
    };
    assert_eq!(lowest("2GiB"), Span::new(1 << 30, 2 << 30));
    assert!(lowest("4GiB").end() < 1 << 30);
}
