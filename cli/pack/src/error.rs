//! Errors that show the line at fault and say how to mend it.

use std::fmt::{self, Display};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A range of bytes in a system file.
pub(crate) type Place = Range<usize>;

/// A system file's name and text.
#[derive(Debug)]
pub(crate) struct Source {
    pub path: PathBuf,
    pub text: String,
}

/// Why a system was refused. It displays as a whole report, with an excerpt of the system file.
pub struct Error(Box<Report>);

#[derive(Default)]
struct Report {
    message: String,
    place: Option<Place>,
    other: Option<(Place, String)>,
    help: Vec<String>,
    source: Option<Arc<Source>>,
}

impl Error {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(Box::new(Report {
            message: message.to_string(),
            ..Report::default()
        }))
    }

    /// Points at the text at fault, unless something more exact already has.
    pub(crate) fn at(mut self, place: &Place) -> Self {
        self.0.place.get_or_insert_with(|| place.clone());
        self
    }

    /// Points also at the other side of a conflict.
    pub(crate) fn against(mut self, place: &Place, label: impl Display) -> Self {
        self.0.other = Some((place.clone(), label.to_string()));
        self
    }

    pub(crate) fn help(mut self, help: impl Display) -> Self {
        self.0.help.push(help.to_string());
        self
    }

    /// Offers the choice that `typed` most resembles, or else all of them.
    pub(crate) fn suggest<'a>(
        self,
        typed: &str,
        choices: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let choices: Vec<_> = choices.into_iter().collect();
        let typed = typed.to_lowercase();
        let nearest = choices
            .iter()
            .map(|choice| (strsim::osa_distance(&typed, &choice.to_lowercase()), choice))
            .filter(|(distance, choice)| *distance <= choice.len().div_ceil(3))
            .min();
        match nearest {
            Some((_, choice)) => self.help(format!("did you mean `{choice}`?")),
            None if choices.is_empty() => self,
            None => self.help(format!("the choices are `{}`", choices.join("`, `"))),
        }
    }

    /// Says what was being done.
    pub(crate) fn context(mut self, context: impl Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Names the file that the places are in, unless that is known to be another.
    pub(crate) fn within(mut self, source: &Arc<Source>) -> Self {
        self.0.source.get_or_insert_with(|| Arc::clone(source));
        self
    }

    /// The first line of the report.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The line of the system file that is at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        let (source, place) = (self.0.source.as_ref()?, self.0.place.as_ref()?);
        Some(source.text.get(..place.start)?.matches('\n').count() + 1)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = &self.0;
        let (Some(source), Some(place)) = (&report.source, &report.place) else {
            f.write_str(&report.message)?;
            let mut help = report.help.iter();
            return help.try_for_each(|help| write!(f, "\n  = help: {help}"));
        };
        let text = &source.text;
        let clamp = |place: &Place| {
            text.floor_char_boundary(place.start)..text.ceil_char_boundary(place.end)
        };
        let other = report.other.iter();
        let other = other.map(|(at, label)| AnnotationKind::Context.span(clamp(at)).label(label));
        let excerpt = Snippet::source(text)
            .path(source.path.to_string_lossy())
            .annotation(AnnotationKind::Primary.span(clamp(place)))
            .annotations(other);
        let group = Group::with_title(Level::ERROR.no_name().primary_title(&report.message))
            .element(excerpt)
            .elements(report.help.iter().map(|help| Level::HELP.message(help)));
        f.write_str(&Renderer::plain().render(&[group]))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<bartizan_program::Error> for Error {
    fn from(error: bartizan_program::Error) -> Self {
        (error.help.into_iter()).fold(Self::new(error.message), Self::help)
    }
}

/// Makes an [`Error`] from a format string.
macro_rules! error {
    ($($format:tt)*) => {
        $crate::error::Error::new(format!($($format)*))
    };
}
pub(crate) use error;
