//! The threads of a search, and what they tell it. Each is a coroutine on the caller's own thread.
//!
//! Outside a search, these functions do nothing. A fake device uses them to make its own steps, and
//! names each of its *objects* by a number that is no atomic's address.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::Ordering;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};

/// The most threads in a search.
pub const MAX_THREADS: usize = 8;

/// What a thread does.
pub type Body = Box<dyn FnOnce()>;

/// What a step does to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It reads.
    Load,
    /// It writes.
    Store,
    /// It does both at once.
    Update,
    /// It waits until the object is open, and closes it.
    Lock,
    /// It closes the object, if that is open.
    TryLock,
    /// It opens the object.
    Unlock,
    /// It waits until the object is [open](set_open). A run may end with threads that wait so.
    Sleep,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub object: usize,
    pub access: Access,
    pub order: Ordering,
    pub at: &'static Location<'static>,
}

impl Step {
    pub fn writes(self) -> bool {
        self.access != Access::Load
    }

    pub fn waits(self) -> bool {
        matches!(self.access, Access::Lock | Access::Sleep)
    }

    pub fn conflicts_with(self, other: Self) -> bool {
        self.object == other.object && (self.writes() || other.writes())
    }
}

/// Why a thread returns to the search. Only before a step, or at the line, can another thread run.
pub(crate) enum Request {
    Step(Step),
    SetOpen(usize, bool),
    Fence(Ordering),
    Data(Range<usize>, Access),
    IsData(Range<usize>),
    Relax,
    LineUp,
}

thread_local! {
    /// The thread that is running, and its way back.
    static NUMBER: Cell<Option<usize>> = const { Cell::new(None) };
    static YIELDER: Cell<*const Yielder<(), Request>> = const { Cell::new(std::ptr::null()) };
}

pub(crate) struct Thread {
    number: usize,
    coroutine: Coroutine<(), Request, ()>,
}

impl Thread {
    pub fn new(number: usize, stack: DefaultStack, body: Body) -> Self {
        let coroutine = Coroutine::with_stack(stack, |yielder: &Yielder<(), Request>, ()| {
            YIELDER.set(yielder);
            body();
        });
        Self { number, coroutine }
    }

    /// Runs it until its next request, or to its end.
    pub fn resume(&mut self) -> Option<Request> {
        struct Running;

        impl Drop for Running {
            fn drop(&mut self) {
                NUMBER.set(None);
            }
        }

        NUMBER.set(Some(self.number));
        let _running = Running;
        self.coroutine.resume(()).as_yield()
    }

    /// Unwinds it, which takes no step, and returns its stack.
    pub fn end(mut self) -> DefaultStack {
        self.coroutine.force_unwind();
        self.coroutine.into_stack()
    }
}

pub(crate) fn request(request: Request) {
    if number().is_some() && !std::thread::panicking() {
        let yielder = YIELDER.get();
        // SAFETY: a number is set only while a thread runs, and each thread puts its own yielder there
        // as it starts or resumes. That lives as long as the thread.
        unsafe { &*yielder }.suspend(request);
        YIELDER.set(yielder);
    }
}

/// The caller's place among the threads of the search.
pub fn number() -> Option<usize> {
    NUMBER.get()
}

/// Waits for the caller's turn to access `object`. It then runs alone until its next step.
#[track_caller]
pub fn step(object: usize, access: Access, order: Ordering) {
    request(Request::Step(Step {
        object,
        access,
        order,
        at: Location::caller(),
    }));
}

/// Says whether the object of the caller's last step lets sleepers through. At first each does.
pub fn set_open(object: usize, is_open: bool) {
    request(Request::SetOpen(object, is_open));
}

/// Reports a load or a store that is no step, because others' steps are meant to order it.
pub fn data(objects: Range<usize>, access: Access) {
    request(Request::Data(objects, access));
}

/// Has every access to the atomics at these addresses count as [`data`], for the rest of the run.
pub fn treat_as_data(addresses: Range<usize>) {
    request(Request::IsData(addresses));
}

/// Ends one turn of a loop. If the turn wrote nothing and had a load that acquires, the loop is taken
/// to wait for another thread, and stops until something that it read is written.
pub fn relax() {
    request(Request::Relax);
}

/// Ends the caller's preparations. Those are made in one order only, and the search begins once each
/// thread has lined up or has to wait.
pub fn line_up() {
    request(Request::LineUp);
}
