//! Splits a command line as Linux does. It has two parsers, which disagree about quotes.

use std::fmt;

/// One word that is meant for the kernel, without its quotes.
#[derive(Debug, PartialEq)]
pub struct Parameter {
    pub name: String,
    pub value: Option<String>,
}

impl Parameter {
    /// Whether it is called `name`. In a name, Linux takes `-` for `_`.
    pub fn is(&self, name: &str) -> bool {
        self.name.replace('-', "_") == name
    }

    /// Its value, or nothing.
    pub fn text(&self) -> &str {
        self.value.as_deref().unwrap_or_default()
    }

    /// Quotes may enclose the whole word or its value. Any others stay.
    fn new(word: &[u8]) -> Self {
        let word = String::from_utf8_lossy(word);
        let unquoted = word.strip_prefix('"');
        let word = unquoted.map_or(&*word, without_closing_quote);
        let Some((name, value)) = word.split_once('=') else {
            let name = word.to_owned();
            let value = None;
            return Self { name, value };
        };
        let value = value.strip_prefix('"').map_or(value, without_closing_quote);
        Self {
            name: name.to_owned(),
            value: Some(value.to_owned()),
        }
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        (self.value.iter()).try_for_each(|value| write!(f, "={value}"))
    }
}

fn without_closing_quote(text: &str) -> &str {
    text.strip_suffix('"').unwrap_or(text)
}

/// Linux reads Latin-1, whose no-break space is also the last byte of UTF-8's.
fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r' | 0xA0)
}

/// The kernel's parameters, as `parse_args` in `kernel/params.c` finds them. What follows a `--` is
/// for init.
pub fn parameters(line: &str) -> Vec<Parameter> {
    let mut is_quoted = false;
    let words = line.as_bytes().split(|byte| {
        is_quoted ^= *byte == b'"';
        !is_quoted && is_space(byte)
    });
    (words.filter(|word| !word.is_empty()).map(Parameter::new))
        .take_while(|word| word.name != "--" || word.value.is_some())
        .collect()
}

/// The words that `arch/arm64/kernel/pi/idreg-override.c` finds before the MMU is on. It knows no
/// quotes, and takes every `-` for `_`.
pub fn early_words(line: &str) -> impl Iterator<Item = String> {
    (line.as_bytes().split(is_space))
        .take_while(|word| word != b"--")
        .map(|word| String::from_utf8_lossy(word).replace('-', "_"))
}
