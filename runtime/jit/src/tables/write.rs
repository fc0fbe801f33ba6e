//! Writes a table as TOML. Rows are sorted and each kernel has one line, so that a diff shows what changed.

use super::format::{BOM, VERSION, digest};
use super::{Row, Table, TableId};
use std::collections::BTreeMap;
use toml_edit::visit_mut::{VisitMut, visit_table_mut};
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, Value, value};

impl Table {
    pub fn to_toml(&self) -> String {
        self.with_rows(self.head(), [])
    }

    /// As [`Table::to_toml`], to replace a file that holds `old`. Handwritten text is kept: an unchanged row keeps all
    /// its text, and a replaced row keeps its comments. A replaced row's handwritten schedules and commented lines
    /// become comments too.
    pub(super) fn to_toml_over(&self, old: &Table, old_text: &str) -> String {
        let old_text = old_text.trim_start_matches(BOM);
        let mut document = old_text.parse().unwrap_or_else(|_| self.head());
        let texts = document.remove("row").and_then(|rows| rows.into_array_of_tables().ok()).unwrap_or_default();
        let mut text = self.with_rows(document, old.rows.iter().zip(texts));
        // Rows that were written as one array become tables, which have no place for the comments between them.
        let lost: String =
            old_text.lines().filter(|it| it.contains('#') && !text.contains(it.trim())).map(as_comment).collect();
        text += &lost;
        text
    }

    fn head(&self) -> DocumentMut {
        let (TableId { arch, toolchain, device }, mut document) = (&self.id, DocumentMut::new());
        document["version"] = value(VERSION);
        document.extend([("arch", arch), ("toolchain", toolchain), ("device", device)]);
        document
    }

    fn with_rows<'r>(
        &'r self,
        mut document: DocumentMut,
        old: impl IntoIterator<Item = (&'r Row, toml_edit::Table)>,
    ) -> String {
        let mut old: BTreeMap<_, _> = old.into_iter().map(|old| (old.0.identity(), old)).collect();
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|row| row.identity());
        let text = |row: &'r Row| match old.remove(&row.identity()) {
            Some((same, text)) if same == row => text,
            replaced => {
                let mut text = row.to_toml();
                text.decor_mut().set_prefix(format!("\n{}", replaced.map(remarks).unwrap_or_default()));
                text
            }
        };
        document["row"] = Item::ArrayOfTables(rows.into_iter().map(text).collect());
        InOrder.visit_document_mut(&mut document);
        document.to_string()
    }
}

/// Clears each TOML table's recorded position, so that rows are written in their new order.
struct InOrder;

impl VisitMut for InOrder {
    fn visit_table_mut(&mut self, table: &mut toml_edit::Table) {
        table.set_position(None);
        visit_table_mut(self, table);
    }
}

/// The handwritten parts of a replaced row, as comments.
fn remarks((row, text): (&Row, toml_edit::Table)) -> String {
    let mut document = DocumentMut::new();
    document["row"] = Item::ArrayOfTables(ArrayOfTables::from_iter([text]));
    let is_kept = |line: &&str| line.contains('#') || row.compiler.is_none() && !line.trim().is_empty();
    document.to_string().lines().filter(is_kept).map(as_comment).collect()
}

fn as_comment(line: &str) -> String {
    if line.trim_start().starts_with('#') { format!("{line}\n") } else { format!("# was: {line}\n") }
}

impl Row {
    fn to_toml(&self) -> toml_edit::Table {
        let Row { key, tokens, schedules, us, default_us, error, source, compiler, setup, dropped, cut_short } = self;
        let text = |text: &Option<String>| text.as_ref().map(value);
        // Any more digits would be noise.
        let number = |digits: String| digits.to_lowercase().parse::<Value>().ok().map(value);
        let mut kernels = toml_edit::Table::from_iter(schedules.iter().map(|(kernel, schedule)| {
            let fields = schedule.chosen_fields().into_iter().map(|(name, value)| (name, i64::from(value)));
            (kernel, value(InlineTable::from_iter(fields)))
        }));
        kernels.set_dotted(true);
        let mut lines = Array::new();
        dropped.iter().for_each(|line| lines.push_formatted(Value::from(line).decorated("\n    ", "")));
        lines.set_trailing_comma(true);
        lines.set_trailing("\n");
        let fields = [
            ("op", Some(value(&key.op))),
            ("shape", Some(settings(&key.shape))),
            ("tokens", Some(value(i64::from(*tokens)))),
            ("schedule", Some(if kernels.is_empty() { value(InlineTable::new()) } else { Item::Table(kernels) })),
            ("us", us.and_then(|us| number(format!("{us:.3}")))),
            ("default_us", default_us.and_then(|us| number(format!("{us:.3}")))),
            ("error", error.and_then(|error| number(format!("{error:.2e}")))),
            ("source", text(source)),
            ("compiler", text(compiler)),
            ("measured", compiler.as_ref().map(|_| value(digest(schedules)))),
            ("cut_short", cut_short.then(|| value(true))),
            ("file", text(&setup.file)),
            ("input", text(&setup.input)),
            ("check", text(&setup.check)),
            ("routing", text(&setup.routing)),
            ("set", (!setup.set.is_empty()).then(|| settings(&setup.set))),
            ("dropped", (!dropped.is_empty()).then(|| value(lines))),
        ];
        fields.into_iter().filter_map(|(name, item)| Some((name, item?))).collect()
    }
}

/// A value has no quotes if it reads back the same without them.
fn settings(pairs: &BTreeMap<String, String>) -> Item {
    let literal = |text: &String| match (text.parse::<bool>(), text.parse::<i64>()) {
        (Ok(truth), _) => Value::from(truth),
        (_, Ok(number)) if number.to_string() == *text => number.into(),
        _ => text.into(),
    };
    value(InlineTable::from_iter(pairs.iter().map(|(name, text)| (name, literal(text)))))
}
