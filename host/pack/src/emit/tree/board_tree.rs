//! The device tree of the whole board: the vendor's or the user's, with the user's overlays
//! applied.

use dtoolkit::Node as _;
use dtoolkit::model::DeviceTree;
use dtoolkit::model::overlay::OverlayApplier;
use dtoolkit::standard::NodeStandard;

use crate::board::{Board, VendorTree};
use crate::emit::parts::{Parts, missing};
use crate::error::{Error, Result, error};
use crate::model::{BootLoader, Domain, Kernel, Model};
use crate::read;
use crate::source::{Located, Place};

/// The series whose tree serves a system that names no Debian kernel.
const DEFAULT_SERIES: &str = "6.12";

/// A tree that is compatible with the system's board.
pub(crate) struct BoardTree {
    pub(super) tree: DeviceTree,
    /// Where the system file names it, if it is the user's own.
    place: Option<Place>,
}

impl BoardTree {
    /// Checks that `tree` is for this board, and applies the system file's overlays to it.
    fn new(tree: DeviceTree, vendor: &VendorTree, choices: &BootLoader) -> Result<Self> {
        let place = choices.device_tree.as_ref().map(|own| own.place.clone());
        let mut board = Self { tree, place };
        if !board.tree.root.is_compatible(&vendor.compatible) {
            let error = error!("this device tree is not for a `{}`", vendor.compatible);
            return Err(board.blame(error));
        }
        let has_labels = board.tree.find_node("/__symbols__").is_some();
        for overlay in &choices.overlays {
            apply(&mut board.tree, overlay, has_labels)
                .map_err(|error| error.at(&overlay.place))?;
        }
        Ok(board)
    }

    /// Points `error` at the user's own tree, if this is one.
    pub(super) fn blame(&self, error: Error) -> Error {
        match &self.place {
            Some(place) => error.at(place),
            None => error,
        }
    }

    /// The file that the boot loader gets. A seed in it would be the same at every boot.
    pub fn for_boot_loader(mut self) -> Vec<u8> {
        if let Some(chosen) = self.tree.root.child_mut("chosen") {
            for stale in [
                "rng-seed",
                "kaslr-seed",
                "linux,initrd-start",
                "linux,initrd-end",
            ] {
                chosen.remove_property(stale);
            }
        }
        self.tree.to_dtb()
    }
}

/// The series of Debian kernels whose package supplies the board's tree, if one does.
pub(crate) fn debian_series(model: &Model) -> Option<&str> {
    if model.hardware.board.tree.is_none() || model.boot_loader.device_tree.is_some() {
        return None;
    }
    match model
        .base()
        .and_then(Domain::guest)
        .map(|guest| &*guest.kernel)
    {
        Some(Kernel::Debian(series)) => Some(series),
        _ => Some(DEFAULT_SERIES),
    }
}

/// The board's tree, if it has one.
pub(crate) fn fetch(model: &Model, parts: &mut dyn Parts) -> Result<Option<BoardTree>> {
    let board = model.hardware.board;
    let Some((vendor, series)) = board.tree.as_ref().zip(debian_series(model)) else {
        return own(board, &model.boot_loader);
    };
    let bytes = parts.debian_tree(series, &vendor.file);
    let bytes = bytes.map_err(missing("the board's device tree"))?;
    let tree = read::device_tree(&bytes).map_err(|error| error.context(&vendor.file))?;
    BoardTree::new(tree, vendor, &model.boot_loader).map(Some)
}

/// The board's tree, if the system file names it, so that nothing need be fetched.
pub(crate) fn own(board: &Board, choices: &BootLoader) -> Result<Option<BoardTree>> {
    let Some((vendor, own)) = board.tree.as_ref().zip(choices.device_tree.as_ref()) else {
        return Ok(None);
    };
    BoardTree::new(own.value.clone(), vendor, choices).map(Some)
}

fn apply(tree: &mut DeviceTree, overlay: &Located<DeviceTree>, has_labels: bool) -> Result<()> {
    let mut fragments = overlay.root.children();
    if !fragments.any(|fragment| fragment.child("__overlay__").is_some()) {
        return Err(error!("this is not an overlay"));
    }
    let Err(cause) = OverlayApplier::new(tree).apply_overlay_tree(overlay.value.clone()) else {
        return Ok(());
    };
    let error = error!("this overlay does not apply: {cause}");
    if has_labels {
        return Err(error);
    }
    Err(error.help(
        "the board's tree has no labels: use `target-path`, or debian:6.12, \
         or a `device_tree` compiled with `dtc -@`",
    ))
}
