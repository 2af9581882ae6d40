//! The digest itself: one pass over a module's code and one over its constants.
//!
//! Every byte of both regions is digested, or is checked here, or is a patch site that the caller
//! judges. The exceptions are addresses of freed memory, and table entries for freed code.

use core::ops::Range;

use bartizan_abi::image::{PAGE, Span};
use bartizan_abi::integrity::{NOP, Site};
use sha2::{Digest as _, Sha256};
use zerocopy::IntoBytes;

use crate::catalogue::{CONSTANTS, Digest, Exception, Field, Kind, Record};
use crate::instruction::{self, Immediate, STUB_SIZE, Stub};
use crate::place::{Place, Region};
use crate::reader::{Loaded, Reader};

/// The bytes that are read at once.
const CHUNK: u32 = 1024;

/// Contents with their addresses taken out, and the places that those led to.
#[derive(Default)]
struct Hash {
    contents: Sha256,
    references: Sha256,
}

impl Hash {
    fn refer(&mut self, offset: u32, place: Place) {
        self.references.update(offset.as_bytes());
        self.references.update(place.as_bytes());
    }

    fn finish(mut self) -> Digest {
        self.contents.update(self.references.finalize());
        let mut digest = [0; _];
        digest.copy_from_slice(&self.contents.finalize()[..size_of::<Digest>()]);
        digest
    }
}

/// The words of code that the pass has yet to come to, and must leave out.
struct Ahead<'a> {
    sites: &'a [Site],
    /// The offset and size of each alternative.
    alternatives: &'a [[u32; 2]],
}

/// Digests one loaded module by one record.
pub struct Digester<'a, L>(Reader<'a, L>);

impl<'a, L: Loaded> Digester<'a, L> {
    /// Only [`Self::matches`] reads the record's digests.
    pub fn new(loaded: &'a L, record: Record<'a>) -> Self {
        Self(Reader::new(loaded, record))
    }

    /// Whether the module is what the record describes. See [`Self::digest`].
    pub fn matches(&self, sites: &[Site], scratch: &mut [[u32; 2]]) -> bool {
        let Self(reader) = self;
        self.digest(sites, scratch) == Some(reader.record.entry.digest)
            && reader.record.originals.iter().all(|original| {
                let mut all = reader.alternatives();
                all.all(|it| it.capability != original.capability || reader.is_applied(it))
                    || self.original(original.capability) == Some(original.digest)
            })
    }

    /// The capability of each alternative.
    pub fn capabilities(&self) -> impl Iterator<Item = u32> {
        self.0.alternatives().map(|it| it.capability)
    }

    /// The digest of what the alternatives for `capability` hold.
    pub fn original(&self, capability: u32) -> Option<Digest> {
        let mut hash = Hash::default();
        let alternatives = self.0.alternatives();
        let alternatives = alternatives.filter(|it| it.capability == capability);
        for offset in alternatives.flat_map(|it| it.words()) {
            let word = self.instruction(offset, self.0.get(offset)?, &mut hash);
            hash.contents.update(word.as_bytes());
        }
        Some(hash.finish())
    }

