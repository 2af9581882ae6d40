//! Finds what to watch in a Linux Image.
