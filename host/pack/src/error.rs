//! Errors that show the line at fault and say how to mend it.
//!
//! One error can hold several mistakes, so that a user learns of them all in one run.

use std::fmt::{self, Display};
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use bartizan_files::spelling;

use crate::source::{Place, Source};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a system was refused: one mistake or several, in the order of the file. Each displays as a
/// whole report, with an excerpt.
pub struct Error(Vec<Report>);

#[derive(Default)]
struct Report {
    message: String,
    place: Option<Place>,
    other: Option<(Place, String)>,
    help: Vec<String>,
    source: Option<Arc<Source>>,
}

/// The most mistakes that are shown.
const MAX_SHOWN: usize = 20;

/// The mistakes that have been found so far, while the search goes on.
#[derive(Default)]
pub(crate) struct Mistakes(Option<Error>);

impl Mistakes {
    /// The value, unless there is a mistake to note.
    pub fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                let all = self.0.get_or_insert_with(Error::consequence);
                all.0.extend(error.0);
                None
            }
        }
    }

    pub fn are_none(&self) -> bool {
        self.0.is_none()
    }

    /// All of them, for a caller that has noted at least one.
    pub fn into_error(self) -> Error {
        self.0.expect("a mistake was noted")
    }
}

impl FromIterator<Self> for Error {
    fn from_iter<I: IntoIterator<Item = Self>>(errors: I) -> Self {
        Self(errors.into_iter().flat_map(|error| error.0).collect())
    }
}

impl Error {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(vec![Report {
            message: message.to_string(),
            ..Report::default()
        }])
    }

    /// A failure that only follows from a mistake which is reported elsewhere.
    pub(crate) fn consequence() -> Self {
        Self(Vec::new())
    }

    fn each(mut self, change: impl FnMut(&mut Report)) -> Self {
        self.0.iter_mut().for_each(change);
        self
    }

    /// Points at the text at fault, unless something more exact already has.
    pub(crate) fn at(self, place: &Place) -> Self {
        self.each(|report| _ = report.place.get_or_insert_with(|| place.clone()))
    }

    /// Points also at the other side of a conflict.
    pub(crate) fn against(self, place: &Place, label: impl Display) -> Self {
        self.each(|report| report.other = Some((place.clone(), label.to_string())))
    }

    pub(crate) fn help(self, help: impl Display) -> Self {
        self.each(|report| report.help.push(help.to_string()))
    }

    /// Offers the choice that `typed` most resembles, or else all of them.
    pub(crate) fn suggest<'a>(
        self,
        typed: &str,
        choices: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        spelling::suggest(typed, choices)
            .into_iter()
            .fold(self, Self::help)
    }

    /// Says what was being done.
    pub(crate) fn context(self, context: impl Display) -> Self {
        self.each(|report| report.message = format!("{context}: {}", report.message))
    }

    /// Names the file that the places are in, unless that is known to be another.
    pub(crate) fn within(mut self, source: &Arc<Source>) -> Self {
        self.0.sort_by_key(|report| {
            let place = report.place.as_ref().filter(|_| report.source.is_none());
            place.map_or(usize::MAX, |place| place.start)
        });
        self.each(|report| _ = report.source.get_or_insert_with(|| Arc::clone(source)))
    }

    /// How many mistakes there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The first line of the first report.
    pub fn message(&self) -> &str {
        self.0.first().map_or("", |report| &report.message)
    }

    /// The first line of the system file that is at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        let report = self.0.first()?;
        let source = report.source.as_ref()?;
        let place = report.place.as_ref()?;
        Some(source.text.get(..place.start)?.matches('\n').count() + 1)
    }
}

/// Whoever prints this puts `error: ` before the first report.
impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut reports = Vec::from_iter(self.0.iter().take(MAX_SHOWN).map(Report::to_string));
        if self.count() > MAX_SHOWN {
            reports.push(format!("and {} more", self.count() - MAX_SHOWN));
        }
        f.write_str(&reports.join("\n\nerror: "))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some(source), Some(place)) = (&self.source, &self.place) else {
            f.write_str(&self.message)?;
            let mut help = self.help.iter();
            return help.try_for_each(|help| write!(f, "\n  = help: {help}"));
        };
        let text = &source.text;
        let clamp = |place: &Place| {
            text.floor_char_boundary(place.start)..text.ceil_char_boundary(place.end)
        };
        let other = self.other.iter();
        let other = other.map(|(at, label)| AnnotationKind::Context.span(clamp(at)).label(label));
        let excerpt = Snippet::source(text)
            .path(source.path.to_string_lossy())
            .annotation(AnnotationKind::Primary.span(clamp(place)))
            .annotations(other);
        let group = Group::with_title(Level::ERROR.no_name().primary_title(&self.message))
            .element(excerpt)
            .elements(self.help.iter().map(|help| Level::HELP.message(help)));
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

impl From<bartizan_keys::Error> for Error {
    fn from(error: bartizan_keys::Error) -> Self {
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

/// Rebinds each of these results to its value, or else returns all of their errors together.
macro_rules! all {
    ($($name:ident),+) => {
        let ($($name,)+) = match ($($name,)+) {
            ($(Ok($name),)+) => ($($name,)+),
            ($($name,)+) => return Err([$($name.err()),+].into_iter().flatten().collect()),
        };
    };
}
pub(crate) use all;

/// Every value, or else every error.
pub(crate) fn every<T>(results: impl IntoIterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut mistakes = Mistakes::default();
    let values = results.into_iter().filter_map(|item| mistakes.note(item));
    let values = values.collect();
    mistakes.0.map_or(Ok(values), Err)
}
