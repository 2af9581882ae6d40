//! A channel: two rings in shared memory, between two domains.

use crate::source::Place;

/// A `[channel.NAME]`.
pub struct Channel {
    /// Its name.
    pub name: String,
    /// The indices of its two domains.
    pub between: [usize; 2],
    /// How many bytes can wait in each direction.
    pub size: u64,
    /// Where the file gives its name.
    pub(crate) place: Place,
}
