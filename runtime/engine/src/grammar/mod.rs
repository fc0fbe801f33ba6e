//! JSON schemas, and the grammars that hold an answer to a form. Both run on llguidance.

mod guide;
mod schema;
mod shape;
mod vocabulary;

pub use guide::Grammar;
pub(crate) use guide::{Guide, allows};
pub use schema::Schema;
pub use shape::Shape;
pub use vocabulary::Grammars;

use crate::Error;
use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};

/// The limit on the bytes of a grammar, with all its schemas.
const LARGEST_GRAMMAR: usize = 256 << 10;
/// llguidance recurses through a schema with large frames, so it gets a stack that grows with the grammar. Only the
/// part that is used takes memory.
const LEAST_STACK: usize = 8 << 20;
const STACK_A_BYTE: usize = 2 << 10;

fn refused(why: impl ToString) -> Error {
    // llguidance follows its reason with a listing of the grammar.
    let why = why.to_string();
    Error::Input(format!("the schema or pattern cannot be used: {:.300}", why.lines().next().unwrap_or_default()))
}

/// Compiles a grammar in llguidance's dialect of Lark. Its limits on work make a grammar that explodes fail quickly.
fn compile(factory: &ParserFactory, lark: String) -> Result<Matcher, Error> {
    if lark.len() > LARGEST_GRAMMAR {
        return Err(refused(format!("it is too large: {} bytes, and the limit is {LARGEST_GRAMMAR}", lark.len())));
    }
    let thread = std::thread::Builder::new().stack_size(LEAST_STACK + STACK_A_BYTE * lark.len());
    let work = || {
        let mut matcher = Matcher::new(Ok(factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(refused)?));
        matcher.compute_mask_or_eos().map(|_| matcher).map_err(refused)
    };
    std::thread::scope(|scope| {
        let thread = thread
            .spawn_scoped(scope, work)
            .map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(refused("llguidance fails on it")))
    })
}
