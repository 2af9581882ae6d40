//! What goes where in a domain's RAM each time that it boots.
//!
//! The kernel is at the bottom, or where it is linked. The initramfs and then the device tree
//! take the highest pages that are left.

use bartizan_abi::image::{Fill, Mapping, PAGE, Span};
use dtoolkit::model::DeviceTree;

use crate::elf::Elf;
use crate::error::{Error, Result, error};
use crate::layout::Placement;
use crate::program::Program;
use crate::space::Space;
use crate::system::{Domain, Guest, Initramfs, Kernel, Role, System};
use crate::units::{Addresses, KIB, MIB, Size};
use crate::{cmdline, monitor, page_size, tree};

/// The largest page that a kernel may use. Linux frees its initramfs in whole pages.
const LINUX_PAGE: u64 = 64 * KIB;
/// Loads that are this close become one, with zeros between them.
const LOAD_GAP: u64 = 64 * KIB;
/// Debian's kernel and the generated initramfs take half of this before they have done anything.
const MIN_DEBIAN_MEMORY: u64 = 96 * MIB;
const MIN_SAMPLE_MEMORY: u64 = MIB;

/// Where a packed domain's files are, in its own addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contents {
    /// Its first instruction.
    pub entry: u64,
    /// Its kernel, or a monitor's runtime, including what is only zeroed.
    pub kernel: Span,
    /// Its device tree. A monitor has none.
    pub tree: Option<Span>,
    /// Its initramfs.
    pub initramfs: Option<Span>,
}

/// The state in which a domain starts.
pub(crate) struct Boot {
    pub contents: Contents,
    /// Its `x0`.
    pub argument: u64,
    pub fills: Vec<Fill>,
    pieces: Vec<Piece>,
}

/// Bytes that go into a domain's RAM.
pub(crate) struct Piece {
    /// Guest-physical.
    pub address: u64,
    pub bytes: Vec<u8>,
    /// What they are, for the list of measurements.
    pub label: &'static str,
}

impl Piece {
    const PROGRAM: &str = "kernel";

    /// Whether they belong to its program, which a download replaces.
    pub fn is_program(&self) -> bool {
        self.label == Self::PROGRAM
    }
}

impl Boot {
    pub fn new(contents: Contents, argument: u64, fills: Vec<Fill>) -> Self {
        Self {
            contents,
            argument,
            fills,
            pieces: Vec::new(),
        }
    }

    pub fn load(&mut self, label: &'static str, address: u64, bytes: &[u8]) {
        let bytes = bytes.to_vec();
        self.pieces.push(Piece {
            address,
            bytes,
            label,
        });
    }

    pub fn load_elf(&mut self, label: &'static str, elf: &Elf) {
        for segment in &elf.segments {
            self.load(label, segment.memory.start, &segment.bytes);
        }
    }

    /// The loads as the hypervisor takes them: few, each within one bank of `placement`, and the
    /// program's first.
    pub fn into_loads(mut self, placement: &Placement) -> Vec<Piece> {
        self.pieces.sort_by_key(|piece| piece.address);
        let mut loads: Vec<Piece> = Vec::new();
        for bank in placement.ram.iter().map(Mapping::guest_span) {
            for piece in &self.pieces {
                let Piece {
                    address,
                    ref bytes,
                    label,
                } = *piece;
                let start = bank.start.max(address);
                let end = bank.end().min(address + bytes.len() as u64);
                if start >= end {
                    continue;
                }
                let bytes = &bytes[(start - address) as usize..(end - address) as usize];
                let joins = |last: &&mut Piece| {
                    let near = start <= last.address + last.bytes.len() as u64 + LOAD_GAP;
                    near && last.address >= bank.start && last.label == label
                };
                match loads.last_mut().filter(joins) {
                    Some(last) => {
                        last.bytes.resize((start - last.address) as usize, 0);
                        last.bytes.extend(bytes);
                    }
                    None => loads.push(Piece {
                        address: start,
                        bytes: bytes.to_vec(),
                        label,
                    }),
                }
            }
        }
        loads.sort_by_key(|load| !load.is_program());
        loads
    }
}

