//! From statements to numbered types, classes and rules.

use std::collections::{BTreeMap, BTreeSet};

use super::parse::{self, Set, Statements, Word};
use super::{Error, Hint, Kind, Place, Result, Rule};
use crate::class::{BUILT_IN, Class};
use crate::table::{MAX_TYPES, Type};

/// A policy whose every name has a meaning.
#[derive(Default)]
pub struct Resolved<'a> {
    /// In rising order, which gives them their numbers.
    pub types: Vec<Word<'a>>,
    pub permissive: BTreeSet<Type>,
    /// By number. Those kept for the hypervisor's future have no name.
    pub classes: Vec<ClassInfo<'a>>,
    pub rules: Vec<Rule>,
    attributes: BTreeMap<&'a str, BTreeSet<Type>>,
}

#[derive(Default)]
pub struct ClassInfo<'a> {
    pub name: &'a str,
    /// By bit.
    pub permissions: Vec<&'a str>,
    /// The permissions that the policy lists, which may be only some of the hypervisor's. `None` if
    /// it does not declare the class.
    listed: Option<u32>,
}

pub fn resolve<'a>(statements: &Statements<'a>) -> Result<Resolved<'a>> {
    let mut resolved = Resolved::default();
    resolved.declare_classes(statements)?;
    resolved.declare_types(statements)?;
    for word in &statements.mentioned {
        resolved.members(word)?;
    }
    for rule in &statements.rules {
        let rule = resolved.rule(rule)?;
        resolved.rules.push(rule);
    }
    Ok(resolved)
}

fn unknown<'n>(message: String, word: &Word, choices: impl IntoIterator<Item = &'n str>) -> Error {
    let choices = choices.into_iter().map(str::to_owned).collect();
    Error::new(message, &word.place, Hint::Choices(choices))
}

fn all_differ<'w, 'a: 'w>(words: impl IntoIterator<Item = &'w Word<'a>>) -> Result<()> {
    let mut words = Vec::from_iter(words);
    words.sort_by_key(|word| word.place.start);
    let mut seen = BTreeMap::<&str, &Place>::new();
    for word in words {
        if let Some(first) = seen.insert(word.text, &word.place) {
            let message = format!("`{}` is declared twice", word.text);
            let hint = Hint::Against(first.clone(), "first declared here");
            return Err(Error::new(message, &word.place, hint));
        }
    }
    Ok(())
}

fn at_most(limit: usize, what: &str, words: &[&Word]) -> Result<()> {
    words.get(limit).map_or(Ok(()), |word| {
        let message = format!("there can be at most {limit} {what}");
        Err(Error::help(message, &word.place, "this is one too many"))
    })
}

/// Refuses a `-`, which only a set of types can have.
fn no_exclusions(set: &Set) -> Result<()> {
    set.excluded.first().map_or(Ok(()), |word| {
        let message = "only a type can be left out with `-`";
        Err(Error::help(message, &word.place, "list the others"))
    })
}

impl ClassInfo<'_> {
    /// The mask of a permission, which has to be one of `among`.
    fn find(&self, word: &Word, among: u32) -> Result<u32> {
        let named = self
            .permissions
            .iter()
            .zip(0..)
            .map(|(&name, bit)| (name, 1 << bit));
        let mut choices = named.filter(|(_, mask)| among & mask != 0);
        let found = choices.clone().find(|(name, _)| *name == word.text);
        found.map(|(_, mask)| mask).ok_or_else(|| {
            let message = format!("class `{}` has no permission `{}`", self.name, word.text);
            unknown(message, word, choices.by_ref().map(|(name, _)| name))
        })
    }
}

impl<'a> Resolved<'a> {
    fn declare_classes(&mut self, statements: &Statements<'a>) -> Result<()> {
        all_differ(&statements.classes)?;
        all_differ(statements.permissions.iter().map(|(class, _)| class))?;
        self.classes = Vec::from_iter(BUILT_IN.iter().map(|&(name, permissions)| ClassInfo {
            name,
            permissions: permissions.to_vec(),
            listed: None,
        }));
        self.classes
            .resize_with(Class::FIRST_GUEST, ClassInfo::default);
        let mut guests = Vec::new();
        for word in &statements.classes {
            match self.classes.iter_mut().find(|info| info.name == word.text) {
                Some(info) => info.listed = Some(0),
                None => guests.push(word),
            }
        }
        let room = Class::LIMIT - Class::FIRST_GUEST;
        at_most(room, "classes beside the hypervisor's", &guests)?;
        self.classes.extend(guests.iter().map(|word| ClassInfo {
            name: word.text,
            permissions: Vec::new(),
            listed: Some(0),
        }));

        for (name, words) in &statements.permissions {
            all_differ(words)?;
            at_most(
                Class::PERMISSIONS,
                "permissions in a class",
                &Vec::from_iter(words),
            )?;
            let index = usize::from(self.class(name)?.0);
            let info = &mut self.classes[index];
            if index >= Class::FIRST_GUEST {
                info.permissions = words.iter().map(|word| word.text).collect();
                info.permissions.sort_by_key(|&name| name != Class::DECIDE);
            }
            let masks = words.iter().map(|word| info.find(word, u32::MAX));
            info.listed = Some(masks.sum::<Result<u32>>()?);
        }
        Ok(())
    }

