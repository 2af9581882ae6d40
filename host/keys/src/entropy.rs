//! The one source of random bytes for keys, tokens and nonces.

use std::io;

/// Bytes from the system's random source. There is no fallback.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| io::Error::other(format!("the system gives no entropy: {error}")))?;
    Ok(bytes)
}
