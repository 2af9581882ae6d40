//! The top-level keys that are for the board's boot loader.

use dtoolkit::model::DeviceTree;

use crate::source::Located;

/// What a system file says to the board's boot loader.
pub(crate) struct BootLoader {
    /// The tree that replaces the vendor's.
    pub device_tree: Option<Located<DeviceTree>>,
    /// What is applied to the board's tree, in this order.
    pub overlays: Vec<Located<DeviceTree>>,
    /// Further lines for `config.txt`.
    pub config: Vec<String>,
}
