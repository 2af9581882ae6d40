//! The compiler, from SELinux's policy language to a [`Table`].
//!
//! `parse` makes statements of the text, `resolve` gives their names meanings, and `emit` expands
//! the rules into the table.

mod emit;
mod parse;
mod resolve;

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::ops::Range;

use zerocopy::IntoBytes;

use crate::class::{Class, Permission};
use crate::table::{Table, Type};

/// A range of bytes in a policy's text.
pub type Place = Range<usize>;

/// Why a policy does not compile.
#[derive(Clone, Debug)]
pub struct Error {
    /// What is wrong.
    pub message: String,
    /// The text at fault.
    pub place: Place,
    /// What would help to mend it.
    pub hint: Hint,
}

/// The second half of an [`Error`].
#[derive(Clone, Debug)]
pub enum Hint {
    /// Advice.
    Help(String),
    /// What the word at fault could have been.
    Choices(Vec<String>),
    /// The other side of a conflict.
    Against(Place, &'static str),
}

impl Error {
    fn new(message: impl Display, place: &Place, hint: Hint) -> Self {
        Self {
            message: message.to_string(),
            place: place.clone(),
            hint,
        }
    }

    fn help(message: impl Display, place: &Place, help: impl Display) -> Self {
        Self::new(message, place, Hint::Help(help.to_string()))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

type Result<T> = std::result::Result<T, Error>;

/// What a rule does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Allows.
    Allow,
    /// Logs what is allowed.
    AuditAllow,
    /// Keeps a denial out of the log.
    DontAudit,
    /// Forbids any rule to allow.
    NeverAllow,
}

/// A rule, with its attributes expanded.
#[derive(Clone, Debug)]
pub struct Rule {
    /// What it does.
    pub kind: Kind,
    /// The whole statement.
    pub place: Place,
    sources: BTreeSet<Type>,
    targets: BTreeSet<Type>,
    /// Each source is also its own target.
    to_self: bool,
    permissions: Vec<(Class, u32)>,
}

impl Rule {
    fn reaches(&self, source: Type, target: Type) -> bool {
        self.sources.contains(&source)
            && (self.targets.contains(&target) || self.to_self && source == target)
    }

    fn mask(&self, class: Class) -> u32 {
        let found = self.permissions.iter().find(|(other, _)| *other == class);
        found.map_or(0, |&(_, mask)| mask)
    }
}

/// A policy that has compiled.
#[derive(Clone, Debug)]
pub struct Policy {
    rules: Vec<Rule>,
    words: Vec<u32>,
}

impl Policy {
    /// Compiles `text`.
    pub fn compile(text: &str) -> Result<Self> {
        let resolved = resolve::resolve(&parse::parse(text)?)?;
        let words = emit::emit(&resolved)?;
        emit::check_assertions(&resolved)?;
        let rules = resolved.rules;
        Ok(Self { rules, words })
    }

    /// The table, to ask.
    pub fn table(&self) -> Table<'_> {
        Table::new(&self.words).expect("the compiler made it")
    }

    /// The table, to store.
    pub fn bytes(&self) -> &[u8] {
        self.words.as_bytes()
    }

    /// Every rule that speaks of an action, in the order of the text.
    pub fn rules(
        &self,
        source: Type,
        target: Type,
        permission: Permission,
    ) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| {
            rule.reaches(source, target) && rule.mask(permission.class) & permission.mask() != 0
        })
    }
}
