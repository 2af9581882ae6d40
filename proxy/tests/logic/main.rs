//! The proxy's decisions, without sockets or clocks.

mod causes;
mod filter;
#[path = "../frames/mod.rs"]
mod frames;
mod gate;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 1000,
        ..Config::default()
    }
}
