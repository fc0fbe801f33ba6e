//! The operators whose meaning in Python differs from minijinja's.

use super::{filters, invalid, printing};
use minijinja::formatting::{FormatStyle, format};
use minijinja::machinery::Instruction;
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Environment, Error, State, Value};

pub fn filter_for(instruction: &Instruction) -> Option<&'static str> {
    match instruction {
        Instruction::Add => Some("+"),
        Instruction::Rem => Some("%"),
        Instruction::StringConcat => Some("~"),
        _ => None,
    }
}

pub fn add_to(environment: &mut Environment) {
    environment.add_filter("+", add);
    environment.add_filter("%", remainder);
    environment.add_filter("~", |state: &State, left: &Value, right: &Value| {
        Ok::<_, Error>([printing::text(state, left)?, printing::text(state, right)?].concat())
    });
}

fn add(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    use ValueKind::{Iterable, Seq, String};
    match (left.kind(), right.kind()) {
        // A string that `safe` has marked escapes what is added to it, even where nothing else is escaped.
        (String, String) if left.is_safe() || right.is_safe() => {
            Ok(Value::from_safe_string(format!("{}{}", filters::escape(state, left)?, filters::escape(state, right)?)))
        }
        (String, String) => Ok([left, right].map(|it| it.as_str().unwrap_or_default()).concat().into()),
        (Seq | Iterable, Seq | Iterable) => {
            state.consume_fuel((left.len().unwrap_or(0) + right.len().unwrap_or(0)) as u64 / 2)?;
            let items: Vec<_> = left.try_iter()?.chain(right.try_iter()?).collect();
            Ok(if left.is_tuple() { Tuple::from(items).into() } else { items.into() })
        }
        _ => arithmetic("+", [left, right], i128::checked_add, |a, b| a + b),
    }
}

fn remainder(state: &State, left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(pattern) = left.as_str() {
        // A field width could allocate any amount of memory, so charge it to the instruction budget.
        let widths = pattern.split('%').skip(1).flat_map(|field| {
            let spec = field.split(char::is_alphabetic).next().unwrap_or_default();
            spec.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok())
        });
        state.consume_fuel(widths.fold(0, u64::saturating_add))?;
        let arguments = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right.clone()] };
        return format(FormatStyle::Printf, pattern, &arguments).map(Value::from);
    }
    // The result has the sign of the divisor.
    let whole = |a: i128, b: i128| {
        a.checked_rem(b).map(|rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
    };
    let real = |a: f64, b: f64| if a % b != 0.0 && (a < 0.0) != (b < 0.0) { a % b + b } else { a % b };
    arithmetic("%", [left, right], whole, real)
}

fn arithmetic(
    sign: &str,
    operands: [&Value; 2],
    whole: fn(i128, i128) -> Option<i128>,
    real: fn(f64, f64) -> f64,
) -> Result<Value, Error> {
    let integer = |value: &Value| match value.kind() {
        ValueKind::Bool => Some(i128::from(value.is_true())),
        _ => i128::try_from(value.clone()).ok().filter(|_| value.is_integer()),
    };
    let float = |value: &Value| f64::try_from(value.clone()).ok();
    let result = match (operands.map(integer), operands.map(float)) {
        ([Some(a), Some(b)], _) => whole(a, b).map(Value::from),
        (_, [Some(a), Some(b)]) => Some(real(a, b)).filter(|result| !result.is_nan()).map(Value::from),
        _ => None,
    };
    result.ok_or_else(|| invalid(format!("cannot compute {} {sign} {}", operands[0].kind(), operands[1].kind())))
}
