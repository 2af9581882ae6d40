//! The authenticated channel between a monitor and its proxy.
