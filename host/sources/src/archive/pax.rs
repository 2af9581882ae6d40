//! A member's PAX records, each of which is `LENGTH KEY=VALUE` and a line break.
//!
//! The `tar` library splits them at line breaks, and so loses a name that has one, or that follows
//! a binary attribute that ends in one. This goes by the lengths.

use anyhow::{Context, Result};
use tar::{EntryType, Header};

use super::BLOCK;

#[derive(Default)]
pub struct Records<'a>(Vec<(&'a [u8], &'a [u8])>);

impl<'a> Records<'a> {
    /// Finds them in the `blocks` that come before a member's data.
    pub fn among(mut blocks: &'a [u8]) -> Result<Self> {
        const DAMAGED: &str = "it has a damaged PAX header";
        while let Some(header) = blocks.split_off(..BLOCK as usize) {
            let header = Header::from_byte_slice(header);
            let kind = header.entry_type();
            if !(kind == EntryType::XHeader || kind.is_gnu_longname() || kind.is_gnu_longlink()) {
                break;
            }
            let size = usize::try_from(header.entry_size()?)?;
            let data = blocks.get(..size).context(DAMAGED)?;
            if kind == EntryType::XHeader {
                return Self::parse(data).context(DAMAGED);
            }
            let padded = size.next_multiple_of(BLOCK as usize);
            blocks = blocks.get(padded..).context(DAMAGED)?;
        }
        Ok(Self::default())
    }

    fn parse(mut data: &'a [u8]) -> Option<Self> {
        let mut records = Vec::new();
        while !data.is_empty() {
            let space = data.iter().position(|&byte| byte == b' ')?;
            let length = usize::try_from(number(&data[..space])?).ok()?;
            let record = data.split_off(..length)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            records.push((&record[..equals], &record[equals + 1..]));
        }
        Some(Self(records))
    }

    /// Each value of `key`, in order.
    pub fn all(&self, key: &str) -> impl Iterator<Item = &'a [u8]> {
        let records = self.0.iter().filter(|record| record.0 == key.as_bytes());
        records.map(|record| record.1)
    }

    /// The value of `key` that counts, which is the last.
    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        self.all(key).last()
    }
}

/// The value of decimal `digits`.
pub fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}
