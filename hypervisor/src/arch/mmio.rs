//! Device registers.

use bartizan_abi::image::{PAGE, Span};

/// The registers of one device that the hypervisor drives.
#[derive(Clone, Copy)]
pub struct Device {
    base: usize,
    size: usize,
}

impl Device {
    /// The `size` bytes at `base`.
    ///
    /// # Safety
    /// They must be a device's registers, or else memory that holds no Rust object.
    pub const unsafe fn at(base: usize, size: usize) -> Self {
        Self { base, size }
    }

    /// The pages that it occupies.
    pub const fn pages(self) -> Span {
        let start = self.base as u64 / PAGE * PAGE;
        Span::new(
            start,
            ((self.base + self.size) as u64).next_multiple_of(PAGE) - start,
        )
    }

    /// The registers from `offset` on.
    #[inline(always)]
    pub const fn from(self, offset: usize) -> Self {
        assert!(offset <= self.size);
        Self {
            base: self.base + offset,
            size: self.size - offset,
        }
    }

    /// Reads a 32-bit register.
    #[inline(always)]
    pub fn read(self, offset: usize) -> u32 {
        // SAFETY: aligned and inside the device.
        unsafe { self.register::<u32>(offset).read_volatile() }
    }

    /// Writes a 32-bit register.
    #[inline(always)]
    pub fn write(self, offset: usize, value: u32) {
        self.write_sized(offset, value);
    }

    /// Writes a register of the width of `T`.
    #[inline(always)]
    pub fn write_sized<T: Into<u64>>(self, offset: usize, value: T) {
        // SAFETY: aligned and inside the device.
        unsafe { self.register::<T>(offset).write_volatile(value) }
    }

    #[inline(always)]
    fn register<T>(self, offset: usize) -> *mut T {
        assert!(offset < self.size / size_of::<T>() * size_of::<T>());
        let register = (self.base + offset) as *mut T;
        assert!(register.is_aligned());
        register
    }
}

/// Declares a board's memory map: a constant [`Device`] for each `NAME: base, size;`.
///
/// Writing an entry is the promise that [`Device::at`] asks for.
#[macro_export]
macro_rules! devices {
    ($($name:ident: $base:expr, $size:expr;)*) => {$(
        #[allow(unsafe_code)]
        // SAFETY: the board's memory map has a device here.
        const $name: $crate::arch::mmio::Device = unsafe { $crate::arch::mmio::Device::at($base, $size) };
    )*};
}
