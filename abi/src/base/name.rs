//! Names, which every format stores as ASCII in a field of fixed size, padded with zeros.

/// The text of a name that is padded with zeros, or `?` if it is not UTF-8.
pub fn unpadded(name: &[u8]) -> &str {
    let name = name.split(|&byte| byte == 0).next();
    name.and_then(|name| str::from_utf8(name).ok())
        .unwrap_or("?")
}
