//! What `pack` hands to the monitor's runtime.
