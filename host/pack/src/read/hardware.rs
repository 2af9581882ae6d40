//! Reads the top-level keys that choose among a board's models, and any amount of RAM.

use bartizan_abi::image::PAGE;

use super::document::{Entry, Table};
use crate::board::Board;
use crate::error::{Mistakes, Result, error};
use crate::model::Hardware;
use crate::units::{KIB, MIB, Size};

/// Anything less is more likely a number of MiB that has lost its unit.
const MIN_MEMORY: u64 = 64 * KIB;

/// A choice that is refused is replaced by one with which the rest can be checked.
pub(super) fn hardware(
    board: &'static Board,
    top: &Table<'_>,
    mistakes: &mut Mistakes,
) -> Hardware {
    let name = board.name;

    let gic = top.optional("gic", |entry| {
        let gic = entry.integer()?;
        let binaries = &board.firmware.binaries;
        let binary = binaries.iter().find(|binary| u64::from(binary.gic) == gic);
        binary.map(|binary| binary.gic).ok_or_else(|| {
            let versions: Vec<_> = binaries.iter().map(|b| b.gic.to_string()).collect();
            error!("{name} has no GICv{gic}").help(format!("use {}", versions.join(" or ")))
        })
    });

    let cores = top.optional("cores", |entry| match (entry.integer()?, board.cores.max) {
        (cores, _) if cores == u64::from(board.cores.default) => Ok(board.cores.default),
        (cores, Some(max)) if (1..=max.into()).contains(&cores) => Ok(cores as u32),
        (cores, Some(max)) => Err(error!("{name} can have 1 to {max} cores, not {cores}")),
        (_, None) => Err(error!("{name} always has {} cores", board.cores.default)),
    });

    let memory = top.optional("memory", |entry| {
        let size = memory(entry)?;
        let models = &board.memory.models;
        let max = board.memory.max();
        let refusal = error!("{name} cannot have {} of memory", Size(size));
        if models.is_empty() && (size > max || !size.is_multiple_of(MIB)) {
            return Err(refusal.help(format!("use a whole number of MiB, up to {}", Size(max))));
        }
        if !models.is_empty() && !models.contains(&size) {
            let models: Vec<_> = models.iter().map(|&size| Size(size).to_string()).collect();
            return Err(refusal.help(format!("it is made with {}", models.join(", "))));
        }
        Ok(size)
    });

    let cores = mistakes.note(cores).unwrap_or(board.cores.max);
    Hardware {
        board,
        gic: (mistakes.note(gic).flatten()).unwrap_or(board.firmware.binaries[0].gic),
        cores: cores.unwrap_or(board.cores.default),
        memory: (mistakes.note(memory).flatten()).unwrap_or(board.memory.default),
    }
}

/// Reads an amount of RAM.
pub(super) fn memory(entry: &Entry<'_>) -> Result<u64> {
    let size = entry.size()?;
    if size < MIN_MEMORY {
        let error = error!("{} of memory is less than {}", Size(size), Size(MIN_MEMORY));
        return Err(match entry.integer() {
            Ok(1..) => error.help(format!(
                r#"a bare number is bytes: did you mean "{size}MiB"?"#
            )),
            _ => error,
        });
    }
    if !size.is_multiple_of(PAGE) {
        return Err(error!("{} is not a whole number of 4KiB pages", Size(size))
            .help(r#"write it like "256KiB" or "16MiB""#));
    }
    Ok(size)
}
