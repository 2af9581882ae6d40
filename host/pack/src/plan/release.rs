//! Gives a release's monitor the card and the fuses, and refuses a system in which it could not keep them.

use super::devices::shared;
use super::policy::{AccessControl, denied_for_release};
use crate::board::{Board, Owner};
use crate::error::{Result, error};
use crate::model::{Domain, Model, Role, base_index};

/// Adds those devices to the one monitor among `domains`.
pub(crate) fn assign(board: &'static Board, domains: &mut [Domain]) -> Result<()> {
    let monitors =
        Vec::from_iter((0..domains.len()).filter(|&it| domains[it].role == Role::Monitor));
    let watches_base =
        |index: usize| domains[index].monitor().map(|it| it.watch) == base_index(domains);
    let monitor = match monitors[..] {
        [index] if watches_base(index) && !domains[index].cores.is_empty() => index,
        _ => {
            let error = error!(
                "a release needs exactly one monitor, with a `core` of its own, that watches the base"
            );
            return Err(
                error.help("that monitor unseals the device's keys, and writes its updates")
            );
        }
    };
    for device in board
        .devices
        .iter()
        .filter(|it| it.owner == Some(Owner::Release))
    {
        for domain in domains.iter() {
            // A filter lends its device.
            let mut mapped = domain.devices.iter().filter(|other| !other.filtered);
            if let Some(other) = mapped.find(|other| shared(device, other).is_some()) {
                let [owner, name] = [&domain.name, &other.name];
                let error = error!("`{owner}` cannot have `{name}` in a release");
                return Err(
                    error.help(format!("the monitor needs that for {}", device.description))
                );
            }
        }
        domains[monitor].devices.push(device);
    }
    Ok(())
}

/// Refuses a policy under which a release's monitor could not start.
pub(crate) fn check_policy(model: &Model, access: &AccessControl) -> Result<()> {
    let Some(release) = &model.release else {
        return Ok(());
    };
    let missing = denied_for_release(model, &access.policy);
    if missing.is_empty() {
        return Ok(());
    }
    let rules = String::from_iter(missing.iter().map(|need| format!("\nallow {need};")));
    let error = error!("the policy denies the monitor what a release needs");
    Err(error
        .at(&release.place)
        .help(format!("add these rules:{rules}")))
}
