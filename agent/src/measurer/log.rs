//! The measurer's side of the hypervisor's measurement list.
//!
//! It remembers what it has sent, so that each content is listed once. That memory is only a cache:
//! the list itself is out of Linux's reach.

use std::collections::HashSet;

use anyhow::{Context, Error, Result};
use bartizan_abi::control::{CALLER, Refusal, Request};
use bartizan_abi::measure::{self, Digest, EXTEND, JUDGE, MAX_NAME};
use regex_lite::Regex;

use crate::control::{self, Control};
use crate::say;

/// The most digests that are remembered as listed. Past it, some are listed again.
const MAX_LISTED: usize = 1 << 16;
/// Stands for whatever runs from a file system that cannot be watched. No allow-list has it.
const UNKNOWN: Digest = [0xFF; _];
/// What follows the path of such a file system.
const UNWATCHED: &[u8] = b"/(not watched)";

pub struct MeasurementLog {
    control: Control,
    excludes: Vec<Regex>,
    /// Each digest that has been listed, and whether it was judged then.
    listed: HashSet<(Digest, bool)>,
    refused: HashSet<Digest>,
    unwatched: HashSet<Vec<u8>>,
}

impl MeasurementLog {
    /// Opens the measurer's port. From here on, the end of this process is a finding.
    pub fn open(excludes: &[String]) -> Result<Self> {
        let compile = |pattern: &String| {
            Regex::new(pattern).with_context(|| format!("cannot use the exclude {pattern:?}"))
        };
        Ok(Self {
            excludes: excludes.iter().map(compile).collect::<Result<_>>()?,
            control: Control::dedicated(measure::PORT)
                .context("does the system file have [measurement]?")?,
            listed: HashSet::new(),
            refused: HashSet::new(),
            unwatched: HashSet::new(),
        })
    }

    /// Has the hypervisor list `digest`, unless it has already, and judge it if it `is_code`.
    pub fn list(
        &mut self,
        digest: Digest,
        path: impl FnOnce() -> nix::Result<Vec<u8>>,
        is_code: bool,
    ) -> Result<Digest> {
        if self.listed.contains(&(digest, true)) {
            return Ok(digest);
        }
        let path = path()?;
        let text = String::from_utf8_lossy(&path);
        let matches = |exclude: &Regex| exclude.find(&text).is_some_and(|found| found.start() == 0);
        let is_excluded = self.excludes.iter().any(matches);
        let is_judged = is_code && !is_excluded;
        if is_judged && self.refused.contains(&digest) {
            return Err(Refusal::NotAllowed.into());
        }
        if self.listed.contains(&(digest, is_judged)) {
            return Ok(digest);
        }
        if self.listed.len() + self.refused.len() >= MAX_LISTED {
            self.listed.clear();
            self.refused.clear();
        }
        let extended = self.extend(&digest, &path, is_judged);
        match extended.as_ref().map_err(control::refusal) {
            Ok(()) => _ = self.listed.insert((digest, is_judged)),
            Err(Some(Refusal::NotAllowed)) => {
                say!("refused {}: {}", path.escape_ascii(), Refusal::NotAllowed);
                self.refused.insert(digest);
            }
            Err(_) => {}
        }
        extended.map(|()| digest)
    }

    /// Lists the mounts that cannot be watched, each once. The proxy then judges them as it would an
    /// unknown program there.
    pub fn list_unwatched(&mut self, mounts: &[(Vec<u8>, Error)]) -> Result<()> {
        for (path, error) in mounts {
            if self.unwatched.insert(path.clone()) {
                say!(
                    "cannot measure the programs in {}: {error:#}",
                    path.escape_ascii()
                );
                let start = &path[..path.len().min(MAX_NAME - UNWATCHED.len())];
                self.extend(&UNKNOWN, &[start, UNWATCHED].concat(), false)?;
            }
        }
        Ok(())
    }

    fn extend(&mut self, digest: &Digest, path: &[u8], is_judged: bool) -> Result<()> {
        let argument = if is_judged { JUDGE } else { 0 };
        let request = Request {
            argument,
            ..control::request(EXTEND, CALLER)
        };
        self.control
            .request(request, &[digest, path].concat())
            .map(drop)
    }
}
