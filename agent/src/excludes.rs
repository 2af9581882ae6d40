//! An allow-list's excludes as one automaton, which a hook in the kernel can run on a path.
//!
//! The table has a row of 256 states for each state. A hook starts in [`START`], and takes the
//! path's bytes and then its final zero, until it reaches [`JUDGED`] or [`EXCLUDED`].

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};
use regex_automata::{Anchored, MatchKind};

/// No exclude can match any more.
pub const JUDGED: u16 = 0;
/// One has matched the start of the path.
pub const EXCLUDED: u16 = 1;
/// The state before the first byte.
pub const START: u16 = 2;
/// The most states, which take 512 bytes of Linux's memory each.
const MAX_STATES: usize = 4096;

/// The table for `patterns`. Its number of rows is a power of two, so that a mask can bound an index.
pub fn compile(patterns: &[String]) -> Result<Vec<[u16; 256]>> {
    let mut builder = DFA::builder();
    // Clearing the cache would renumber the states.
    let config = DFA::config().match_kind(MatchKind::All);
    builder.configure(
        config
            .cache_capacity(64 << 20)
            .minimum_cache_clear_count(Some(0)),
    );
    // A path is any bytes.
    builder.syntax(syntax::Config::new().unicode(false).utf8(false));
    builder.thompson(thompson::Config::new().utf8(false));
    for pattern in patterns {
        (builder.build(pattern)).with_context(|| format!("cannot use the exclude {pattern:?}"))?;
    }
    let automaton = builder.build_many(patterns)?;
    let cache = &mut automaton.create_cache();

    let start = automaton.start_state(cache, &start::Config::new().anchored(Anchored::Yes))?;
    let mut states = vec![start];
    let mut numbers = HashMap::from([(start, START)]);
    let mut table = vec![[JUDGED; _], [EXCLUDED; _]];
    while let Some(&state) = states.get(table.len() - usize::from(START)) {
        let mut row = [JUDGED; _];
        for (byte, entry) in (0..=u8::MAX).zip(&mut row) {
            // The automaton shows a match one step late.
            let next = match byte {
                0 => automaton.next_eoi_state(cache, state)?,
                _ => automaton.next_state(cache, state, byte)?,
            };
            if next.is_match() {
                *entry = EXCLUDED;
            } else if byte != 0 && !next.is_dead() {
                *entry = *numbers.entry(next).or_insert_with(|| {
                    states.push(next);
                    START + states.len() as u16 - 1
                });
            }
        }
        table.push(row);
        ensure!(
            usize::from(START) + states.len() <= MAX_STATES,
            "the excludes need more than {MAX_STATES} states: write fewer, or with fewer `.*`"
        );
    }
    table.resize(table.len().next_power_of_two(), [JUDGED; _]);
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_excluded_if_a_pattern_matches_its_start() -> Result<()> {
        let patterns = ["/tmp/", r"^/var/.*\.log$", "/home/é/(a|b)", r"(?i)/X\d+/"];
        let table = compile(&patterns.map(String::from))?;
        for (path, expected) in [
            (&b"/tmp/"[..], EXCLUDED),
            (b"/tmp/a", EXCLUDED),
            (b"/tmp", JUDGED),
            (b"/a/tmp/", JUDGED),
            (b"/var/\xFF/a.log", EXCLUDED),
            (b"/var/a.log.1", JUDGED),
            ("/home/é/b2".as_bytes(), EXCLUDED),
            (b"/home/e/b", JUDGED),
            (b"/x12/y", EXCLUDED),
        ] {
            let step = |state: u16, &byte: &u8| table[usize::from(state)][usize::from(byte)];
            let state = path.iter().chain(&[0]).fold(START, step);
            assert_eq!(state, expected, "{}", path.escape_ascii());
        }
        Ok(())
    }

    #[test]
    fn what_no_table_can_hold_is_refused_by_name() {
        let refusal = |pattern: &str| compile(&[pattern.into()]).unwrap_err().to_string();
        assert_eq!(refusal("/("), r#"cannot use the exclude "/(""#);
        assert!(refusal(".*a.{13}$").contains("more than 4096 states"));
    }
}
