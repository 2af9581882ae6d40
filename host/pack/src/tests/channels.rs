//! Where channels lie, and how their ends find them.

use bartizan_abi::image::{PAGE, Span};

use super::layout::assert_isolated;
use super::trees::Tree;
use super::{Folder, Packed};
use crate::units::{GIB, KIB, MIB};

const SYSTEM: &str = "
    board = 'qemu-virt'
    [domain]
    linux = { role = 'base', kernel = 'linux', memory = '64MiB', cores = [0, 1] }
    rtos = { kernel = 'raw.bin', memory = '1MiB', cores = [2] }
    app = { kernel = 'raw.bin', memory = '1MiB' }
    [channel]
    jobs = { between = ['linux', 'app'] }
    feed = { between = ['app', 'rtos'], size = '16MiB' }
";

#[test]
fn linux_gets_a_port_and_any_other_end_a_node() {
    let packed = Folder::new().pack(SYSTEM);
    let [jobs, feed] = packed.system.channels[..] else {
        panic!("{:x?}", packed.system.channels);
    };
    assert_eq!((jobs.name(), jobs.half(0).size), ("jobs", PAGE + 16 * KIB));
    assert_eq!(
        jobs.ends.map(|end| (end.domain, end.guest)),
        [(0, 0), (2, 2 * GIB)]
    );
    assert!(!Tree::of(&packed, "linux").has("/channel"));

    let rtos = Tree::of(&packed, "rtos");
    let node = "/channel@84000000";
    assert!(!rtos.has("/channel@80000000"));
    let own = feed.ends[1].guest as u32;
    let half = 0x100_1000;
    assert_eq!(
        rtos.cells(node, "reg"),
        [0, own, 0, half, 0, own + half, 0, half]
    );
    assert_eq!(
        rtos.cells(node, "interrupts"),
        [0, feed.ends[1].intid - 32, 1]
    );
    assert_eq!(rtos.cells(node, "bartizan,index"), [1]);
    assert_eq!(rtos.bytes(node, "label"), b"feed\0");
}

#[test]
fn an_end_that_maps_a_channel_gets_tables_for_it() {
    let packed = Folder::new().pack(SYSTEM);
    let [jobs, feed] = [0, 1].map(|index| packed.system.channels[index].table_bytes());
    for (name, more) in [("linux", 0), ("rtos", feed), ("app", jobs + feed)] {
        let domain = packed.domain(name);
        assert_eq!(domain.tables.size, domain.table_bytes(None) + more);
    }
}

#[test]
fn sixteen_channels_stay_clear_of_ram_devices_and_each_other_and_no_more_fit() {
    let folder = Folder::new();
    let with_channels = |memory: u64, count: usize| {
        let mut text = format!(
            "board = 'awkward'\nmemory = '4GiB'
             domain.base = {{ role = 'base', kernel = 'raw.bin', memory = {memory}, cores = [0], \
                 address = 0x4000_0000, devices = ['spi'] }}
             domain.app = {{ kernel = 'raw.bin', memory = '1100MiB' }}\n"
        );
        text.extend((0..count).map(|n| format!("channel.c{n}.between = ['base', 'app']\n")));
        folder.check(&text)
    };
    for memory in [MIB, GIB + MIB] {
        let system = with_channels(memory, 16).unwrap();
        assert_isolated(&system);
        let packed = Packed::new(&system);
        for (index, domain) in packed.system.domains.iter().enumerate() {
            let mappings = domain.ram.iter().chain(domain.devices.iter());
            let mut taken: Vec<_> = mappings.map(|mapping| mapping.guest_span()).collect();
            let mut intids = vec![domain.emulated.uart_intid, domain.emulated.mailbox_intid];
            for channel in packed.system.channels.iter() {
                let end = channel.ends[index];
                let span = Span::new(end.guest, channel.memory.size);
                assert!(!taken.iter().any(|other| other.overlaps(span)), "{system}");
                assert!(end.guest / GIB != domain.emulated.uart / GIB, "{system}");
                assert!(!intids.contains(&end.intid), "{system}");
                taken.push(span);
                intids.push(end.intid);
            }
        }
    }
    let error = with_channels(MIB, 17).unwrap_err();
    assert!(error.message().contains("at most 16 channels"), "{error}");
}

#[test]
fn the_summary_says_how_each_end_reaches_a_channel() {
    let summary = Folder::new().check(SYSTEM).unwrap().to_string();
    for line in [
        "domain app (sandbox)",
        "up to 1, lent by linux",
        "16KiB each way",
        "linux, through the port channel.jobs",
        "app, at 0x80000000, with doorbell 64",
    ] {
        assert!(summary.contains(line), "{summary}");
    }
}
