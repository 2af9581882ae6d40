//! The files that an owner makes for a device: its [`identity`], its [`card`], and [`signed`] policies,
//! [`payload`]s, [`program`]s and [`bundle`]s.
//!
//! Files of these formats are in the field, so a later release has to go on reading them. This crate
//! only splits them into fields. `bartizan-loader` and the monitor's runtime verify signatures.

pub mod bundle;
pub mod card;
pub mod identity;
pub mod payload;
pub mod program;
pub mod route;
pub mod signed;