/// Finds every problem with the domains' contents that shows before any part is fetched or built.
pub(crate) fn rehearse(system: &System) -> Result<()> {
    cmdline::check(system)?;
    let board_tree = system.own_tree()?;
    for (index, domain) in system.domains.iter().enumerate() {
        let Some(software) = domain.guest() else {
            continue;
        };
        let pages = page_size::foreseen(&software.kernel);
        page_size::check(system.board(), software, pages)?;
        tree::build(system, index, software, None, board_tree.as_ref())?;
        let Kernel::File(kernel) = &software.kernel.value else {
            if domain.memory < MIN_SAMPLE_MEMORY && !domain.is_linux() {
                let (title, least) = (&software.title, Size(MIN_SAMPLE_MEMORY));
                return Err(error!("{title} needs {least} of memory").at(&domain.memory_place));
            }
            if domain.is_linux() && domain.memory < MIN_DEBIAN_MEMORY {
                let error = error!(
                    "Debian's kernel needs {} of memory",
                    Size(MIN_DEBIAN_MEMORY)
                );
                return Err(error.at(&domain.memory_place));
            }
            continue;
        };
        let initramfs = match &software.initramfs {
            Initramfs::File(bytes) => Some(bytes.as_slice()),
            Initramfs::Generated | Initramfs::None => None,
        };
        let boot = guest(
            system,
            index,
            software,
            kernel,
            initramfs,
            board_tree.as_ref(),
        )?;
        crate::image::check_loads(domain, &boot.into_loads(&system.layout.domains[index]))?;

        for watcher in system.monitors() {
            if let Some(settings) = watcher.monitor().filter(|m| m.watch == index) {
                // Only a kernel that the system file names is known yet, and it has no modules.
                monitor::brief(system, watcher, settings, kernel, false)?;
            }
        }
    }
    Ok(())
}

/// Arranges the RAM of the domain at `index`, which is not a monitor.
pub(crate) fn guest(
    system: &System,
    index: usize,
    guest: &Guest,
    kernel: &Program,
    initramfs: Option<&[u8]>,
    board_tree: Option<&DeviceTree>,
) -> Result<Boot> {
    let (domain, placement) = (&system.domains[index], &system.layout.domains[index]);
    page_size::check(system.board(), guest, page_size::of(kernel))?;
    let ram = Space::new(placement.guest_ranges());
    let load_address = guest.load_address.as_ref().map(|address| address.value);
    let elf = kernel.locate(placement.ram[0].guest, load_address);

    // Taken bank by bank, so that the tree and the values filled into it are never split.
    let mut space = Space::new(placement.ram.iter().map(Mapping::guest_span));
    for segment in &elf.segments {
        if !ram.is_free(segment.memory) {
            return Err(outside_ram(domain, guest, &ram, segment.memory));
        }
        space.remove(segment.memory);
    }
    let align = if kernel.is_linux() { LINUX_PAGE } else { PAGE };
    let mut take = |what: &str, bytes: &[u8]| {
        let size = bytes.len() as u64;
        let room = space.take(size.next_multiple_of(align), align, u64::MAX);
        room.map(|room| Span::new(room.start, size)).ok_or_else(|| {
            let (name, size) = (&domain.name, Size(size.next_multiple_of(PAGE)));
            error!("the memory of `{name}` has no room for its {what}, of {size}")
                .at(&domain.memory_place)
        })
    };

    let initramfs_span = initramfs
        .map(|bytes| take("initramfs", bytes))
        .transpose()?;
    let tree = tree::build(system, index, guest, initramfs_span, board_tree)?;
    let tree_span = take("device tree", &tree.bytes)?;

    let contents = Contents {
        entry: elf.entry,
        kernel: elf.extent(),
        tree: Some(tree_span),
        initramfs: initramfs_span,
    };
    let mut boot = Boot::new(contents, tree_span.start, tree.fills_at(tree_span.start));
    boot.load_elf(Piece::PROGRAM, &elf);
    boot.load("device-tree", tree_span.start, &tree.bytes);
    if let Some((span, bytes)) = initramfs_span.zip(initramfs) {
        boot.load("initramfs", span.start, bytes);
    }
    Ok(boot)
}

fn outside_ram(domain: &Domain, guest: &Guest, ram: &Space, segment: Span) -> Error {
    let ranges: Vec<_> = ram.ranges().map(|r| Addresses(r).to_string()).collect();
    let (title, name, needs) = (&guest.title, &domain.name, Addresses(segment));
    let error = error!(
        "{title} needs {needs}, but the memory of `{name}` is {}",
        ranges.join(", ")
    );
    let error = match &guest.load_address {
        Some(address) => error.at(&address.place),
        None => error.at(&guest.kernel.place),
    };
    if ram.is_free(Span::new(segment.start, 1)) {
        error.help("give the domain more memory")
    } else if domain.role == Role::Base {
        error.help("the base sees physical addresses: `address` says where its memory starts")
    } else {
        error.help("link the program to lie within the domain's memory")
    }
}
