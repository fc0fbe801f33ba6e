//! Errors that point into the source.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use std::fmt;
use std::sync::Arc;

pub(crate) type Result<T> = std::result::Result<T, Diagnostic>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
}

/// A range of bytes of the source, and the line that it starts on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Loc {
    pub start: u32,
    pub end: u32,
    pub line: u32,
}

/// An error in a source file, or in what a caller gave to a kernel. It always means bad input.
///
/// It displays like a rustc error, without the leading `error: `, which the caller prints.
#[derive(Clone, PartialEq, Eq)]
pub struct Diagnostic(Box<Details>);

#[derive(Clone, Default, PartialEq, Eq)]
struct Details {
    message: String,
    source: Option<Arc<Source>>,
    /// The primary location comes first.
    labels: Vec<(Loc, String)>,
    help: Option<String>,
}

impl Source {
    pub fn new(name: &str, text: &str) -> Arc<Source> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Arc::new(Source { name: name.to_owned(), text })
    }

    /// The location of a line, without its leading and trailing whitespace.
    pub fn line(&self, line: u32) -> Option<Loc> {
        let mut lines = self.text.split_inclusive('\n');
        let before: usize = lines.by_ref().take(line.checked_sub(1)? as usize).map(str::len).sum();
        let text = lines.next()?;
        let start = before + text.len() - text.trim_start().len();
        Some(Loc { start: start as u32, end: (start + text.trim().len()) as u32, line })
    }
}

impl Loc {
    pub fn to(self, last: Loc) -> Loc {
        Loc { end: last.end, ..self }
    }
}

impl Diagnostic {
    pub(crate) fn new(message: impl Into<String>) -> Diagnostic {
        Diagnostic(Box::new(Details { message: message.into(), ..Details::default() }))
    }

    pub(crate) fn at(loc: Loc, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(message).moved_to(loc)
    }

    /// Replaces all its locations by `loc`.
    pub(crate) fn moved_to(mut self, loc: Loc) -> Diagnostic {
        self.0.labels = vec![(loc, String::new())];
        self
    }

    /// Sets the words beside the caret.
    pub(crate) fn label(mut self, text: impl Into<String>) -> Diagnostic {
        if let Some((_, label)) = self.0.labels.first_mut() {
            *label = text.into();
        }
        self
    }

    /// Adds a secondary location, unless there are many already.
    pub(crate) fn also(mut self, loc: Loc, text: impl Into<String>) -> Diagnostic {
        if self.0.labels.len() < 8 {
            self.0.labels.push((loc, text.into()));
        }
        self
    }

    pub(crate) fn help(mut self, text: impl Into<String>) -> Diagnostic {
        self.0.help = Some(text.into());
        self
    }

    /// Offers the known name that is most like `name`, if any is close.
    pub(crate) fn suggest<'k>(self, name: &str, known: impl IntoIterator<Item = &'k str>) -> Diagnostic {
        let distance = |other| if name.eq_ignore_ascii_case(other) { 0 } else { strsim::osa_distance(name, other) };
        let distances = known.into_iter().map(|other| (distance(other), other));
        match distances.min().filter(|(distance, _)| distance * 3 <= name.len() + 1) {
            Some((_, other)) => self.help(format!("did you mean `{other}`?")),
            None => self,
        }
    }

    pub(crate) fn in_source(mut self, source: &Arc<Source>) -> Diagnostic {
        self.0.source = Some(source.clone());
        self
    }

    /// The first line of the report.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The message, with the words beside the caret and the help.
    pub(crate) fn with_help(&self) -> String {
        let label = self.0.labels.first().map(|(_, label)| label).filter(|label| !self.0.message.contains(*label));
        Vec::from_iter([&self.0.message].into_iter().chain(label).chain(&self.0.help).map(String::as_str)).join("\n")
    }

    /// Its primary location, or the start of the file.
    pub(crate) fn place(&self) -> Loc {
        self.0.labels.first().map(|(loc, _)| *loc).unwrap_or_default()
    }

    /// The line of the source that it is about, counted from 1.
    pub fn line(&self) -> Option<u32> {
        self.0.labels.first().map(|(loc, _)| loc.line)
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, source, labels, help } = &*self.0;
        let mut group = Group::with_title(Level::ERROR.no_name().primary_title(message));
        if let Some(source) = source.as_ref().filter(|_| !labels.is_empty()) {
            let annotations = labels.iter().enumerate().map(|(i, (loc, label))| {
                let kind = if i == 0 { AnnotationKind::Primary } else { AnnotationKind::Context };
                let first_line = source.text[loc.start as usize..loc.end as usize].lines().next().unwrap_or("");
                let range = loc.start as usize..loc.start as usize + first_line.len();
                kind.span(range).label((!label.is_empty()).then_some(label))
            });
            group = group.element(Snippet::source(&source.text).path(&source.name).annotations(annotations));
        }
        let group = group.elements(help.iter().map(|help| Level::HELP.message(help)));
        f.write_str(Renderer::plain().render(&[group]).trim_end())
    }
}

impl fmt::Debug for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Diagnostic {}

/// A list in prose: "`a`, `b` or `c`".
pub(crate) fn quoted(items: impl IntoIterator<Item = impl fmt::Display>, conjunction: &str) -> String {
    let items: Vec<_> = items.into_iter().map(|item| format!("`{item}`")).collect();
    match items.split_last() {
        None => "none".to_owned(),
        Some((only, [])) => only.clone(),
        Some((last, rest)) => format!("{} {conjunction} {last}", rest.join(", ")),
    }
}

/// "1 axis", "2 axes".
pub(crate) fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
