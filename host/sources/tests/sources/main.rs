//! Each kind of source, as the real tools make it, gives what `sha256sum` gives for the same files.
//! What cannot be listed whole is refused, with its cause.

mod containers;
mod disks;
mod packages;
mod rig;
mod tars;
