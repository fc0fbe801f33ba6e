//! GSM8K (Cobbe et al., OpenAI, 2021; MIT licence): reading its questions, and grading answers.

use crate::stored;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use regex::Regex;
use serde::Deserialize;
use std::collections::HashSet;
use std::fs::File;
use std::path::Path;
use std::sync::LazyLock;
use tilewright_engine::Hub;
use tilewright_jit::Error;

const LARGEST_FILE: usize = 64 << 20;
const DATASET: &str = "openai/gsm8k";
const TEST_SPLIT: &str = "main/test-00000-of-00001.parquet";

#[derive(Clone, Debug)]
pub struct Question {
    text: String,
    answer: f64,
}

#[derive(Deserialize)]
struct Entry {
    question: String,
    answer: String,
}

pub fn download() -> Result<Vec<Question>, Error> {
    read(&Hub::from_env().dataset_file(DATASET, TEST_SPLIT)?)
}

/// Reads the questions from JSON lines or Parquet, or from a folder that has the test split. Duplicates are dropped.
pub fn read(path: &Path) -> Result<Vec<Question>, Error> {
    let inside = ["test.jsonl", TEST_SPLIT].map(|name| path.join(name)).into_iter().find(|path| path.is_file());
    if path.is_dir() && inside.is_none() {
        return Err(Error::Input(format!("{} has no test.jsonl and no {TEST_SPLIT}", path.display())));
    }
    let path = inside.as_deref().unwrap_or(path);
    let is_parquet = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("parquet"));
    let (mut questions, mut seen) = (Vec::new(), HashSet::new());
    for (line, entry) in if is_parquet { parquet_rows(path)? } else { json_lines(path)? } {
        let question = entry.and_then(|Entry { question, answer }| {
            if question.trim().is_empty() {
                return Err("`question` is empty".into());
            }
            let last = answer.rsplit("####").next().unwrap_or_default();
            let answer = numbers(last).last().filter(|_| numbers(last).count() == 1);
            Ok(Question { text: question, answer: answer.ok_or("`answer` should end in `#### NUMBER`")? })
        });
        let question = question.map_err(|why| Error::Input(format!("{}:{line}: {why}", path.display())))?;
        questions.extend(seen.insert(question.id()).then_some(question));
    }
    if questions.is_empty() { Err(Error::Input(format!("{} has no questions", path.display()))) } else { Ok(questions) }
}

/// Each with the number of its line or row.
type Entries = Vec<(usize, Result<Entry, String>)>;

fn json_lines(path: &Path) -> Result<Entries, Error> {
    let text = stored::text(path, LARGEST_FILE)?;
    let entry = |line| {
        let why = |error| format!("expected an object with `question` and `answer`: {error}");
        // The parser sees a single line, so drop its "line 1" from the message.
        serde_json::from_str(line).map_err(|error| why(error).replace(" at line 1 column ", " at column "))
    };
    Ok((1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty())
        .map(|(number, line)| (number, entry(line)))
        .collect())
}

fn parquet_rows(path: &Path) -> Result<Entries, Error> {
    let bad = |why: &dyn std::fmt::Display| Error::Input(format!("cannot read {}: {why}", path.display()));
    let file =
        SerializedFileReader::new(File::open(path).map_err(|error| bad(&error))?).map_err(|error| bad(&error))?;
    if file.metadata().row_groups().iter().map(|group| group.total_byte_size()).sum::<i64>() > LARGEST_FILE as i64 {
        return Err(bad(&format!("it holds more than {} MiB", LARGEST_FILE >> 20)));
    }
    let text = |row: &Row, name: &str| match row.get_column_iter().find(|(column, _)| *column == name) {
        Some((_, Field::Str(text))) => Ok(text.clone()),
        _ => Err(format!("expected text in a column `{name}`")),
    };
    let entry = |row: Row| Ok(Entry { question: text(&row, "question")?, answer: text(&row, "answer")? });
    let rows = file.get_row_iter(None).map_err(|error| bad(&error))?;
    (1..).zip(rows).map(|(number, row)| Ok((number, entry(row.map_err(|error| bad(&error))?)))).collect()
}

fn numbers(text: &str) -> impl Iterator<Item = f64> {
    // A minus that follows a digit or a letter is a dash.
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?:\B[-−]\$?)?(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?").expect("it is well formed")
    });
    NUMBER.find_iter(text).filter_map(|found| found.as_str().replace([',', '$'], "").replace('−', "-").parse().ok())
}

impl Question {
    pub fn id(&self) -> String {
        stored::sha256(self.text.trim())[..16].to_owned()
    }

    pub fn prompt(&self) -> String {
        format!("{}\n\nWork it out step by step, and end with the line \"Answer: NUMBER\".", self.text.trim())
    }

    /// Grades a reply by the first number after its last answer marker, or with no marker by its last number.
    pub fn is_right(&self, reply: &str) -> bool {
        static MARK: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(?i)answer[*\s]*:|####|\\boxed").expect("it is well formed"));
        let reply = reply.replace("{,}", ",");
        let marked = MARK.find_iter(&reply).last().map(|mark| reply[mark.end()..].trim_start_matches(['*', ' ', '\n']));
        let on_its_line = marked.and_then(|rest| numbers(rest.lines().next()?.rsplit('=').next()?).next());
        on_its_line.or_else(|| numbers(&reply).last()) == Some(self.answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parquet_is_read_as_the_hub_has_it() {
        let fixture = |name| Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fixtures").join(name);
        let questions = read(&fixture("questions.parquet")).unwrap();
        let read: Vec<_> = questions.iter().map(|question| (&*question.text, question.answer)).collect();
        assert_eq!(read, [("What is 2 + 2?", 4.0), ("How many metres are 1.5 km?", 1500.0)]);
    }

    #[test]
    fn an_answer_is_read_as_people_write_it() {
        for (reply, answer) in [
            ("9 * 2 = 18.\n**Answer:** $1,800.00 for 2 days", 1800.0),
            ("Answer: 3\nNo, wait.\nFinal answer:\n5 + 7 = 12", 12.0),
            ("So it is $\\boxed{12{,}500}$ in 3 years.", 12500.0),
            ("It falls from 5 to -10.", -10.0),
            ("That is pages 7-10", 10.0),
            ("The sizes are 1,2,30", 30.0),
            ("She has 4.5 left.\nAnswer: NUMBER", 4.5),
        ] {
            let is_right = |answer| Question { text: String::new(), answer }.is_right(reply);
            assert!(is_right(answer) && !is_right(answer + 1.0), "{reply}");
        }
        assert!(!Question { text: String::new(), answer: 0.0 }.is_right("I cannot say."));
    }
}
