//! JSON schemas, and the grammars that hold an answer to a form. Both run on llguidance.

mod schema;
mod shape;

pub use schema::Schema;
pub use shape::Shape;

use crate::Error;
use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};

/// The limit on the bytes of a grammar, with all its schemas.
const LARGEST_GRAMMAR: usize = 256 << 10;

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
    let mut matcher = Matcher::new(Ok(factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(refused)?));
    matcher.compute_mask_or_eos().map_err(refused)?;
    Ok(matcher)
}
