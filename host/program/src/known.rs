//! Recognises two common programs that a loader cannot take at their word.

use bartizan_abi::image::Span;
use memchr::memmem;

use crate::error::{Result, error};
use crate::program::Program;

/// What NuttX writes in its `Image` header on every board, wherever it is linked.
const NUTTX_TEXT_OFFSET: u64 = 0x48_0000;
/// `add x13, x18, #0x16`, which spells "MZ".
const NUTTX_FIRST_INSTRUCTION: u32 = 0x9100_5A4D;
/// `ldr x25, LABEL`, and the bits of it that are not the label.
const LDR_X25_LITERAL: (u32, u32) = (0x5800_0019, 0xFF00_001F);
/// NuttX has loaded `x25` within this many instructions, counting its header.
const NUTTX_START_UP: usize = 128;

impl Program {
    /// Whether it is U-Boot for QEMU's `virt`, as the built-in environment says.
    pub fn is_u_boot_for_virt(&self) -> bool {
        let says_so = |bytes: &[u8]| memmem::find(bytes, b"\0board=qemu-arm\0").is_some();
        match self {
            Self::Elf(elf) => elf.segments.iter().any(|segment| says_so(&segment.bytes)),
            Self::Raw(bytes) => says_so(bytes),
            Self::Image { .. } => false,
        }
    }

    /// Refuses NuttX's `nuttx.bin` unless it is [located](Self::locate) where it is linked. Anywhere
    /// else it jumps into zeros before it has a console. The caller says how to choose an address.
    pub fn check_address(&self, ram: u64, load_address: Option<u64>) -> Result<()> {
        let Self::Image {
            bytes,
            text_offset: NUTTX_TEXT_OFFSET,
            linux: false,
            ..
        } = self
        else {
            return Ok(());
        };
        if !bytes.starts_with(&NUTTX_FIRST_INSTRUCTION.to_le_bytes()) {
            return Ok(());
        }
        let start = self.locate(ram, load_address).entry;
        let file = Span::new(start, bytes.len() as u64);
        match nuttx_c_entry(bytes) {
            Some(entry) if file.contains(Span::new(entry, 4)) => Ok(()),
            Some(entry) => Err(error!(
                "it is NuttX, linked to have code at {entry:#x}, and would be loaded at {start:#x}"
            )),
            None if load_address.is_some() => Ok(()),
            None => Err(error!(
                "it is NuttX, whose Image header does not say where it is linked"
            )),
        }
    }
}

/// The address of NuttX's first C function, which its `arm64_head.S` loads into `x25`.
fn nuttx_c_entry(image: &[u8]) -> Option<u64> {
    let (opcode, mask) = LDR_X25_LITERAL;
    let words = image.as_chunks().0.iter().take(NUTTX_START_UP);
    let mut words = words.map(|word| u32::from_le_bytes(*word)).enumerate();
    let (index, load) = words.find(|(_, word)| word & mask == opcode)?;
    let distance = (load << 8).cast_signed() >> 13;
    let literal = 4 * index.checked_add_signed(distance as isize)?;
    Some(u64::from_le_bytes(*image.get(literal..)?.first_chunk()?))
}
