//! An SD card on a standard host controller.

mod borrower;
pub mod card;
mod host;
pub mod registers;

pub use self::borrower::{Borrower, Failure};
pub use self::host::{Card, Host};
