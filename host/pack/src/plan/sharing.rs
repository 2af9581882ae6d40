//! Decides, for the devices that share a page or an interrupt line, who holds each line and who
//! goes through the board's filter.
//!
//! A line's holder gets its interrupts at once, and the other owners are polled. A device is simply
//! mapped if its owner holds the line and has the page to itself.

use crate::board::{Board, BoardDevice, Owner};
use crate::model::{Domain, Role};

/// Fills in each domain's shared devices, among those that it has.
pub(super) fn assign(board: &Board, domains: &mut [Domain]) {
    for index in 0..domains.len() {
        for device in domains[index].devices.clone() {
            let Some(number) = device.shared else {
                continue;
            };
            let is_polled = holder(domains, device) != Some(index);
            let others = domains.iter().enumerate().filter(|(at, _)| *at != index);
            let is_crowded = others
                .flat_map(|(_, other)| other.devices.iter().copied())
                .chain(board.devices.iter().filter(|it| it.is_hypervisors()))
                .flat_map(BoardDevice::pages)
                .any(|theirs| device.pages().any(|ours| ours.overlaps(theirs)));
            let is_filtered = is_polled || is_crowded || device.owner == Some(Owner::Pins);
            let sharing = &mut domains[index].sharing;
            sharing.wiring.devices |= 1 << number;
            sharing.wiring.polled |= u32::from(is_polled) << number;
            sharing.filtered |= u32::from(is_filtered) << number;
        }
    }
}

/// The index of the domain that holds the line of `device`. That is the one most likely to have
/// deadlines: not Linux, not the base, and the first in the file. For pins it is one with an input.
pub(crate) fn holder(domains: &[Domain], device: &BoardDevice) -> Option<usize> {
    let is_on_line = |&index: &usize| {
        let mut devices = domains[index].devices.iter();
        devices.any(|own| own.interrupts == device.interrupts)
    };
    (0..domains.len()).filter(is_on_line).min_by_key(|&index| {
        let domain = &domains[index];
        let only_drives =
            device.owner == Some(Owner::Pins) && domain.pins().all(|pin| pin.safe.is_driven());
        (only_drives, domain.is_linux(), domain.role == Role::Base)
    })
}
