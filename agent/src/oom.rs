//! Keeps the agent's services running while Linux is out of memory.

use std::fs;

use anyhow::{Context, Result};
use nix::sys::mman::{MlockAllFlags, mlockall};

/// Exempts this process from the OOM killer. A child would inherit that, so only a service that
/// starts no program calls this, and nothing does it on a service's behalf.
pub fn exempt() -> Result<()> {
    fs::write("/proc/self/oom_score_adj", "-1000").context("cannot escape the OOM killer")?;
    // Before Linux kills anything it drops the pages of programs, which then crawl.
    mlockall(MlockAllFlags::MCL_CURRENT).context("cannot lock its code in memory")
}
