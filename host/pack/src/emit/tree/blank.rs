//! Properties that the hypervisor fills in at each boot, such as seeds and the MAC address.

/// A property whose value is known only on the device.
pub(super) struct Blank {
    /// One of [`bartizan_abi::image::fill`].
    pub kind: u64,
    pub path: String,
    pub property: &'static str,
}

impl Blank {
    pub fn new(kind: u64, path: &str, property: &'static str) -> Self {
        let path = path.to_owned();
        Self {
            kind,
            path,
            property,
        }
    }
}
