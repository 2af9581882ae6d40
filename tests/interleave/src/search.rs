//! The search: a depth-first walk through the choices of which thread takes the next step.
//!
//! It keeps only the choices of the current run, so its memory is bounded. It goes back to a choice only
//! if a [race](History::races) calls for that. A thread that has been tried there is then left out, until
//! a step conflicts with its own. This is partial-order reduction by source sets and sleep sets.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use corosensei::stack::DefaultStack;

use crate::bug::{Bug, SEEDED};
use crate::history::{History, Objects};
use crate::thread::{Access, Body, MAX_THREADS, Request, Step, Thread};
use crate::visibility::{Visibility, acquires};

const STACK: usize = 1 << 20;
/// A run with more steps is taken to have no end.
const MAX_STEPS: usize = 100_000;

/// How to search.
#[derive(Clone, Copy, Default)]
pub struct Search {
    /// A bug to seed once the threads have lined up, and the end of the path of its source file.
    pub bug: Option<(Bug, &'static str)>,
    /// Also try the orders that can make no difference, to test the search itself.
    pub is_unreduced: bool,
}

/// One choice. Each set has a bit for each thread.
struct Choice {
    thread: usize,
    ready: u8,
    wanted: u8,
    /// Other runs cover what would follow from these.
    covered: u8,
}

fn first(threads: u8) -> Option<usize> {
    (threads != 0).then(|| threads.trailing_zeros() as usize)
}

impl Search {
    /// Runs a program under every interleaving, and returns how many runs came to their ends.
    ///
    /// `start` puts the program in its first state. It returns the threads, and a check for when each has
    /// ended or sleeps. After a panic, the steps that led to it are printed.
    pub fn run<C: FnOnce()>(self, mut start: impl FnMut() -> (Vec<Body>, C)) -> usize {
        let mut choices = Vec::new();
        let mut stacks = Vec::new();
        let mut runs = 0;
        loop {
            let (bodies, check) = start();
            let mut run = Run::new(bodies, &mut stacks);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                run.prepare();
                SEEDED.set(self.bug);
                if run.follow(&mut choices, self.is_unreduced) {
                    SEEDED.take();
                    check();
                    runs += 1;
                }
            }));
            SEEDED.take();
            if let Err(panic) = outcome {
                run.print();
                drop(run);
                resume_unwind(panic);
            }
            stacks.extend(run.threads.into_iter().rev().map(|it| it.thread.end()));
            if !go_back(&mut choices) {
                return runs;
            }
        }
    }
}

/// Changes the last choice that has a thread left to try, and drops those after it.
fn go_back(choices: &mut Vec<Choice>) -> bool {
    while let Some(choice) = choices.last_mut() {
        choice.covered |= 1 << choice.thread;
        if let Some(thread) = first(choice.wanted & !choice.covered) {
            choice.thread = thread;
            return true;
        }
        choices.pop();
    }
    false
}

/// Sees to it that some run has the next step of `thread` overtake each event that it could.
fn plan(choices: &mut [Choice], history: &History, thread: usize, step: Step) {
    for (place, starters) in history.races(thread, step) {
        let choice = &mut choices[place];
        if starters & (choice.wanted | choice.covered) == 0 {
            choice.wanted |= first(starters & choice.ready).map_or(choice.ready, |it| 1 << it);
        }
    }
}

struct Runner {
    thread: Thread,
    /// `None` once it has lined up, and once it has ended.
    next: Option<Step>,
    is_lined_up: bool,
    /// The places of its events since it last relaxed, unless it has changed something.
    turn: Option<Vec<usize>>,
    /// It spins until one of these objects is written.
    awaited: Vec<usize>,
}

#[derive(Default)]
struct Run {
    threads: Vec<Runner>,
    history: History,
    visibility: Visibility,
    data: Vec<Range<usize>>,
    has_begun: bool,
}

impl Run {
    fn new(bodies: Vec<Body>, stacks: &mut Vec<DefaultStack>) -> Self {
        assert!(bodies.len() <= MAX_THREADS);
        let runner = |(number, body)| {
            let stack = stacks.pop().map_or_else(|| DefaultStack::new(STACK), Ok);
            Runner {
                thread: Thread::new(number, stack.expect("there is room for a stack"), body),
                next: None,
                is_lined_up: false,
                turn: None,
                awaited: Vec::new(),
            }
        };
        Self {
            threads: bodies.into_iter().enumerate().map(runner).collect(),
            ..Self::default()
        }
    }

    /// Runs the threads up to the line, and then each up to its first step.
    fn prepare(&mut self) {
        (0..self.threads.len()).for_each(|thread| self.resume(thread));
        while let Some(thread) = first(self.those(|it| self.is_ready(it))) {
            self.take_step(thread);
        }
        self.history.restart();
        self.visibility = Visibility::default();
        self.has_begun = true;
        for thread in 0..self.threads.len() {
            self.threads[thread].turn = None;
            if self.threads[thread].is_lined_up {
                self.resume(thread);
            }
        }
    }