    /// The module's digest, or `None` if it cannot be what the record describes.
    ///
    /// `sites` are its jump labels and tracers' words, in rising order. Their offsets and rules are
    /// digested. What they hold is not, and is for the caller to judge. `scratch` needs room for
    /// the record's [alternatives](Record::alternatives).
    pub fn digest(&self, sites: &[Site], scratch: &mut [[u32; 2]]) -> Option<Digest> {
        let Self(reader) = self;
        let mut hash = Hash::default();
        let mut count = 0;
        for alternative in reader.alternatives() {
            *scratch.get_mut(count)? = [alternative.site, alternative.size];
            hash.contents.update(alternative.as_bytes());
            count += 1;
        }
        let alternatives = &mut scratch[..count];
        alternatives.sort_unstable();
        hash.contents.update(sites.as_bytes());
        // These end the digest, and so mark off the tables whose lengths the record does not fix.
        let lengths = [count, sites.len()].map(|length| length as u64);

        let ahead = &mut Ahead {
            sites,
            alternatives,
        };
        let entry = reader.record.entry;
        let mut exceptions = reader.record.exceptions.iter().copied().peekable();
        for (start, size) in [(0, entry.code_size), (CONSTANTS, entry.constants_size)] {
            let end = start.checked_add(size)?;
            let mut done = start;
            while let Some(exception) = exceptions.next_if(|it| it.offset < end) {
                self.plain(done..exception.offset, true, ahead, &mut hash)?;
                self.exception(exception, ahead, &mut hash)?;
                done = exception.end();
            }
            self.plain(done..end, true, ahead, &mut hash)?;
        }
        hash.contents.update(lengths.as_bytes());

        let size_of = |region| u32::try_from(reader.region(region).size).ok();
        self.stubs(entry.code_size..size_of(Region::Code)?)?;
        let end = CONSTANTS.checked_add(size_of(Region::Constants)?)?;
        let rest = CONSTANTS + entry.constants_size..end;
        self.chunks(rest, |_, bytes| {
            bytes.iter().all(|&it| it == 0).then_some(())
        })?;
        Some(hash.finish())
    }

    /// Reads `range` in pieces that no aligned unit straddles.
    fn chunks(
        &self,
        range: Range<u32>,
        mut visit: impl FnMut(u32, &mut [u8]) -> Option<()>,
    ) -> Option<()> {
        let mut buffer = [0; CHUNK as usize];
        let mut start = range.start;
        while start < range.end {
            let size = (CHUNK - start % CHUNK).min(range.end - start);
            let bytes = &mut buffer[..size as usize];
            self.0.loaded.read(start, bytes)?;
            visit(start, bytes)?;
            start += size;
        }
        Some(())
    }

    /// Digests `range`. If it `may_refer`, whatever has the form of a reference is taken for one.
    fn plain(
        &self,
        range: Range<u32>,
        may_refer: bool,
        ahead: &mut Ahead,
        hash: &mut Hash,
    ) -> Option<()> {
        self.chunks(range, |start, bytes| {
            if start < CONSTANTS {
                for (offset, bytes) in (start..).step_by(4).zip(bytes.as_chunks_mut().0) {
                    let word = match ahead.unpatched(offset, u32::from_le_bytes(*bytes)) {
                        word if may_refer => self.instruction(offset, word, hash),
                        word => word,
                    };
                    *bytes = word.to_le_bytes();
                }
            } else if may_refer {
                let first = start.next_multiple_of(8);
                let units = bytes.get_mut((first - start) as usize..);
                let units = units.unwrap_or_default().as_chunks_mut().0;
                for (offset, bytes) in (first..).step_by(8).zip(units) {
                    let value = u64::from_le_bytes(*bytes);
                    if instruction::may_be_pointer(value)
                        && let Some(place) = self.0.place_of(value)
                    {
                        hash.refer(offset, place);
                        *bytes = [0; 8];
                    }
                }
            }
            hash.contents.update(bytes);
            Some(())
        })
    }

    /// `word` without its address, whose place is digested. One that leads to no place stays whole.
    fn instruction(&self, offset: u32, word: u32, hash: &mut Hash) -> u32 {
        let Some(reference) = self.0.reference(offset, word) else {
            return word;
        };
        self.0.place_of(reference.address).map_or(word, |place| {
            hash.refer(offset, place);
            reference.word
        })
    }

    fn exception(&self, exception: Exception, ahead: &mut Ahead, hash: &mut Hash) -> Option<()> {
        let Self(reader) = self;
        let range = exception.offset..exception.end();
        match exception.kind()? {
            Kind::Literal => self.plain(range, false, ahead, hash),
            Kind::Stubs => self.stubs(range),
            Kind::Relative => range.step_by(4).try_for_each(|offset| {
                let address = reader.relative(offset, reader.get(offset)?);
                hash.refer(offset, reader.place_of(address)?);
                Some(())
            }),
            Kind::Alternatives => Some(()),
            Kind::ShortFixups => self.fixups(range, 8, hash),
            Kind::Fixups => self.fixups(range, 12, hash),
            Kind::Field(field) => {
                let place = *reader.record.places.get(exception.operand() as usize)?;
                let rest = self.field(exception.offset, field, place)?;
                hash.contents.update(rest.as_bytes());
                Some(())
            }
        }
    }

