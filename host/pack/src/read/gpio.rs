//! Reads a domain's `pins`: a list of them, or a table of their safe levels.

use super::document::Entry;
use crate::board::{Board, BoardPins};
use crate::error::{Result, error, every};
use crate::model::{GpioPin, SafeLevel};
use crate::source::{Located, Place};
use crate::units;

const EXAMPLE: &str = r#"write it like [17, "22-24"] or { 17 = "low", 22 = "pull-up" }"#;

/// Each pin exists, and is one that a domain can have. `plan` sees that it has one owner.
pub(super) fn pins(entry: &Entry<'_>, board: &Board) -> Result<Located<Vec<Located<GpioPin>>>> {
    let all = board.pins.as_ref();
    let all = all.ok_or_else(|| error!("{} has no pins", board.name))?;
    let named = |text: &str, place: &Place, safe| -> Result<Vec<Located<GpioPin>>> {
        let numbers = numbers(text, board.name, all).map_err(|error| error.at(place))?;
        let pin = |number| Located {
            value: GpioPin { number, safe },
            place: place.clone(),
        };
        Ok(numbers.into_iter().map(pin).collect())
    };
    let groups = match entry.table("`pins`") {
        Ok(table) => every(table.entries.iter().map(|pin| {
            let safe = safe_level(pin, board.name, all).map_err(|error| error.at(&pin.place))?;
            named(pin.key, &pin.key_place, safe)
        })),
        Err(_) => every(entry.items().iter().map(|item| {
            let number = item.integer().map(|number| number.to_string());
            let text = item.text().map(str::to_owned).or(number);
            let text = text.map_err(|error| error.help(EXAMPLE))?;
            named(&text, &item.place, SafeLevel::Input)
        })),
    };
    let groups: Vec<Vec<_>> = groups?;
    Ok(Located {
        value: groups.into_iter().flatten().collect(),
        place: entry.key_place.clone(),
    })
}

fn safe_level(entry: &Entry<'_>, board: &str, all: &BoardPins) -> Result<SafeLevel> {
    let words = SafeLevel::WORDS.map(|(word, _)| format!("{word:?}"));
    let help = format!("a safe level is one of {}", words.join(", "));
    let pin = entry.key;
    let Ok(text) = entry.text() else {
        return Err(error!("pin {pin} needs a safe level, in quotes").help(help));
    };
    // So that `pull_up`, `Pull Up` and `pullup` all do.
    let letters = |word: &str| word.to_lowercase().replace(['-', '_', ' '], "");
    let mut choices = SafeLevel::WORDS.into_iter();
    match choices.find(|(word, _)| letters(word) == letters(text)) {
        None => Err(error!("`{text}` is not a safe level").help(help)),
        Some((_, SafeLevel::PullUp | SafeLevel::PullDown)) if all.pulled_up_below.is_none() => {
            Err(error!("the pins of {board} have no pulls").help(r#"use "input", "low" or "high""#))
        }
        Some((_, level)) => Ok(level),
    }
}

/// The pins in a text such as `17`, `GPIO17` or `22-24`.
fn numbers(text: &str, board: &str, all: &BoardPins) -> Result<Vec<u8>> {
    let ranges = units::ranges(&text.to_lowercase().replace("gpio", ""));
    let ranges = ranges.map_err(|_| error!("`{text}` is not a pin's number").help(EXAMPLE))?;
    let check = |number: u64| {
        if number >= all.count.into() {
            let last = all.count - 1;
            return Err(error!("there is no pin {number}: {board} has 0 to {last}"));
        }
        let number = number as u8;
        let mut kept = all.kept.iter();
        match kept.find(|kept| (kept.first..=kept.last).contains(&number)) {
            Some(kept) => Err(error!("pin {number} is kept for {}", kept.by)
                .help("pins go by their GPIO numbers, and not by their places on the header")),
            None => Ok(number),
        }
    };
    ranges.into_iter().flatten().map(check).collect()
}
