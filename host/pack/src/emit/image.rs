//! A finished boot image, with what its user needs to know beside the bytes.

use std::collections::BTreeMap;
use std::path::Path;

use bartizan_abi::image::Span;
use bartizan_attestation::Reference;

use super::boot::Contents;
use crate::error::{Result, error};

/// A boot image.
pub struct Image {
    pub(super) address: u64,
    pub(super) bytes: Vec<u8>,
    /// By the domain's name.
    pub(super) contents: BTreeMap<String, Contents>,
    pub(super) board_tree: Option<Vec<u8>>,
    pub(super) reference: Option<Reference>,
    pub(super) qemu_arguments: &'static [String],
}

impl Image {
    /// The file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Where it is in physical memory.
    pub fn span(&self) -> Span {
        Span::new(self.address, self.bytes.len() as u64)
    }

    /// Where the files of the domain called `name` go.
    pub fn contents(&self, name: &str) -> Option<&Contents> {
        self.contents.get(name)
    }

    /// The device tree for the boot loader to pass, if it has none of its own.
    pub fn board_tree(&self) -> Option<&[u8]> {
        self.board_tree.as_deref()
    }

    /// Its reference values: what a device that boots it will list, if it measures anything.
    pub fn reference(&self) -> Option<&Reference> {
        self.reference.as_ref()
    }

    /// What its kernels need of QEMU, after [the system's
    /// arguments](crate::System::qemu_arguments).
    pub fn qemu_arguments(&self) -> &[String] {
        self.qemu_arguments
    }

    /// Writes the file. Whatever happens, `path` holds what it held before or the whole image.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        bartizan_files::replace(path, &self.bytes, bartizan_files::SHARED)
            .map_err(|cause| error!("cannot write {}: {cause}", path.display()))
    }
}