    fn declare_types(&mut self, statements: &Statements<'a>) -> Result<()> {
        all_differ(statements.types.iter().chain(&statements.attributes))?;
        at_most(MAX_TYPES, "types", &Vec::from_iter(&statements.types))?;
        self.types = statements.types.clone();
        self.types.sort_by_key(|word| word.text);
        let attributes = statements.attributes.iter();
        self.attributes = attributes
            .map(|word| (word.text, BTreeSet::new()))
            .collect();
        for (member, word) in &statements.memberships {
            let member = self.one_type(member)?;
            let Some(members) = self.attributes.get_mut(word.text) else {
                let message = format!("there is no attribute `{}`", word.text);
                return Err(unknown(message, word, self.attributes.keys().copied()));
            };
            members.insert(member);
        }
        for word in &statements.permissive {
            self.permissive.insert(self.one_type(word)?);
        }
        Ok(())
    }

    fn class(&self, word: &Word) -> Result<Class> {
        let declared = |info: &&ClassInfo| info.listed.is_some();
        match self.classes.iter().position(|info| info.name == word.text) {
            Some(index) if declared(&&self.classes[index]) => Ok(Class(index as u8)),
            Some(_) => {
                let message = format!("the policy does not declare class `{}`", word.text);
                Err(Error::help(
                    message,
                    &word.place,
                    format!("add `class {}`", word.text),
                ))
            }
            None => {
                let choices = self.classes.iter().filter(declared).map(|info| info.name);
                Err(unknown(
                    format!("there is no class `{}`", word.text),
                    word,
                    choices,
                ))
            }
        }
    }

    fn one_type(&self, word: &Word) -> Result<Type> {
        match self
            .types
            .binary_search_by_key(&word.text, |other| other.text)
        {
            Ok(index) => Ok(Type(index as u16)),
            Err(_) if self.attributes.contains_key(word.text) => {
                let message = format!("`{}` is an attribute", word.text);
                Err(Error::help(message, &word.place, "name a type here"))
            }
            Err(_) => {
                let types = self.types.iter().map(|other| other.text);
                let choices = types.chain(self.attributes.keys().copied());
                Err(unknown(
                    format!("there is no type `{}`", word.text),
                    word,
                    choices,
                ))
            }
        }
    }

    fn members(&self, word: &Word) -> Result<BTreeSet<Type>> {
        match self.attributes.get(word.text) {
            Some(members) => Ok(members.clone()),
            None => Ok([self.one_type(word)?].into()),
        }
    }

    /// The types in `set`, with `self` left to the caller.
    fn types(&self, set: &Set, kind: Kind) -> Result<BTreeSet<Type>> {
        let mut types = BTreeSet::new();
        for word in set.included.iter().filter(|word| !word.is_self()) {
            types.extend(self.members(word)?);
        }
        for word in &set.excluded {
            types = &types - &self.members(word)?;
        }
        match &set.complement {
            None => Ok(types),
            Some(_) if kind == Kind::NeverAllow => {
                let all = (0..self.types.len() as u16).map(Type);
                Ok(all.filter(|other| !types.contains(other)).collect())
            }
            Some(mark) => {
                let message = format!("only `neverallow` can use `{}` for types", mark.text);
                let help = "give the types an attribute, and write { ATTRIBUTE -TYPE }";
                Err(Error::help(message, &mark.place, help))
            }
        }
    }

    fn rule(&self, rule: &parse::Rule) -> Result<Rule> {
        let own = |set: &Set| {
            set.included
                .iter()
                .find(|w| w.is_self())
                .map(|w| w.place.clone())
        };
        let to_self = own(&rule.targets);
        let complemented = to_self
            .clone()
            .filter(|_| rule.targets.complement.is_some());
        if let Some(place) = own(&rule.sources).or(complemented) {
            let help = "it can only be a target, and not after `~`";
            return Err(Error::help("`self` cannot stand here", &place, help));
        }
        let sources = self.types(&rule.sources, rule.kind)?;
        let targets = self.types(&rule.targets, rule.kind)?;

        no_exclusions(&rule.classes)?;
        no_exclusions(&rule.permissions)?;
        if let Some(mark) = &rule.classes.complement {
            let message = format!("`{}` cannot stand for classes", mark.text);
            return Err(Error::help(message, &mark.place, "list them"));
        }
        let mut permissions = Vec::new();
        for word in &rule.classes.included {
            let class = self.class(word)?;
            let info = &self.classes[usize::from(class.0)];
            let listed = info.listed.unwrap_or(0);
            let mut mask = 0;
            for word in &rule.permissions.included {
                mask |= info.find(word, listed)?;
            }
            if rule.permissions.complement.is_some() {
                mask ^= listed;
            }
            if mask != 0 && !permissions.contains(&(class, mask)) {
                permissions.push((class, mask));
            }
        }
        Ok(Rule {
            kind: rule.kind,
            place: rule.place.clone(),
            sources,
            targets,
            to_self: to_self.is_some(),
            permissions,
        })
    }
}
