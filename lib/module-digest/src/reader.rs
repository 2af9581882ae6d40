//! Reads a loaded module, and works out where its instructions lead.

use core::ops::Range;

use bartizan_abi::image::Span;
use zerocopy::{FromBytes, IntoBytes};

use crate::catalogue::{CONSTANTS, Kind, Record};
use crate::instruction::{self, Immediate, Stub};
use crate::place::{KERNEL, Layout, Place, Region};

/// A module in memory, and what it can refer to.
pub trait Loaded {
    /// Where it is.
    fn layout(&self) -> &Layout;

    /// Where the other modules are. It may be among them.
    fn others(&self) -> impl Iterator<Item = &Layout>;

    /// The Image, from its watched range on.
    fn kernel(&self) -> Span;

    /// Fills `bytes` from this offset in its code or [constants](CONSTANTS), if they lie there.
    fn read(&self, offset: u32, bytes: &mut [u8]) -> Option<()>;
}

/// An instruction that leads out of a module's code, or gives a page.
#[derive(Clone, Copy)]
pub struct Reference {
    /// As its file has it, with no distance.
    pub word: u32,
    pub address: u64,
}

/// A loaded module, on the assumption that it is what a record describes.
pub struct Reader<'a, L> {
    pub loaded: &'a L,
    pub record: Record<'a>,
    /// The room for stubs that lies among the file's code: the table's, and the tracers'.
    stubs: [Range<u32>; 2],
}

impl<'a, L: Loaded> Reader<'a, L> {
    pub fn new(loaded: &'a L, record: Record<'a>) -> Self {
        let exceptions = record.exceptions.iter();
        let mut stubs = exceptions.filter(|it| it.kind() == Some(Kind::Stubs));
        let stubs = [(); 2].map(|()| stubs.next().map_or(0..0, |it| it.offset..it.end()));
        Self {
            loaded,
            record,
            stubs,
        }
    }

    pub fn get<T: FromBytes + IntoBytes>(&self, offset: u32) -> Option<T> {
        let mut value = T::new_zeroed();
        self.loaded.read(offset, value.as_mut_bytes())?;
        Some(value)
    }

    pub fn region(&self, region: Region) -> Span {
        self.loaded.layout().regions[region as usize]
    }

    pub fn address(&self, offset: u32) -> u64 {
        let region = match offset {
            ..CONSTANTS => Region::Code,
            _ => Region::Constants,
        };
        (self.region(region).start).wrapping_add((offset % CONSTANTS).into())
    }

    /// Where the word at `offset` leads, if it holds this distance.
    pub fn relative(&self, offset: u32, distance: i32) -> u64 {
        self.address(offset).wrapping_add_signed(distance.into())
    }

    /// The offset of `address`, if that is in the module's code or its stubs.
    pub fn in_code(&self, address: u64) -> Option<u32> {
        let code = self.region(Region::Code);
        let offset = address.wrapping_sub(code.start);
        (offset < code.size.min(CONSTANTS.into())).then_some(offset as u32)
    }

    fn is_stub(&self, offset: u32) -> bool {
        offset >= self.record.entry.code_size || self.stubs.iter().any(|it| it.contains(&offset))
    }

    pub fn place_of(&self, address: u64) -> Option<Place> {
        let kernel = self.loaded.kernel();
        let offset = address.wrapping_sub(kernel.start);
        if offset < kernel.size {
            return Some(Place {
                owner: KERNEL,
                region: Region::Code as u32,
                offset: offset as i32,
            });
        }
        let own = self.loaded.layout().place_of(address);
        own.or_else(|| self.loaded.others().find_map(|it| it.place_of(address)))
    }

    pub fn address_of(&self, place: Place) -> Option<u64> {
        if place.owner == KERNEL {
            return Some((self.loaded.kernel().start).wrapping_add_signed(place.offset.into()));
        }
        let own = self.loaded.layout().address_of(place);
        own.or_else(|| self.loaded.others().find_map(|it| it.address_of(place)))
    }

    /// Where `word`, at `offset`, leads after any stub. A branch within the file's own code is the
    /// same in every load, and is no reference.
    pub fn reference(&self, offset: u32, word: u32) -> Option<Reference> {
        let at = self.address(offset);
        if let Some(address) = instruction::page_target(at, word) {
            let word = instruction::bare_adrp(word);
            return Some(Reference { word, address });
        }
        let address = instruction::branch_target(at, word)?;
        let word = word & !Immediate::BRANCH.mask();
        let Some(within) = self.in_code(address) else {
            return Some(Reference { word, address });
        };
        self.is_stub(within).then_some(())?;
        match Stub::decode(address, self.get(within)?)? {
            Stub::Branch(address) => Some(Reference { word, address }),
            // Linux reaches a veneer by a plain branch, since a call would lose the link register.
            Stub::Page { adrp, page, back } => (back == at.wrapping_add(4) && word >> 31 == 0)
                .then_some(Reference {
                    word: adrp,
                    address: page,
                }),
        }
    }
}
