//! The untrusted relay and init that run inside Linux.
