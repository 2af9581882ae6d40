//! Suggestions for a name that was mistyped in a file or on a command line.
//!
//! A suggestion only ever goes into a message. No caller acts on it.

/// The edit distance from `typed` to `choice`, if it is small enough for a typing error.
pub fn typo_distance(typed: &str, choice: &str) -> Option<usize> {
    let distance = strsim::osa_distance(&typed.to_lowercase(), &choice.to_lowercase());
    (distance <= choice.len().div_ceil(3)).then_some(distance)
}

/// A line of help that offers the choice that `typed` most resembles, or else all of them.
/// There is none if there are no choices.
pub fn suggest<'a>(typed: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let choices = Vec::from_iter(choices);
    let nearest = choices
        .iter()
        .filter_map(|choice| Some((typo_distance(typed, choice)?, choice)))
        .min();
    match nearest {
        Some((_, choice)) => Some(format!("did you mean `{choice}`?")),
        None if choices.is_empty() => None,
        None => Some(format!("the choices are `{}`", choices.join("`, `"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_gets_one_choice_and_a_far_one_gets_all() {
        let help = |typed| suggest(typed, ["memory", "cores"]).unwrap();
        assert_eq!(help("Memroy"), "did you mean `memory`?");
        assert_eq!(help("kernel"), "the choices are `memory`, `cores`");
        assert_eq!(suggest("kernel", []), None);
    }
}
