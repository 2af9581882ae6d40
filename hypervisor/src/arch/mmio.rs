//! Devices' memory-mapped registers.
//!
//! An [`MmioDevice`] reads and writes only inside its own block, and is only ever cut from an
//! [`IoWindow`]. So a board makes one `unsafe` promise for each window, and the compiler checks its
//! devices against that. No access has a barrier: a driver adds those that it needs.

use bartizan_abi::image::{PAGE, Span};

/// A part of a board's memory map that has nothing but devices.
#[derive(Clone, Copy)]
pub struct IoWindow(Span);

impl IoWindow {
    /// The addresses from `start` up to `end`.
    ///
    /// # Safety
    /// The board must have no RAM there, or only RAM that no boot image or system is ever put in.
    pub const unsafe fn new(start: u64, end: u64) -> Self {
        Self(Span::new(start, end - start))
    }

    /// The device that has the `size` bytes at `base`. In a constant, one that reaches outside the
    /// window does not compile.
    pub const fn device(self, base: usize, size: usize) -> MmioDevice {
        assert!(self.0.contains(Span::new(base as u64, size as u64)));
        MmioDevice { base, size }
    }
}

/// The registers of one device that the hypervisor drives.
#[derive(Clone, Copy)]
pub struct MmioDevice {
    base: usize,
    size: usize,
}

impl MmioDevice {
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
