//! What stands in for `spin::mutex`. A search gives a lock to its waiters in every order, fair or not.

use std::ops::{Deref, DerefMut};
use std::panic::Location;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use spin::{RelaxStrategy, mutex as real};

use crate::thread::{self, Access, Request, Step};

pub use self::{TicketMutex as SpinMutex, TicketMutexGuard as SpinMutexGuard};

/// As [`spin::mutex::TicketMutex`].
pub struct TicketMutex<T, R>(real::TicketMutex<T, R>);

/// A lock that is held.
pub struct TicketMutexGuard<'a, T, R> {
    held: real::TicketMutexGuard<'a, T, R>,
    unlock: Step,
}

#[allow(missing_docs)]
impl<T, R> TicketMutex<T, R> {
    pub const fn new(value: T) -> Self {
        Self(real::TicketMutex::new(value))
    }

    #[track_caller]
    pub fn lock(&self) -> TicketMutexGuard<'_, T, R>
    where
        R: RelaxStrategy,
    {
        thread::step(self.object(), Access::Lock, Acquire);
        self.guard(self.0.lock())
    }

    #[track_caller]
    pub fn try_lock(&self) -> Option<TicketMutexGuard<'_, T, R>> {
        thread::step(self.object(), Access::TryLock, Acquire);
        Some(self.guard(self.0.try_lock()?))
    }

    #[track_caller]
    pub fn is_locked(&self) -> bool {
        thread::step(self.object(), Access::Load, Relaxed);
        self.0.is_locked()
    }

    fn object(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[track_caller]
    fn guard<'a>(&self, held: real::TicketMutexGuard<'a, T, R>) -> TicketMutexGuard<'a, T, R> {
        let unlock = Step {
            object: self.object(),
            access: Access::Unlock,
            order: Release,
            at: Location::caller(),
        };
        TicketMutexGuard { held, unlock }
    }
}

impl<T: Default, R> Default for TicketMutex<T, R> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T, R> Deref for TicketMutexGuard<'_, T, R> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.held
    }
}

impl<T, R> DerefMut for TicketMutexGuard<'_, T, R> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.held
    }
}

impl<T, R> Drop for TicketMutexGuard<'_, T, R> {
    fn drop(&mut self) {
        thread::request(Request::Step(self.unlock));
    }
}
