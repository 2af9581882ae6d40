//! The tests' system, with one domain of each kind, and its boot image.

use bartizan_abi::image::{
    Channel, Domain, End, Load, MAGIC, PAGE, Span, System, VERSION, flag, role,
};
use bartizan_abi::integrity::{self, Site};
use bartizan_abi::machine::{GIC_CPU, GIC_DISTRIBUTOR, RAM, UART, UART_INTID};
use bartizan_abi::pager::{self, Local, MIN_FRAMES, Primitive};
use bartizan_havc::Name;
use bartizan_havc::class::BUILT_IN;
use bartizan_havc::compile::Policy;
use zerocopy::{FromZeros, IntoBytes};

use crate::config::image::BootImage;
use crate::testing::mapping;

/// The base, on cores 0 and 1. It restarts after a fault.
pub const BASE: usize = 0;
/// The base's monitor, on core 2.
pub const EYES: usize = 1;
/// A sandbox with two virtual cores. It maps its end of channel 0, whose other end is the base's.
pub const SANDBOX: usize = 2;
/// A paged guest on core 3.
pub const PAGED: usize = 3;
pub const CORES: usize = 4;

const MIB: u64 = 1 << 20;
pub const ALL_RAM: Span = Span::new(0, 16 * MIB);
pub const IMAGE: Span = Span::new(MIB, MIB);
/// How much RAM each domain has.
pub const MEMORY: u64 = 256 << 10;
/// What every domain but the monitor finds at the start of its RAM.
pub const PROGRAM: &[u8] = b"program!";

pub const MAILBOX: u64 = 0x0A00_0000;
/// Where the sandbox maps its channel.
pub const CHANNEL: u64 = 0x5000_0000;
pub const CHANNEL_INTID: u32 = 50;

/// The base's code, according to the integrity settings at the start of the monitor's RAM.
pub const CODE: Span = Span::new(RAM + 0x3_0000, 2 * PAGE);
/// The one place in it that may be patched, and the branch that it may hold.
pub const SITE: Site = Site {
    offset: 0x10,
    rule: 0x1400_0008,
};
pub const SETTINGS_SIZE: u64 = (size_of::<integrity::Header>() + size_of::<Site>()) as u64;

/// The type of each label: the hypervisor's, each domain's, and the channel's.
const TYPES: [&str; 6] = [
    "hypervisor_t",
    "base_t",
    "eyes_t",
    "sandbox_t",
    "paged_t",
    "link_t",
];

const RULES: &str = "
allow base_t sandbox_t:core { lend switch reclaim };
allow base_t sandbox_t:domain { status load restart };
allow base_t sandbox_t:domain start;
allow base_t sandbox_t:console use;
allow base_t paged_t:domain status;
allow base_t paged_t:memory map_store;
allow base_t eyes_t:domain notify;
allow base_t hypervisor_t:measurement extend;
allow base_t hypervisor_t:door decide;
allow base_t paged_t:door open;
allow base_t link_t:channel { use ring };
allow sandbox_t link_t:channel use;
allow sandbox_t link_t:channel ring;
allow eyes_t base_t:memory read;
allow eyes_t base_t:memory protect;
allow eyes_t base_t:core inspect;
allow eyes_t base_t:core borrow;
allow eyes_t base_t:console use;
allow eyes_t base_t:domain { status restart };
allow eyes_t base_t:domain message;
allow eyes_t sandbox_t:domain status;
allow eyes_t sandbox_t:domain load;
allow eyes_t sandbox_t:domain restart;
allow eyes_t sandbox_t:console use;
allow eyes_t hypervisor_t:security { load_policy read_audit };
allow eyes_t hypervisor_t:measurement quote;";

/// The table of a policy that has none of the rules which contain one of `denied`.
pub fn policy(denied: &[&str]) -> Vec<u8> {
    compile(denied, &[])
}

/// The table of the whole policy, with a type and a class that shift the numbers of the others.
pub fn renumbered_policy() -> Vec<u8> {
    compile(&[], &["attic"])
}

fn compile(denied: &[&str], unused: &[&str]) -> Vec<u8> {
    for rule in denied {
        assert!(RULES.contains(rule), "{rule}");
    }
    let kept = RULES
        .lines()
        .filter(|line| !denied.iter().any(|rule| line.contains(rule)));
    let mut text = String::from_iter(unused.iter().map(|name| format!("type {name}_t;\n")));
    text.extend(TYPES.map(|name| format!("type {name};\n")));
    let classes = || {
        let own = unused.iter().chain(&["door"]);
        let own = own.map(|&class| (class, &["decide", "open"] as &[_]));
        BUILT_IN.iter().copied().chain(own)
    };
    text.extend(classes().map(|(class, _)| format!("class {class}\n")));
    text.extend(classes().map(|(class, all)| format!("class {class} {{ {} }}\n", all.join(" "))));
    text.extend(kept.map(|line| format!("{line}\n")));
    Policy::compile(&text).unwrap().bytes().to_vec()
}

/// Adds a sandbox or a monitor with no core, like the domain `model` and with its type.
pub fn add_twin(domains: &mut Vec<Domain>, model: usize) {
    let mut twin = domains[model];
    let blank = blank(domains.len(), "twin", &[], twin.loads[0].file);
    twin.name = blank.name;
    twin.cores = blank.cores;
    twin.ram = blank.ram;
    twin.tables = blank.tables;
    twin.downloads.store = Span::new(0, 0);
    domains.push(twin);
}

