//! `tilewright lsp`: shows an editor the errors of a `.tile` file, the types of its names, and where those are declared.

use crate::outcome::{Error, Outcome};
use lsp_server::{Connection, ErrorCode, Message, Notification, Request, Response};
use lsp_types::notification::{
    DidChangeTextDocument, DidCloseTextDocument, DidOpenTextDocument, Exit, Notification as _, PublishDiagnostics,
};
use lsp_types::request::{GotoDefinition, HoverRequest, Request as _};
use lsp_types::{
    Diagnostic, DiagnosticSeverity, DidChangeTextDocumentParams, DidCloseTextDocumentParams, DidOpenTextDocumentParams,
    Hover, HoverContents, Location, MarkedString, OneOf, Position, PublishDiagnosticsParams, ServerCapabilities,
    TextDocumentPositionParams, TextDocumentSyncKind, Uri,
};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::ops::Range;
use tilewright_dsl::Survey;

struct Server {
    connection: Connection,
    /// The open files by their URIs, and the texts that have come since those were surveyed.
    files: BTreeMap<String, Survey>,
    changed: BTreeMap<String, (Uri, String)>,
}

fn broken(error: impl std::fmt::Display) -> Error {
    Error::Failed(format!("the connection to the editor failed: {error}"))
}

pub fn run() -> Result<Outcome, Error> {
    let (connection, threads) = Connection::stdio();
    let capabilities = ServerCapabilities {
        text_document_sync: Some(TextDocumentSyncKind::FULL.into()),
        hover_provider: Some(true.into()),
        definition_provider: Some(OneOf::Left(true)),
        ..ServerCapabilities::default()
    };
    connection.initialize(json!(capabilities)).map_err(broken)?;
    Server { connection, files: BTreeMap::new(), changed: BTreeMap::new() }.serve()?;
    threads.join().map_err(broken)?;
    Ok(Outcome::new(json!({}), String::new()))
}

impl Server {
    fn serve(mut self) -> Result<(), Error> {
        while let Ok(message) = self.connection.receiver.recv() {
            match message {
                Message::Request(request) if self.connection.handle_shutdown(&request).map_err(broken)? => {
                    return Ok(());
                }
                Message::Request(request) => self.catch_up().and_then(|()| self.send(self.answer(request)))?,
                Message::Notification(notification) if notification.method == Exit::METHOD => break,
                Message::Notification(notification) => self.hear(notification)?,
                Message::Response(_) => {}
            }
            // Of the changes that come while the user types fast, only the last is surveyed.
            if self.connection.receiver.is_empty() {
                self.catch_up()?;
            }
        }
        Err(broken("it ended without `shutdown`"))
    }

    fn send(&self, message: impl Into<Message>) -> Result<(), Error> {
        self.connection.sender.send(message.into()).map_err(broken)
    }

    /// A notification cannot be answered, so one that is unknown or malformed is ignored.
    fn hear(&mut self, Notification { method, params }: Notification) -> Result<(), Error> {
        let change = match method.as_str() {
            DidOpenTextDocument::METHOD => serde_json::from_value(params)
                .ok()
                .map(|it: DidOpenTextDocumentParams| (it.text_document.uri, it.text_document.text)),
            DidChangeTextDocument::METHOD => {
                serde_json::from_value(params).ok().and_then(|mut it: DidChangeTextDocumentParams| {
                    Some((it.text_document.uri, it.content_changes.pop()?.text))
                })
            }
            DidCloseTextDocument::METHOD => {
                let Ok(DidCloseTextDocumentParams { text_document: file }) = serde_json::from_value(params) else {
                    return Ok(());
                };
                self.files.remove(file.uri.as_str());
                self.changed.remove(file.uri.as_str());
                return self.publish(file.uri, Vec::new());
            }
            _ => None,
        };
        self.changed.extend(change.map(|(uri, text)| (uri.as_str().to_owned(), (uri, text))));
        Ok(())
    }

    fn catch_up(&mut self) -> Result<(), Error> {
        while let Some((name, (uri, text))) = self.changed.pop_first() {
            let survey = Survey::of(&text);
            let diagnostics = survey.errors.iter().map(|error| Diagnostic {
                severity: Some(DiagnosticSeverity::ERROR),
                source: Some("tilewright".into()),
                ..Diagnostic::new_simple(range(&survey.text, &error.place), error.message.clone())
            });
            self.publish(uri, diagnostics.collect())?;
            self.files.insert(name, survey);
        }
        Ok(())
    }

    fn publish(&self, uri: Uri, diagnostics: Vec<Diagnostic>) -> Result<(), Error> {
        self.send(Notification::new(
            PublishDiagnostics::METHOD.into(),
            PublishDiagnosticsParams::new(uri, diagnostics, None),
        ))
    }

    fn answer(&self, Request { id, method, params }: Request) -> Response {
        let find: fn(&Survey, usize, Uri) -> Option<Value> = match method.as_str() {
            HoverRequest::METHOD => hover,
            GotoDefinition::METHOD => definition,
            _ => {
                return Response::new_err(
                    id,
                    ErrorCode::MethodNotFound as i32,
                    format!("there is no method `{method}`"),
                );
            }
        };
        match serde_json::from_value(params) {
            Ok(TextDocumentPositionParams { text_document: file, position }) => {
                let survey = self.files.get(file.uri.as_str());
                Response::new_ok(id, survey.and_then(|survey| find(survey, offset(&survey.text, position)?, file.uri)))
            }
            Err(error) => Response::new_err(id, ErrorCode::InvalidParams as i32, error.to_string()),
        }
    }
}

fn hover(survey: &Survey, at: usize, _: Uri) -> Option<Value> {
    let around = survey.types.iter().filter(|&(&(start, end), _)| (start..end).contains(&at));
    let (&(start, end), types) = around.min_by_key(|((start, end), _)| end - start)?;
    let contents = HoverContents::Scalar(MarkedString::from_language_code("tile".into(), types.join("\n")));
    Some(json!(Hover { contents, range: Some(range(&survey.text, &(start..end))) }))
}

fn definition(survey: &Survey, at: usize, uri: Uri) -> Option<Value> {
    let [_, declaration] = survey.declarations.iter().find(|[used, _]| (used.start..=used.end).contains(&at))?;
    Some(json!(Location::new(uri, range(&survey.text, declaration))))
}

/// The protocol counts columns in UTF-16 units.
fn range(text: &str, bytes: &Range<usize>) -> lsp_types::Range {
    let position = |byte: usize| {
        let before = &text[..text.floor_char_boundary(byte)];
        let column = before.rsplit('\n').next().unwrap_or_default().encode_utf16().count();
        Position::new(before.matches('\n').count() as u32, column as u32)
    };
    lsp_types::Range::new(position(bytes.start), position(bytes.end))
}

fn offset(text: &str, Position { line, character }: Position) -> Option<usize> {
    let start: usize = text.split_inclusive('\n').take(line as usize).map(str::len).sum();
    let units =
        text[start..].lines().next()?.char_indices().flat_map(|(at, it)| std::iter::repeat_n(at, it.len_utf16()));
    units.chain(text[start..].lines().next().map(str::len)).nth(character as usize).map(|at| start + at)
}
