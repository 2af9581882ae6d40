//! Cuts a device off the network when its monitor stops vouching for it.
