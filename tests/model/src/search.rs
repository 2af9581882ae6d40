//! A breadth-first search of every state that a model can reach.
//!
//! A state is remembered by a 64-bit hash and by the step that led to it, and is rebuilt from the start
//! when its turn comes. A model panics when it finds a fault, and the steps up to there are then printed.

use std::collections::{HashSet, VecDeque};
use std::fmt::Debug;
use std::hash::{Hash, Hasher};

/// A system whose every choice is a step.
pub trait Model: Clone + Hash {
    /// One choice.
    type Step: Clone + Debug;

    /// What can happen next.
    fn steps(&self) -> Vec<Self::Step>;
    /// Whether a step counts towards the depth of the search. There is no limit on the others.
    fn is_counted(step: &Self::Step) -> bool;
    /// Takes a step, and adds any variants of it that this has brought to light. False if it led
    /// somewhere that is of no interest.
    fn take(&mut self, step: &Self::Step, variants: &mut Vec<Self::Step>) -> bool;
    /// Checks a new state.
    fn check(&self);
}

/// How far a search went.
#[derive(Debug)]
pub struct Coverage {
    /// The distinct states that it checked.
    pub states: usize,
    /// No greater depth would find another.
    pub is_complete: bool,
}

/// Checks each state that `start` can reach with up to `depth` counted steps.
pub fn search<M: Model>(start: &M, depth: usize) -> Coverage {
    let mut search = Search {
        start,
        seen: HashSet::from([fingerprint(start)]),
        origins: vec![None],
    };
    let mut level = vec![0];
    for round in 0..=depth {
        let mut queue = VecDeque::from(std::mem::take(&mut level));
        while let Some(state) = queue.pop_front() {
            queue.extend(search.expand(state, false));
            level.push(state);
        }
        if round < depth {
            level = Vec::from_iter(level.iter().flat_map(|&state| search.expand(state, true)));
        }
        if level.is_empty() {
            break;
        }
    }
    Coverage {
        states: search.origins.len(),
        is_complete: level.is_empty(),
    }
}

struct Search<'a, M: Model> {
    start: &'a M,
    seen: HashSet<u64>,
    /// For each state but the first, the one before it and the step from there.
    origins: Vec<Option<(usize, M::Step)>>,
}

impl<M: Model> Search<'_, M> {
    /// Takes each counted step from a state, or each other step. Returns the new states.
    fn expand(&mut self, index: usize, counted: bool) -> Vec<usize> {
        let origin = |index: usize| self.origins[index].as_ref();
        let path = std::iter::successors(origin(index), |(before, _)| origin(*before));
        let mut trace = Trace(Vec::from_iter(path.map(|(_, step)| step.clone())));
        trace.0.reverse();
        let mut state = self.start.clone();
        for step in &trace.0 {
            state.take(step, &mut Vec::new());
        }

        let mut steps = state.steps();
        steps.retain(|step| M::is_counted(step) == counted);
        let mut found = Vec::new();
        while let Some(step) = steps.pop() {
            let mut next = state.clone();
            trace.0.push(step.clone());
            if next.take(&step, &mut steps) && self.seen.insert(fingerprint(&next)) {
                next.check();
                found.push(self.origins.len());
                self.origins.push(Some((index, step)));
            }
            trace.0.pop();
        }
        found
    }
}

/// The steps so far, which a panic prints.
struct Trace<S: Debug>(Vec<S>);

impl<S: Debug> Drop for Trace<S> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().for_each(|step| eprintln!("after {step:?}"));
        }
    }
}

fn fingerprint(state: &impl Hash) -> u64 {
    let mut bytes = Bytes(Vec::with_capacity(1 << 14));
    state.hash(&mut bytes);
    bytes.finish()
}

/// Gathers a state's many small fields, so that they are hashed in one run.
struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        let mut hasher = std::hash::DefaultHasher::new();
        hasher.write(&self.0);
        hasher.finish()
    }
}