    /// Makes these `choices`, and then new ones. False if it gave up, since other runs cover the rest.
    fn follow(&mut self, choices: &mut Vec<Choice>, is_unreduced: bool) -> bool {
        let repeated = choices.len().saturating_sub(1);
        let mut covered = 0;
        let mut thread = 0;
        loop {
            let place = self.history.events.len();
            let ready = self.those(|it| self.is_ready(it));
            if place == choices.len() {
                let open = ready & !covered;
                let Some(thread) = first(open & 1 << thread).or(first(open)) else {
                    self.finish(choices, ready);
                    return ready == 0;
                };
                choices.push(Choice {
                    thread,
                    ready,
                    wanted: if is_unreduced { ready } else { 1 << thread },
                    covered,
                });
            }
            let choice = &choices[place];
            assert_eq!(choice.ready, ready, "the program is not repeatable");
            thread = choice.thread;
            let step = self.threads[thread].next.expect("it is ready");
            let commutes = |it: &Runner| it.next.is_some_and(|next| !next.conflicts_with(step));
            covered = choice.covered & self.those(|it| commutes(it) && !is_unreduced);
            if place >= repeated {
                plan(choices, &self.history, thread, step);
            }
            self.take_step(thread);
        }
    }

    /// A step that still waits could have come before the one that made it wait.
    fn finish(&self, choices: &mut [Choice], ready: u8) {
        for (thread, runner) in self.threads.iter().enumerate() {
            let Some(step) = runner.next else { continue };
            if !self.history.allows(step) {
                plan(choices, &self.history, thread, step);
            }
            let sleeps = step.access == Access::Sleep && runner.awaited.is_empty();
            let at = step.at;
            assert!(ready != 0 || sleeps, "thread {thread} hangs at {at}");
        }
    }

    fn those(&self, test: impl Fn(&Runner) -> bool) -> u8 {
        (self.threads.iter()).rfold(0, |set, runner| set << 1 | u8::from(test(runner)))
    }

    fn is_ready(&self, runner: &Runner) -> bool {
        runner.awaited.is_empty() && runner.next.is_some_and(|step| self.history.allows(step))
    }

    fn take_step(&mut self, thread: usize) {
        let place = self.history.events.len();
        assert!(place < MAX_STEPS, "the run has no end");
        let runner = &mut self.threads[thread];
        let step = runner.next.take().expect("it is ready");
        self.history.push(thread, step);
        self.visibility.step(thread, step);
        if step.writes() {
            runner.turn = None;
            for (other, runner) in self.threads.iter_mut().enumerate() {
                if runner.awaited.contains(&step.object) {
                    runner.awaited.clear();
                    self.history.wake(other);
                }
            }
        } else if let Some(turn) = &mut runner.turn {
            turn.push(place);
        }
        self.resume(thread);
    }

    /// Runs a thread until its next step, the line or its end.
    fn resume(&mut self, thread: usize) {
        let runner = &mut self.threads[thread];
        while let Some(request) = runner.thread.resume() {
            match request {
                Request::Step(step) if self.data.iter().any(|it| it.contains(&step.object)) => {
                    let objects = step.object..step.object + 1;
                    self.visibility.data(thread, objects, step.access);
                }
                Request::Step(step) => return runner.next = Some(step),
                Request::SetOpen(object, is_open) => {
                    runner.turn = None;
                    self.history.set_open(object, is_open);
                }
                Request::Fence(order) => self.visibility.fence(thread, order),
                Request::Data(objects, access) => self.visibility.data(thread, objects, access),
                Request::IsData(addresses) => self.data.push(addresses),
                Request::Relax => {
                    let turn = runner.turn.replace(Vec::new()).unwrap_or_default();
                    let step = |&place: &usize| self.history.events[place].step;
                    let is_old = |place| !self.history.is_written_since(step(place).object, *place);
                    if turn.iter().any(|it| acquires(step(it).order)) && turn.iter().all(is_old) {
                        runner.awaited = turn.iter().map(|place| step(place).object).collect();
                    }
                }
                Request::LineUp if self.has_begun => {}
                Request::LineUp => return runner.is_lined_up = true,
            }
        }
    }

    /// Prints the steps on the objects that several threads have used.
    fn print(&self) {
        let mut users = Objects::<u8>::default();
        for event in &self.history.events {
            *users.entry(event.step.object).or_default() |= 1 << event.thread;
        }
        for event in &self.history.events {
            let Step { access, at, .. } = event.step;
            if users[&event.step.object].count_ones() > 1 {
                eprintln!("after thread {}: {access:?} at {at}", event.thread);
            }
        }
    }
}
