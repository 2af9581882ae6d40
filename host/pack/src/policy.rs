//! A compiled access-control policy, and questions about what it allows.
//!
//! A policy stands apart from any system: `bartizan policy` loads one without a system file. It
//! keeps its text, so that an answer or an error can cite the line.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bartizan_abi::policy::MAX_TABLE;
use bartizan_files::text::normalise;
use bartizan_havc::compile::{self, Hint, Kind};
use bartizan_havc::{Name, Type, Vector, table};

use crate::error::{Error, Result, error};
use crate::source::{Place, Source};
use crate::text;

const _: () = assert!(MAX_TABLE == table::MAX_BYTES);

/// A policy that has compiled, with its text.
pub struct Policy {
    source: Source,
    compiled: compile::Policy,
}

/// What a policy says of one action.
pub struct Ruling {
    /// Whether a rule allows it.
    pub allowed: bool,
    /// Whether its source's denials are not enforced.
    pub permissive: bool,
    /// Whether it is logged.
    pub logged: bool,
    /// Each rule that has a bearing, as `FILE:LINE: TEXT`.
    pub rules: Vec<String>,
}

impl Policy {
    /// Reads and compiles the policy at `path`.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&text::load(path)?, path)
    }

    /// Compiles `text` as if it were the file at `path`.
    pub fn parse(text: &str, path: impl Into<PathBuf>) -> Result<Self> {
        let source = Source::new(path.into(), normalise(text));
        match compile::Policy::compile(&source.text) {
            Ok(compiled) => Ok(Self { source, compiled }),
            Err(fault) => {
                let error = Error::new(fault.message).at(&fault.place);
                let error = match fault.hint {
                    Hint::Help(help) => error.help(help),
                    Hint::Against(place, label) => error.against(&place, label),
                    Hint::Choices(choices) => {
                        error.suggest(&source.text[fault.place], choices.iter().map(|c| &**c))
                    }
                };
                Err(error.within(&Arc::new(source)))
            }
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.source.path
    }

    /// Its text.
    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// Its compiled table.
    pub fn bytes(&self) -> &[u8] {
        self.compiled.bytes()
    }

    /// Whether any type's denials are not enforced.
    pub(crate) fn has_permissive_type(&self) -> bool {
        self.compiled.table().has_permissive_type()
    }

    /// Whether `source` may do `permission` of `class` to `target`, and by which rules.
    pub fn query(&self, [source, target, class, permission]: [&str; 4]) -> Result<Ruling> {
        let table = self.compiled.table();
        let source = self.find_type(source)?;
        let target = self.find_type(target)?;
        let found = Name::new(class).and_then(|name| table.find_class(&name));
        let Some(number) = found else {
            let error = error!("there is no class `{class}`");
            return Err(error.suggest(class, table.class_names().map(Name::as_str)));
        };
        let found = Name::new(permission).and_then(|name| table.find_permission(number, &name));
        let Some(permission) = found else {
            let choices = table.permission_names(number).unwrap_or_default();
            let error = error!("class `{class}` has no permission `{permission}`");
            return Err(error.suggest(permission, choices.iter().map(Name::as_str)));
        };

        let decision = table.decide(source, target, number);
        let allowed = decision.masks.allow & permission.mask() != 0;
        let rules = self.compiled.rules(source, target, permission);
        let rules = rules.filter(|r| matches!(r.kind, Kind::Allow | Kind::AuditAllow) == allowed);
        Ok(Ruling {
            allowed,
            permissive: decision.permissive,
            logged: Vector::from(decision).logs(permission),
            rules: rules.map(|rule| self.cite(&rule.place)).collect(),
        })
    }

    pub(crate) fn find_type(&self, name: &str) -> Result<Type> {
        let table = self.compiled.table();
        let found = Name::new(name).and_then(|name| table.find_type(&name));
        found.ok_or_else(|| {
            let error = error!("{} has no type `{name}`", self.source.path.display());
            error.suggest(name, table.type_names().map(Name::as_str))
        })
    }

    fn cite(&self, place: &Place) -> String {
        let Source { path, text, .. } = &self.source;
        let line = text[..place.start].matches('\n').count() + 1;
        let code = text[place.clone()]
            .lines()
            .flat_map(|line| line.split('#').next());
        let words = Vec::from_iter(code.flat_map(str::split_whitespace));
        format!("{}:{line}: {}", path.display(), words.join(" "))
    }
}
