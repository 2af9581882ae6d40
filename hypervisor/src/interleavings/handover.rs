//! Handing cores over: no core misses an eviction or its work, and no domain runs while it is scrubbed.
//!
//! The scaler's own tests try every sequence of its changes, and take it that a wake arrives. These try a
//! few changes with all that lies between: the flags, the kicks, and the boots that get cut short.

use bartizan_abi::control::operation::{LEND, RECLAIM, RESTART, SWITCH};

use super::*;

const CPU_OFF: u32 = 0x8400_0002;
const CPU_ON: u32 = 0xC400_0003;
const SYSTEM_OFF: u32 = 0x8400_0008;
const SYSTEM_RESET: u32 = 0x8400_0009;

/// Something that the base does.
#[derive(Clone, Copy, Debug)]
enum Deed {
    /// A request about a sandbox and a core.
    Ask(u16, usize, u32),
    /// It turns its own second core on.
    TurnOn,
}

use Deed::*;

/// The base has cores 0 to 2, and has `lent` so many to the sandbox, which runs on the first.
fn rig(lent: usize) -> Rig {
    let mut rig = boot(3, Some(SANDBOX), &[], |_| {});
    (1..=lent).for_each(|core| lend(&mut rig, core));
    rig
}

/// The base does its `deeds`, while the sandbox makes one call of PSCI's, if any.
fn hand_over(rig: &Rig, race: Race, deeds: &[Deed], call: Option<u32>) -> usize {
    let hv = rig.hv;
    let race = Race { cores: 3, ..race };
    race.search(rig, || {
        let psci = |function| trap(hvc(function, &[1, RAM, 0]));
        let deeds = deeds.iter().map(|&deed| match deed {
            Ask(operation, sandbox, core) => order(hv, (operation, sandbox, core)),
            TurnOn => psci(CPU_ON),
        });
        let base = script(std::iter::once(line_up()).chain(deeds));
        let sandbox = script(std::iter::once(line_up()).chain(call.map(psci)));
        (vec![((BASE, 0), base), ((SANDBOX, 0), sandbox)], || ())
    })
}

#[test]
fn a_core_that_changes_hands_misses_nothing() {
    let rigs: [&[(&[Deed], _)]; 3] = [
        &[(
            &[Ask(LEND, SANDBOX, 1), Ask(RECLAIM, SANDBOX, 1), TurnOn],
            None,
        )],
        &[
            (&[Ask(SWITCH, TWIN, 1)], Some(SYSTEM_RESET)),
            (&[Ask(RESTART, SANDBOX, 0)], Some(SYSTEM_OFF)),
        ],
        &[(&[Ask(RECLAIM, SANDBOX, 2)], Some(CPU_ON))],
    ];
    for (lent, cases) in rigs.into_iter().enumerate() {
        let rig = rig(lent);
        for &(deeds, call) in cases {
            println!("{} runs", hand_over(&rig, Race::default(), deeds, call));
        }
    }
}

/// Each sequence of so many deeds that the base could try, while cores 1 and 2 have these `owners`.
fn sequences(owners: [usize; 2], length: usize) -> Vec<Vec<Deed>> {
    if length == 0 {
        return vec![Vec::new()];
    }
    let [first, second] = owners;
    let mut choices = vec![(Ask(RESTART, SANDBOX, 0), owners)];
    match first {
        BASE => choices.extend([(Ask(LEND, SANDBOX, 1), [SANDBOX, second]), (TurnOn, owners)]),
        _ => {
            let other = SANDBOX + TWIN - first;
            choices.push((Ask(SWITCH, other, 1), [other, second]));
            choices.push((Ask(RECLAIM, first, 1), [BASE, second]));
        }
    }
    choices.push(match second {
        BASE => (Ask(LEND, SANDBOX, 2), [first, SANDBOX]),
        _ => (Ask(RECLAIM, SANDBOX, 2), [first, BASE]),
    });
    let complete = |(deed, owners)| {
        let rests = sequences(owners, length - 1).into_iter();
        rests.map(move |rest| [vec![deed], rest].concat())
    };
    choices.into_iter().flat_map(complete).collect()
}

#[test]
#[ignore = "a soak"]
fn a_core_that_changes_hands_misses_nothing_at_depth() {
    for (lent, owners) in [[BASE, BASE], [SANDBOX, BASE]].into_iter().enumerate() {
        let rig = rig(lent);
        let calls = [CPU_ON, CPU_OFF, SYSTEM_OFF, SYSTEM_RESET].map(|call| (1, Some(call)));
        for (length, call) in calls.into_iter().chain([(2, None)]) {
            let search = |deeds: Vec<Deed>| hand_over(&rig, Race::default(), &deeds, call);
            let runs: usize = sequences(owners, length).into_iter().map(search).sum();
            println!("{lent} lent, call {call:x?}: {runs} runs");
        }
    }
}

#[test]
#[should_panic = "misses work"]
fn the_search_notices_a_wake_that_another_core_wipes_out() {
    let race = Race {
        bug: Some((Bug::Torn, "domain/shared_scaler.rs")),
        ..Race::default()
    };
    hand_over(
        &rig(1),
        race,
        &[Ask(LEND, TWIN, 2), Ask(RECLAIM, SANDBOX, 1)],
        None,
    );
}
