//! From text to statements.
//!
//! The language is a subset of `checkpolicy`'s. Statements may come in any order, so that what
//! `audit2allow` prints can go at the end of a file.

use super::{Error, Hint, Kind, Place, Result};
use crate::table::Name;

/// The deepest that braces may nest.
const MAX_DEPTH: usize = 32;

const STATEMENTS: &str = "allow attribute auditallow class dontaudit neverallow permissive role \
    sid type typeattribute user";
/// The other statements of SELinux's language.
const UNSUPPORTED: &str = "allowxperm attribute_role auditallowxperm auditdeny bool category \
    common constrain default_range default_role default_type default_user dominance \
    dontauditxperm expandattribute fs_use_task fs_use_trans fs_use_xattr genfscon if level \
    mlsconstrain module netifcon neverallowxperm nodecon optional policycap portcon \
    range_transition require role_transition roleattribute sensitivity tunable type_change \
    type_member type_transition typealias typebounds validatetrans";
/// The other words that cannot be names.
const KEYWORDS: &str = "alias inherits roles self types";

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|other| other == word)
}

/// A name or a mark. At the end of the text it is empty.
#[derive(Clone, Debug)]
pub struct Word<'a> {
    pub text: &'a str,
    pub place: Place,
}

impl Word<'_> {
    /// A keyword may be all in capitals.
    fn keyword(&self) -> String {
        if self.text.bytes().any(|byte| byte.is_ascii_lowercase()) {
            self.text.to_owned()
        } else {
            self.text.to_ascii_lowercase()
        }
    }

    pub fn is_self(&self) -> bool {
        self.keyword() == "self"
    }
}

/// `a`, `{ a b -c }`, `~a` or `*`. The last is the complement of nothing.
#[derive(Debug, Default)]
pub struct Set<'a> {
    /// The `~` or `*`.
    pub complement: Option<Word<'a>>,
    pub included: Vec<Word<'a>>,
    pub excluded: Vec<Word<'a>>,
}

#[derive(Debug)]
pub struct Rule<'a> {
    pub kind: Kind,
    pub place: Place,
    pub sources: Set<'a>,
    pub targets: Set<'a>,
    pub classes: Set<'a>,
    pub permissions: Set<'a>,
}

/// A policy's statements, by kind.
#[derive(Debug, Default)]
pub struct Statements<'a> {
    /// `class NAME`
    pub classes: Vec<Word<'a>>,
    /// `class NAME { PERMISSIONS }`
    pub permissions: Vec<(Word<'a>, Vec<Word<'a>>)>,
    pub attributes: Vec<Word<'a>>,
    pub types: Vec<Word<'a>>,
    /// A type, and one of its attributes.
    pub memberships: Vec<(Word<'a>, Word<'a>)>,
    pub permissive: Vec<Word<'a>>,
    pub rules: Vec<Rule<'a>>,
    /// Types that roles and contexts name. They have to exist, and nothing else comes of them.
    pub mentioned: Vec<Word<'a>>,
}

pub fn parse(text: &str) -> Result<Statements<'_>> {
    let mut parser = Parser {
        words: split(text)?,
        next: 0,
        statements: Statements::default(),
    };
    while !parser.peek(0).text.is_empty() {
        parser.statement()?;
    }
    Ok(parser.statements)
}

fn split(text: &str) -> Result<Vec<Word<'_>>> {
    let mut words = Vec::new();
    let mut start = 0;
    while let Some(first) = text[start..].chars().next() {
        let rest = &text[start..];
        let length = match first {
            '#' => rest.find('\n').unwrap_or(rest.len()),
            '_' | 'a'..='z' | 'A'..='Z' | '0'..='9' => {
                rest.bytes().take_while(|&byte| Name::permits(byte)).count()
            }
            _ => first.len_utf8(),
        };
        let place = start..start + length;
        start = place.end;
        if first.is_ascii_graphic() && first != '#' {
            let text = &rest[..length];
            words.push(Word { text, place });
        } else if first != '#' && !first.is_whitespace() {
            let message = format!("a policy cannot hold {first:?} outside a comment");
            return Err(Error::help(message, &place, "use ASCII"));
        }
    }
    let end = words.last().map_or(0, |word: &Word| word.place.end);
    let text = "";
    let place = end..end;
    words.push(Word { text, place });
    Ok(words)
}

