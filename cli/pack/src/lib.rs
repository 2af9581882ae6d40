//! Turns a system file into a boot image.