/// Domain `index` has 2 MiB for its RAM, its tables, and then anything else.
fn start_of(index: usize) -> u64 {
    (4 + 2 * index as u64) * MIB
}

fn blank(index: usize, name: &str, cores: &[u8], file: Span) -> Domain {
    let mut domain = Domain::empty();
    domain.name[..name.len()].copy_from_slice(name.as_bytes());
    cores
        .iter()
        .for_each(|&core| domain.cores.push(core).unwrap());
    domain
        .ram
        .push(mapping(RAM, start_of(index), MEMORY))
        .unwrap();
    domain.tables = Span::new(start_of(index) + MIB / 2, MIB / 4);
    domain.loads.push(Load { guest: RAM, file }).unwrap();
    domain.entry = RAM;
    domain.signal_share = 8;
    domain.emulated.gic_distributor = GIC_DISTRIBUTOR;
    domain.emulated.gic_cpu = GIC_CPU;
    domain.emulated.uart = UART;
    domain.emulated.uart_intid = UART_INTID;
    domain
}

fn domains(program: Span, settings: Span) -> Vec<Domain> {
    let mut base = blank(BASE, "base", &[0, 1], program);
    base.role = role::BASE;
    base.flags = flag::MEASURES;
    base.supervision.max_restarts = u32::MAX;
    base.bus_masters = 0b101;
    base.emulated.mailbox = MAILBOX;
    base.emulated.mailbox_intid = 48;

    let mut eyes = blank(EYES, "eyes", &[2], settings);
    eyes.role = role::MONITOR;
    eyes.flags = flag::READS_MEMORY | flag::READS_REGISTERS | flag::ENFORCES;
    eyes.watch = BASE as u32;
    eyes.relay = BASE as u32;

    let mut sandbox = blank(SANDBOX, "sandbox", &[], program);
    sandbox.flags = flag::ATTACHABLE;
    sandbox.max_cores = 2;
    sandbox.downloads.program_loads = 1;
    sandbox.downloads.store = Span::new(start_of(SANDBOX) + MIB, 2 * PAGE);

    let mut paged = blank(PAGED, "paged", &[3], program);
    paged.paging.local = Local::new(start_of(PAGED) + MIB, MEMORY, MIN_FRAMES * PAGE).whole();
    paged.paging.frames = MIN_FRAMES;
    paged.paging.worker = Span::new(0, PAGE);
    paged.paging.primitive = Primitive::AesGcm as u32;
    paged.paging.policy = pager::Policy::Lru as u32;
    vec![base, eyes, sandbox, paged]
}

/// In words, so that they are aligned.
fn integrity_settings() -> Vec<u64> {
    let header = integrity::Header {
        magic: integrity::MAGIC,
        version: integrity::VERSION,
        sites: 1,
        watched: CODE,
        code_size: CODE.size as u32,
        ..integrity::Header::new_zeroed()
    };
    let bytes = [header.as_bytes(), SITE.as_bytes()].concat();
    Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes))
}

fn channel() -> Channel {
    let end = |domain: usize, guest| End {
        domain: domain as u32,
        intid: CHANNEL_INTID,
        guest,
    };
    Channel {
        memory: Span::new(3 * MIB + MIB / 2, 4 * PAGE),
        ends: [end(BASE, 0), end(SANDBOX, CHANNEL)],
        ..Channel::new_zeroed()
    }
}

pub fn boot_image(denied: &[&str], change: impl FnOnce(&mut Vec<Domain>)) -> BootImage {
    // Words, so that each file is aligned.
    let mut packed = Vec::<u64>::new();
    let mut add = |bytes: &[u8]| {
        let start = packed.as_bytes().len();
        packed.resize(packed.len() + bytes.len().div_ceil(8), 0);
        packed.as_mut_bytes()[start..][..bytes.len()].copy_from_slice(bytes);
        Span::new(start as u64, bytes.len() as u64)
    };
    let settings = integrity_settings();
    let mut domains = domains(add(PROGRAM), add(settings.as_bytes()));
    let settings = integrity::Settings::parse(settings.as_bytes()).unwrap();
    domains[EYES].protection = settings.protection(domains[EYES].loads[0]);
    change(&mut domains);

    let system = Box::leak(Box::new(System::new_zeroed()));
    system.magic = MAGIC;
    system.version = VERSION;
    system.cores = CORES as u32;
    system.service_core = 2;
    system.channels.push(channel()).unwrap();
    system.measure.memory = Span::new(3 * MIB, 2 * PAGE);
    let settings = &mut system.policy;
    settings.table = add(&policy(denied));
    settings.memory = Span::new(2 * MIB, MIB);
    settings.cache_entries = 32;
    settings.quarantine = 1 << SANDBOX;
    settings.channels[0] = 5;
    for (label, name) in TYPES.into_iter().enumerate() {
        settings.types[label] = Name::new(name).unwrap().0;
    }
    for (index, domain) in domains.into_iter().enumerate() {
        let model = match domain.role {
            _ if index <= PAGED => index,
            role::MONITOR => EYES,
            _ => SANDBOX,
        };
        settings.domains[index] = model as u8 + 1;
        system.domains.push(domain).unwrap();
    }
    BootImage {
        system,
        start: IMAGE.start,
        code: &[],
        footprint: 0,
        packed: packed.leak().as_bytes(),
    }
}