    /// Checks that `range` holds only zeros and stubs. Each stub is followed from where it is used.
    fn stubs(&self, range: Range<u32>) -> Option<()> {
        let mut next = range.start;
        let end = range.end;
        self.chunks(range, |start, bytes| {
            for (offset, word) in (start..).step_by(4).zip(bytes.as_chunks().0) {
                if offset >= next && *word != [0; 4] {
                    Stub::decode(self.0.address(offset), self.0.get(offset)?)?;
                    next = offset.checked_add(STUB_SIZE).filter(|&next| next <= end)?;
                }
            }
            Some(())
        })
    }

    /// Linux sorts this table by address, so only the entries for code that stays keep their order.
    fn fixups(&self, range: Range<u32>, stride: u32, hash: &mut Hash) -> Option<()> {
        let Self(reader) = self;
        for offset in range.step_by(stride as usize) {
            let [site, fixup] = reader.get(offset)?;
            if let Some(site) = reader.in_code(reader.relative(offset, site)) {
                let action: u32 = if stride > 8 {
                    reader.get(offset + 8)?
                } else {
                    0
                };
                hash.refer(site, reader.place_of(reader.relative(offset + 4, fixup))?);
                hash.contents.update(action.as_bytes());
            }
        }
        Some(())
    }

    /// Checks that the `field` at `offset` leads to `place`, and returns the rest of its word.
    fn field(&self, offset: u32, field: Field, place: Place) -> Option<u32> {
        let Self(reader) = self;
        let word: u32 = reader.get(offset)?;
        // Each field holds only these bits of the address.
        let (rest, address, bits) = match field {
            Field::Pointer => (0, reader.get(offset)?, u64::MAX),
            Field::Relative => (0, reader.relative(offset, word as i32), u64::MAX),
            Field::Branch => {
                (reader.reference(offset, word)).map(|it| (it.word, it.address, !0))?
            }
            Field::Page => {
                (reader.reference(offset, word)).map(|it| (it.word, it.address, !(PAGE - 1)))?
            }
            Field::Low12(shift) => {
                let mask = Immediate::LOW12.mask();
                let low = u64::from((word & mask) >> mask.trailing_zeros()) << shift;
                (word & !mask, low, (PAGE - 1) >> shift << shift)
            }
        };
        let is_right = if place.region == Region::Freed as u32 {
            // All that is still known is that the memory was no part of the Image.
            !reader.loaded.kernel().contains(Span::new(address, 1))
        } else {
            address == reader.address_of(place)? & bits
        };
        is_right.then_some(rest)
    }
}

impl Ahead<'_> {
    /// `word` as its file has it, or 0 if that cannot be told from it. Offsets must rise.
    fn unpatched(&mut self, offset: u32, word: u32) -> u32 {
        while let [site, rest @ ..] = self.sites
            && site.offset < offset
        {
            self.sites = rest;
        }
        while let [[site, size], rest @ ..] = self.alternatives
            && site + size <= offset
        {
            self.alternatives = rest;
        }
        match (self.sites.first(), self.alternatives.first()) {
            (Some(site), _) if site.offset == offset => 0,
            (_, Some(&[site, _])) if site <= offset => 0,
            (Some(site), _)
                if (word, site.offset, site.rule)
                    == (instruction::SAVE_LINK, offset + 4, Site::TRACER_CALL) =>
            {
                NOP
            }
            _ => {
                let mut pairs = instruction::SHADOW_STACK.iter();
                pairs.find(|it| it.1 == word).map_or(word, |it| it.0)
            }
        }
    }
}
