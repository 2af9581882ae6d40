//! The file that holds a device's keys.
