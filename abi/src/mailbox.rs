//! Messages between the agent and the monitor's runtime.
