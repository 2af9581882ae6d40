//! Answers a [`Question`] that one of Linux's hooks has stored the address of.
//!
//! The question is copied before it is read, through the guest's own translation and only from its
//! own RAM.

use bartizan_abi::hooks::{IS_LISTED, NO, PATH_ROOM, Question, UNANSWERED, YES};
use bartizan_abi::image::PAGE;
use bartizan_abi::measure::Digest;
use zerocopy::{FromZeros, IntoBytes};

use super::Measurements;
use crate::domain::Domain;
use crate::platform::{LoadedGuest, Platform};
use crate::policy::Caller;

impl<P: Platform> Measurements<P> {
    /// `None` if there is no question at the virtual address `at`.
    #[inline(never)]
    pub fn answer(&self, caller: Caller<P>, at: u64) -> Option<()> {
        let domain = caller.domain;
        let mut question = Question::new_zeroed();
        read(domain, at, question.as_mut_bytes())?;
        (question.answer == UNANSWERED && at.is_multiple_of(8)).then_some(())?;
        let may_run = if question.argument == IS_LISTED {
            self.0.as_ref()?.lock().has_admitted(&question.digest)
        } else {
            let mut request = [0; size_of::<Digest>() + PATH_ROOM];
            let (digest, path) = request.split_at_mut(size_of::<Digest>());
            digest.copy_from_slice(&question.digest);
            read(domain, at.wrapping_add(size_of::<Question>() as u64), path)?;
            let length = digest.len() + path.iter().position(|&byte| byte == 0)?;
            (self.extend(caller, question.argument, &request[..length])).is_ok()
        };
        let answer = if may_run { YES } else { NO };
        domain.ram().put(P::Cpu::translate(at)?, answer).ok()
    }
}

/// Copies up to a page from a virtual address.
fn read<P: Platform>(domain: &Domain<P>, from: u64, into: &mut [u8]) -> Option<()> {
    let length = into.len().min((PAGE - from % PAGE) as usize);
    let (first, second) = into.split_at_mut(length);
    for (from, part) in [(from, first), (from.wrapping_add(length as u64), second)] {
        if !part.is_empty() {
            domain.ram().read(P::Cpu::translate(from)?, part).ok()?;
        }
    }
    Some(())
}
