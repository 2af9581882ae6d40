//! Messages between the monitor's runtime and the proxy.
