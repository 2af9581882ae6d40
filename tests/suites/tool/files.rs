//! No command loses a user's data: not by what it replaces, not when it is cut short, and not by
//! ceasing to read what an earlier release wrote.

mod cards;
mod interrupted;
mod oversized;
mod replacing;
mod rig;
mod samples;
mod snapshot;
