//! Reads lists of cores, and sees that each core exists and has one owner.

use super::document::Entry;
use crate::error::{Result, error};
use crate::model::Hardware;
use crate::source::Place;
use crate::units;

/// The cores that have been given out so far.
pub(super) struct CoreOwners {
    hardware: Hardware,
    claims: Vec<Claim>,
}

struct Claim {
    core: u8,
    owner: String,
    place: Place,
}

impl CoreOwners {
    pub fn new(hardware: Hardware) -> Self {
        Self {
            hardware,
            claims: Vec::new(),
        }
    }

    /// How many cores have no owner.
    pub fn free(&self) -> usize {
        self.hardware.cores as usize - self.claims.len()
    }

    /// Gives `core` to the domain called `owner`.
    pub fn claim(&mut self, core: u64, owner: &str, place: &Place) -> Result<u8> {
        let Hardware { board, cores, .. } = self.hardware;
        if core >= cores.into() {
            let name = board.name;
            let last = cores - 1;
            let error =
                error!("there is no core {core}: this {name} has cores 0 to {last}").at(place);
            return Err(match board.cores.max {
                Some(max) if core < max.into() => {
                    error.help(format!("put cores = {} at the top of the file", core + 1))
                }
                _ => error,
            });
        }
        let core = core as u8;
        if let Some(earlier) = self.claims.iter().find(|claim| claim.core == core) {
            let other = &earlier.owner;
            let error = if other == owner {
                error!("core {core} is listed twice for `{owner}`")
            } else {
                error!("core {core} is given to both `{other}` and `{owner}`")
            };
            return Err(error.at(place).against(&earlier.place, "first given here"));
        }
        self.claims.push(Claim {
            core,
            owner: owner.to_owned(),
            place: place.clone(),
        });
        Ok(core)
    }

    /// Gives each core that `entry` lists to the domain called `owner`.
    pub fn claim_list(&mut self, entry: &Entry<'_>, owner: &str) -> Result<Vec<u8>> {
        if !entry.is_array()
            && let Ok(number) = entry.integer()
        {
            let last = number.saturating_sub(1);
            let help =
                format!(r#"write [{number}] for core {number}, or "0-{last}" for that many"#);
            return Err(error!("{number} could be a core or a number of cores").help(help));
        }
        let mut cores = Vec::new();
        for item in entry.items() {
            let ranges = match item.text() {
                Ok(text) => units::ranges(text).map_err(|error| error.at(&item.place))?,
                Err(_) => item.integer().map(|core| vec![core..=core])?,
            };
            for core in ranges.into_iter().flatten() {
                cores.push(self.claim(core, owner, &item.place)?);
            }
        }
        Ok(cores)
    }
}
