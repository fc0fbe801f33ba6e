//! minijinja, set up to give the text that transformers gets from Jinja2.

mod filters;
mod methods;
mod operators;
mod printing;

use super::marks::Marks;
use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

const NAME: &str = "chat_template";
/// A template comes with the model, so one that loops for ever must be stopped. A chat turn takes about 100
/// instructions.
const MOST_INSTRUCTIONS: u64 = 10_000_000;
/// The variable that holds the [`Marks`] of a rendering. It has a space, so no template can refer to it.
const MARKS: &str = "the marks";
/// Tells minijinja to look a filter up by its name each time.
const UNCACHED: u8 = !0;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_fuel(Some(MOST_INSTRUCTIONS));
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|out, state, value| Ok(out.write_str(&printing::text(state, value)?)?));
    filters::add_to(&mut environment);
    operators::add_to(&mut environment);
    environment.add_function("raise_exception", |why: String| Err::<(), _>(invalid(why).with_source(Raised)));
    environment.add_function("strftime_now", |state: &State, format: String| {
        jiff::fmt::strtime::format(&format, &rendering(state).now).map_err(|error| invalid(error.to_string()))
    });
    environment.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
    environment
});

/// A template's text, in the dialect that minijinja parses.
pub struct Source(String);

pub struct Program<'a> {
    instructions: Instructions<'a>,
    blocks: BTreeMap<&'a str, Instructions<'a>>,
    /// One timestamp for all renderings, because they are compared with each other.
    now: jiff::ZonedDateTime,
}

#[derive(Debug)]
struct Rendering {
    marks: Marks,
    now: jiff::ZonedDateTime,
}

impl minijinja::value::Object for Rendering {}

/// The cause of an error that the template raised on purpose.
#[derive(Debug)]
struct Raised;

impl std::fmt::Display for Raised {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("raised by the template")
    }
}

impl std::error::Error for Raised {}

pub fn is_raised(error: &Error) -> bool {
    std::iter::successors(std::error::Error::source(error), |cause| cause.source()).any(|cause| cause.is::<Raised>())
}

impl Source {
    pub fn new(text: &str) -> Result<Source, Error> {
        // Jinja2 reads every line ending as a line feed.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let tokens: Vec<_> =
            machinery::tokenize(&text, false, ENVIRONMENT.syntax().clone()).collect::<Result<_, _>>()?;
        // transformers' `generation` block renders its body in a scope of its own, which is what `with` does.
        let (mut source, mut done) = (String::new(), 0);
        for pair in tokens.windows(2) {
            if let [(Token::BlockStart, _), (Token::Ident(tag @ ("generation" | "endgeneration")), span)] = pair {
                source += &text[done..span.start_offset as usize];
                source += &tag.replace("generation", "with");
                done = span.end_offset as usize;
            }
        }
        Ok(Source(source + &text[done..]))
    }

    pub fn compile(&self) -> Result<Program<'_>, Error> {
        let mut generator = CodeGenerator::new(NAME, &self.0);
        generator.compile_stmt(&machinery::parse(&self.0, NAME, ENVIRONMENT.syntax().clone())?);
        let (mut instructions, mut blocks) = generator.finish();
        // minijinja has no hook for operators, but a filter of two arguments finds its operands in the same places.
        for code in blocks.values_mut().chain([&mut instructions]) {
            let mut index = 0;
            while let Some(instruction) = code.get_mut(index) {
                if let Some(filter) = operators::filter_for(instruction) {
                    *instruction = Instruction::ApplyFilter(filter, Some(2), UNCACHED);
                }
                index += 1;
            }
        }
        Ok(Program { instructions, blocks, now: jiff::ZonedDateTime::now() })
    }
}

impl Program<'_> {
    fn all(&self) -> impl Iterator<Item = &Instruction<'_>> {
        self.blocks.values().chain([&self.instructions]).flat_map(|code| (0..).map_while(|index| code.get(index)))
    }

    /// Every piece of text, string constant, attribute, variable, filter and method that occurs in the template.
    pub fn words(&self) -> BTreeSet<String> {
        fn collect(value: &Value, words: &mut BTreeSet<String>) {
            match value.kind() {
                ValueKind::String => words.extend(value.as_str().map(str::to_owned)),
                kind => {
                    for item in value.try_iter().into_iter().flatten() {
                        collect(&item, words);
                        if kind == ValueKind::Map {
                            collect(&value.get_item(&item).unwrap_or_default(), words);
                        }
                    }
                }
            }
        }
        let mut words = BTreeSet::new();
        for instruction in self.all() {
            match instruction {
                Instruction::LoadConst(value) => collect(value, &mut words),
                Instruction::EmitRaw(word)
                | Instruction::GetAttr(word)
                | Instruction::Lookup(word)
                | Instruction::ApplyFilter(word, ..)
                | Instruction::CallMethod(word, _) => {
                    words.insert(word.to_string());
                }
                _ => {}
            }
        }
        words
    }

    /// A Jinja2 filter or test, or a Python method, that the template uses in any branch and that we do not implement.
    pub fn lacking(&self) -> Option<&str> {
        self.all().find_map(|instruction| match instruction {
            Instruction::ApplyFilter(name, ..) | Instruction::PerformTest(name, ..)
                if filters::LACKING.contains(name) =>
            {
                Some(*name)
            }
            Instruction::CallMethod(name, _) if methods::LACKING.contains(name) => Some(*name),
            _ => None,
        })
    }

    pub fn render(
        &self,
        variables: &serde_json::Map<String, serde_json::Value>,
        marks: &Marks,
    ) -> Result<String, Error> {
        let own = Value::from_object(Rendering { marks: marks.clone(), now: self.now.clone() });
        let variables = variables.iter().map(|(name, value)| (name.clone(), Value::from(Serde(value))));
        let root = Value::from(variables.chain([(MARKS.to_owned(), own)]).collect::<BTreeMap<_, _>>());
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        machinery::eval(&ENVIRONMENT, &self.instructions, root, &self.blocks, &mut output, AutoEscape::None)?;
        Ok(text)
    }
}

fn rendering(state: &State) -> Arc<Rendering> {
    state.lookup(MARKS).and_then(|value| value.downcast_object()).expect("every rendering sets it")
}

fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

/// Arguments as Python binds them: by position or by name. `None` is the same as absent.
fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (given, named): (&[Value], Kwargs) = from_args(arguments)?;
    if given.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut values = [const { None }; N];
    for (index, name) in names.into_iter().enumerate() {
        values[index] = given.get(index).cloned().or(named.get(name)?).filter(|value| !value.is_none());
    }
    named.assert_all_used().map(|()| values)
}

fn string_of(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    let string =
        |value| Value::as_str(value).ok_or_else(|| invalid(format!("expected a string, not {}", value.kind())));
    argument.as_ref().map(string).transpose()
}

fn integer_of(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    argument.clone().map(i64::try_from).transpose()
}

/// Reads a width in characters, and charges it to the template's instruction budget before anything is allocated.
fn width_of(state: &State, argument: &Option<Value>) -> Result<Option<usize>, Error> {
    let width = integer_of(argument)?.map(|width| width.max(0) as usize);
    state.consume_fuel(width.unwrap_or(0) as u64).map(|()| width)
}

/// An indent, which is given as a string or as a number of spaces.
fn margin_of(state: &State, argument: &Option<Value>) -> Result<Option<String>, Error> {
    match argument.as_ref().and_then(Value::as_str) {
        Some(text) => Ok(Some(text.into())),
        None => Ok(width_of(state, argument)?.map(|width| " ".repeat(width))),
    }
}
