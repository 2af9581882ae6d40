//! Stopping the devices on a PCI host bridge, before their owner's RAM is reused. It assumes that the
//! owner's cores have left, so that nothing starts them again.

use crate::arch::mmio::MmioDevice;

const FUNCTION_SIZE: usize = 1 << 12;
const VENDOR: usize = 0x00;
const COMMAND: usize = 0x04;
const ABSENT: u16 = 0xFFFF;
/// A command with decoding and bus mastering off.
const ONLY_DISABLE_INTERRUPT: u16 = 1 << 10;

/// A host bridge's memory-mapped configuration space.
pub struct PciHost(pub MmioDevice);

impl PciHost {
    /// Stops every function's DMA and interrupts, calling `pause` after each.
    pub fn silence(&self, mut pause: impl FnMut()) {
        for offset in (0..self.0.pages().size as usize).step_by(FUNCTION_SIZE) {
            let function = self.0.from(offset);
            if function.read(VENDOR) as u16 != ABSENT {
                function.write_sized(COMMAND, ONLY_DISABLE_INTERRUPT);
                // A completion cannot overtake the writes that the function has already sent.
                function.read(COMMAND);
            }
            pause();
        }
    }
}
