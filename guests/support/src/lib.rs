//! Start-up code and drivers for bare-metal guests.
