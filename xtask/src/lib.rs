//! Builds, runs, lints and measures the workspace.
