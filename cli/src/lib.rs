//! The host tool that checks, packs and runs systems.
