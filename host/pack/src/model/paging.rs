//! The settings of a paged domain.

use bartizan_abi::image::Span;
use bartizan_abi::pager::{Local, Policy, Primitive};

use crate::source::{Located, Place};

/// What a system file calls each primitive.
pub(crate) const PRIMITIVES: [(&str, Primitive); 5] = [
    ("sha-256", Primitive::Sha256),
    ("poly1305", Primitive::Poly1305),
    ("blake2b", Primitive::Blake2b),
    ("aes-gcm", Primitive::AesGcm),
    ("chacha20-poly1305", Primitive::ChaCha20Poly1305),
];

/// What a system file calls each policy.
pub(crate) const POLICIES: [(&str, Policy); 2] = [
    ("scan-resistant", Policy::ScanResistant),
    ("lru", Policy::Lru),
];

/// A domain's `paging`.
pub struct Paging {
    /// The size of its pool, pinned pages included.
    pub local: u64,
    /// What protects its pages in the store.
    pub primitive: Primitive,
    /// Which page is evicted.
    pub policy: Policy,
    /// Whether its worker uses the CPU's AES and SHA-2 instructions.
    pub crypto_extension: bool,
    /// Whether the base can read and write its store.
    pub expose_store: bool,
    pub(crate) pins: Vec<Located<Pin>>,
    pub(crate) local_place: Place,
}

/// Something that stays resident.
pub(crate) enum Pin {
    Section(String),
    Range(Span),
}

impl Paging {
    /// The parts of its local memory, if that starts at `start` and the domain has `memory` bytes.
    pub(crate) fn parts(&self, memory: u64, start: u64) -> Local {
        Local::new(start, memory, self.local)
    }
}
