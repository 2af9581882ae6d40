//! The call by which a release's monitor tries, commits and ends a boot, and borrows the card.

/// The monitor of a release only, if it may restart the domain that relays for it. Does the
/// [`operation`] in `x1`.
pub const BOARD: u32 = 0xC600_000D;

/// Values of `x1`.
pub mod operation {
    /// Returns 1 if the boot loader took the spare slot, and adds 2 if it was told to try that once.
    pub const BOOTED: u64 = 0;
    /// Ends the trial. Its deadline is lifted, and a run that ends turns the board off again.
    pub const COMMIT: u64 = 1;
    /// Resets the board.
    pub const RESET: u64 = 2;
    /// Turns the board off, or in a trial resets it.
    pub const POWER_OFF: u64 = 3;
    /// Asks for the card's controller, which its owner gives up between two of its requests. Returns
    /// the card's address on its bus, or 0 if the owner has not selected one. After
    /// [`Again`](crate::call::Error::Again) the caller has to ask again, or else [`RETURN_CARD`].
    pub const BORROW_CARD: u64 = 4;
    /// Likewise, whatever the owner is in the middle of. The card may then be in any state.
    pub const SEIZE_CARD: u64 = 5;
    /// Gives the controller back, with its settings as they were.
    pub const RETURN_CARD: u64 = 6;
}

/// How long a run goes on after a release's base has powered off, in milliseconds. Its monitor needs
/// that time to store a verdict, which Linux could otherwise outrun. Linux can withhold the card for five
/// seconds of it.
pub const POWER_OFF_DELAY: u64 = 8000;
