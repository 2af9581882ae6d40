//! Runs a benchmark of the proxy in network namespaces of its own.
//!
//! The simulated devices have to be optimised too, so this program runs again as a release build, inside.

use std::{env, fs};

use anyhow::Result;
use bartizan_harness::namespace;
use bartizan_process::command;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::optimised;

/// Where the figures come back in.
const RESULTS: &str = "BARTIZAN_BENCH_RESULTS";

/// Does the `work` of the benchmark `name` inside, after `prepare` has fetched what it needs. Only the
/// process outside gets the result.
pub fn run<T: Serialize + DeserializeOwned>(
    name: &str,
    prepare: impl FnOnce() -> Result<()>,
    work: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    if let Some(results) = env::var_os(RESULTS) {
        namespace::ip("link set lo up")?;
        fs::write(results, serde_json::to_vec(&work()?)?)?;
        return Ok(None);
    }
    optimised("bartizan-proxy")?;
    prepare()?;
    let results = tempfile::NamedTempFile::new()?;
    let mut again = namespace::enter(&optimised("xtask")?)?;
    command::shown(again.args(["bench", name]).env(RESULTS, results.path()))?;
    Ok(Some(serde_json::from_reader(results)?))
}