struct Parser<'a> {
    /// The last is empty.
    words: Vec<Word<'a>>,
    next: usize,
    statements: Statements<'a>,
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> &Word<'a> {
        &self.words[(self.next + ahead).min(self.words.len() - 1)]
    }

    fn take(&mut self) -> Word<'a> {
        let word = self.peek(0).clone();
        self.next += 1;
        word
    }

    fn accept(&mut self, text: &str) -> Option<Word<'a>> {
        (self.peek(0).keyword() == text).then(|| self.take())
    }

    fn expected(&self, what: &str, place: &Place, help: &str) -> Error {
        let message = match self.peek(0).text {
            "" => format!("expected {what}, but the policy ends"),
            found => format!("expected {what}, not `{found}`"),
        };
        Error::help(message, place, help)
    }

    /// A mark that is missing belongs right after the last word, which may be on an earlier line.
    fn expect(&mut self, mark: &str, help: &str) -> Result<Word<'a>> {
        let end = self.words[self.next - 1].place.end;
        let found = self.accept(mark);
        found.ok_or_else(|| self.expected(&format!("`{mark}`"), &(end..end), help))
    }

    fn end(&mut self) -> Result<Word<'a>> {
        self.expect(";", "end a statement with `;`, and put a list in { }")
    }

    fn name(&mut self) -> Result<Word<'a>> {
        let word = self.peek(0);
        let help = if !word.text.starts_with(|c: char| c.is_ascii_alphabetic()) {
            "a name is a letter, then letters, digits, `_` and `-`; spaces part those in { }"
        } else if [STATEMENTS, KEYWORDS]
            .iter()
            .any(|list| is_among(list, &word.keyword()))
        {
            "that is a keyword: is a `}` or `;` missing before it?"
        } else if word.text.len() > Name::MAX {
            let message = format!("a name has at most {} characters", Name::MAX);
            return Err(Error::help(message, &word.place, "shorten it"));
        } else {
            return Ok(self.take());
        };
        Err(self.expected("a name", &word.place, help))
    }

    fn statement(&mut self) -> Result<()> {
        let first = self.take();
        match first.keyword().as_str() {
            ";" => return Ok(()),
            "class" => return self.class(),
            "sid" => return self.sid(),
            "allow" => return self.rule(Kind::Allow, &first),
            "auditallow" => return self.rule(Kind::AuditAllow, &first),
            "dontaudit" => return self.rule(Kind::DontAudit, &first),
            "neverallow" => return self.rule(Kind::NeverAllow, &first),
            "attribute" => {
                let name = self.name()?;
                self.statements.attributes.push(name);
            }
            "permissive" => {
                let name = self.name()?;
                self.statements.permissive.push(name);
            }
            "type" => {
                let name = self.name()?;
                self.statements.types.push(name.clone());
                if self.accept(",").is_some() {
                    self.memberships(&name)?;
                }
            }
            "typeattribute" => {
                let name = self.name()?;
                self.memberships(&name)?;
            }
            "role" => {
                self.name()?;
                if self.accept("types").is_some() {
                    let set = self.set()?;
                    let mentioned = set.included.into_iter().chain(set.excluded);
                    self.statements.mentioned.extend(mentioned);
                }
            }
            "user" => {
                self.name()?;
                self.expect("roles", "write `user u roles r;`")?;
                self.set()?;
            }
            other if is_among(UNSUPPORTED, other) => {
                let message = format!("`{other}` is not supported");
                let help = format!("the statements are {}", STATEMENTS.replace(' ', ", "));
                return Err(Error::help(message, &first.place, help));
            }
            _ => {
                let message = format!("`{}` does not start a statement", first.text);
                let choices = Hint::Choices(STATEMENTS.split(' ').map(str::to_owned).collect());
                return Err(Error::new(message, &first.place, choices));
            }
        }
        self.end().map(drop)
    }

    fn class(&mut self) -> Result<()> {
        let class = self.name()?;
        if self.accept("{").is_none() {
            self.statements.classes.push(class);
            return Ok(());
        }
        let mut names = vec![self.name()?];
        while self.accept("}").is_none() {
            names.push(self.name()?);
        }
        self.statements.permissions.push((class, names));
        Ok(())
    }

    /// `sid NAME`, or `sid NAME USER:ROLE:TYPE`.
    fn sid(&mut self) -> Result<()> {
        self.name()?;
        if self.peek(1).text == ":" {
            for _ in 0..2 {
                self.name()?;
                self.expect(":", "a context is USER:ROLE:TYPE")?;
            }
            let name = self.name()?;
            self.statements.mentioned.push(name);
        }
        Ok(())
    }

    fn memberships(&mut self, member: &Word<'a>) -> Result<()> {
        loop {
            let membership = (member.clone(), self.name()?);
            self.statements.memberships.push(membership);
            if self.accept(",").is_none() {
                return Ok(());
            }
        }
    }

    fn rule(&mut self, kind: Kind, first: &Word) -> Result<()> {
        let sources = self.set()?;
        let targets = self.set()?;
        self.expect(":", "write `allow SOURCE TARGET:CLASS PERMISSION;`")?;
        let classes = self.set()?;
        let permissions = self.set()?;
        let place = first.place.start..self.end()?.place.end;
        self.statements.rules.push(Rule {
            kind,
            place,
            sources,
            targets,
            classes,
            permissions,
        });
        Ok(())
    }

    fn set(&mut self) -> Result<Set<'a>> {
        let mut set = Set {
            complement: self.accept("*"),
            ..Set::default()
        };
        if set.complement.is_none() {
            set.complement = self.accept("~");
            let braced = self.peek(0).text == "{";
            self.element(&mut set, 0)?;
            if !braced && set.complement.is_none() && self.accept("-").is_some() {
                set.excluded.push(self.name()?);
            }
        }
        Ok(set)
    }

    fn element(&mut self, set: &mut Set<'a>, depth: usize) -> Result<()> {
        if let Some(brace) = self.accept("{") {
            if depth == MAX_DEPTH {
                let message = "braces nest too deeply";
                return Err(Error::help(message, &brace.place, "one pair is enough"));
            }
            self.element(set, depth + 1)?;
            while self.accept("}").is_none() {
                self.element(set, depth + 1)?;
            }
        } else if depth > 0 && self.accept("-").is_some() {
            set.excluded.push(self.name()?);
        } else if self.peek(0).is_self() {
            set.included.push(self.take());
        } else {
            set.included.push(self.name()?);
        }
        Ok(())
    }
}
