//! A TOML document whose every key and value remembers where it was written.

use std::cell::RefCell;
use std::time::Duration;

use bartizan_files::spelling::typo_distance;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result, error, every};
use crate::source::{Located, Place, Source};
use crate::units;

/// A system file that is valid TOML.
pub(crate) struct Document<'a> {
    pub(super) source: &'a Source,
    root: Spanned<DeTable<'a>>,
}

impl<'a> Document<'a> {
    pub fn parse(source: &'a Source) -> Result<Self> {
        let root = parse(&source.text)?;
        Ok(Self { source, root })
    }

    /// Its top-level table.
    pub(super) fn top(&self) -> Table<'_> {
        Table::new("the system file", 0..0, self.root.get_ref())
    }
}

/// Parses `text`, and explains the mistakes that come from outside TOML.
fn parse(text: &str) -> Result<Spanned<DeTable<'_>>> {
    let (document, causes) = DeTable::parse_recoverable(text);
    let mut causes = Vec::from_iter(causes.iter().map(|cause| {
        let place = cause.span().unwrap_or_default();
        let before = &text[..text.floor_char_boundary(place.start)];
        (before.rfind('\n').map_or(0, |end| end + 1), place, cause)
    }));
    // One typing error can upset the rest of its line in several ways.
    causes.sort_by_key(|(line, ..)| *line);
    causes.dedup_by_key(|(line, ..)| *line);
    let errors = causes.into_iter().map(|(line, place, cause)| {
        let line = text[line..].lines().next().unwrap_or_default();
        let error = error!("this is not valid TOML: {}", cause.message()).at(&place);
        Err::<(), _>(if line.contains(['“', '”', '‘', '’']) {
            error.help("use straight quotes")
        } else if line.contains('\u{A0}') {
            error.help("this line has a non-breaking space")
        } else if line.contains('\\') {
            error.help("write paths with `/`, or in 'single quotes'")
        } else if line.contains('=') && !line.contains(['"', '\'', '[']) {
            error.help(r#"names, sizes and ranges go in quotes, as in memory = "16MiB""#)
        } else {
            error
        })
    });
    every(errors).map(|_| document)
}

/// A table, with its entries in the order of the file.
pub(super) struct Table<'a> {
    /// How messages refer to it.
    title: String,
    place: Place,
    pub entries: Vec<Entry<'a>>,
    /// The keys that [`Self::allow`] has refused.
    unknown: RefCell<Vec<&'a str>>,
}

/// A key and its value, or one item of that value.
#[derive(Clone)]
pub(super) struct Entry<'a> {
    pub key: &'a str,
    pub key_place: Place,
    pub place: Place,
    value: &'a DeValue<'a>,
}

impl<'a> Table<'a> {
    pub fn new(title: impl Into<String>, place: Place, table: &'a DeTable<'a>) -> Self {
        let entries = table.iter().map(|(key, value)| Entry {
            key: key.get_ref(),
            key_place: key.span(),
            place: value.span(),
            value: value.get_ref(),
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|entry| entry.key_place.start);
        Self {
            title: title.into(),
            place,
            entries,
            unknown: RefCell::default(),
        }
    }

    /// Refuses every key but `keys`.
    pub fn allow(&self, keys: &[&str]) -> Result<()> {
        let unknown = self.entries.iter().filter(|e| !keys.contains(&e.key));
        let errors = unknown.map(|entry| {
            self.unknown.borrow_mut().push(entry.key);
            Err::<(), _>(
                error!("unknown key `{}` in {}", entry.key, self.title)
                    .at(&entry.key_place)
                    .suggest(entry.key, keys.iter().copied()),
            )
        });
        every(errors).map(drop)
    }

    pub fn get(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    /// Reads the value of `key`, if there is one. Errors point at it.
    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Entry<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        let read = |entry| read(entry).map_err(|error| error.at(&entry.place));
        self.get(key).map(read).transpose()
    }

    /// Reads the value of `key`. If there is none, the error offers `example`.
    pub fn required<T>(
        &self,
        key: &str,
        example: &str,
        read: impl FnOnce(&Entry<'a>) -> Result<T>,
    ) -> Result<Located<T>> {
        let value = self.optional(key, |entry| Ok(entry.locate(read(entry)?)))?;
        value.ok_or_else(|| {
            if (self.unknown.borrow().iter()).any(|typed| typo_distance(typed, key).is_some()) {
                return Error::consequence();
            }
            error!("{} has no `{key}`", self.title)
                .at(&self.place)
                .help(format!("add a line such as {key} = {example}"))
        })
    }
}

impl<'a> Entry<'a> {
    pub fn locate<T>(&self, value: T) -> Located<T> {
        let place = self.place.clone();
        Located { value, place }
    }

    fn expected(&self, what: &str) -> Error {
        let found = self.value.type_str();
        error!("`{}` needs {what}, not this {found}", self.key).at(&self.place)
    }

    pub fn table(&self, title: impl Into<String>) -> Result<Table<'a>> {
        let table = self
            .value
            .as_table()
            .ok_or_else(|| self.expected("a table"))?;
        Ok(Table::new(title, self.key_place.clone(), table))
    }

    /// The items of an array. Any other value is a list of one.
    pub fn items(&self) -> Vec<Self> {
        let item = |item: &'a Spanned<DeValue<'a>>| Self {
            place: item.span(),
            value: item.get_ref(),
            ..self.clone()
        };
        match self.value.as_array() {
            Some(array) => array.iter().map(item).collect(),
            None => vec![self.clone()],
        }
    }

    pub fn is_array(&self) -> bool {
        self.value.is_array()
    }

    pub fn is_false(&self) -> bool {
        self.value.as_bool() == Some(false)
    }

    pub fn boolean(&self) -> Result<bool> {
        let value = self.value.as_bool();
        value.ok_or_else(|| self.expected("true or false"))
    }

    pub fn text(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    /// A whole number, quoted or not.
    pub fn integer(&self) -> Result<u64> {
        let number = match self.value {
            DeValue::Integer(number) => u64::from_str_radix(number.as_str(), number.radix()).ok(),
            DeValue::String(text) => units::integer(text),
            _ => return Err(self.expected("a whole number")),
        };
        number.ok_or_else(|| {
            error!("`{}` needs a whole number, zero or more", self.key).at(&self.place)
        })
    }

    pub fn size(&self) -> Result<u64> {
        match self.value {
            DeValue::String(text) => units::size(text),
            DeValue::Integer(_) => self.integer(),
            _ => Err(self.expected(r#"a size such as "16MiB""#)),
        }
    }

    pub fn duration(&self) -> Result<Duration> {
        let text = self.value.as_str();
        units::duration(text.ok_or_else(|| self.expected(r#"a time such as "200ms""#))?)
    }

    /// The meaning of one of a few words, in any letter case.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text()?.trim();
        match choices
            .iter()
            .find(|(word, _)| word.eq_ignore_ascii_case(text))
        {
            Some(&(_, meaning)) => Ok(meaning),
            None => Err(error!("`{}` cannot be `{text}`", self.key)
                .at(&self.place)
                .suggest(text, choices.iter().map(|(word, _)| *word))),
        }
    }
}
