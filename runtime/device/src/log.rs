//! Reads what a kernel has printed, and the first of its assertions that failed.

use crate::error::Result;
use crate::{Device, Error, Tensor};
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};
use tilewright_ir::message::{FAILED, FAILURE, LOG_WORDS, Message, PRINTED, Part, RECORDS};
use tilewright_ir::{Elem, Scalar};
use tilewright_passes::LaunchPlan;

/// A longer axis is printed as its ends, with so many elements at each.
const LONGEST_AXIS: usize = 32;
const EDGE: usize = 4;

/// The log of one kernel, which all its launches share.
pub struct Log(pub Tensor);

/// Held from the start of a launch that has a log until that is drained, so that another thread's records are not lost.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Log {
    pub fn new(device: &Device) -> Result<Log> {
        let log = device.zeros(Elem::I32, &[LOG_WORDS as usize])?;
        // It may be written on another stream than the one that cleared it.
        device.synchronize().map(|()| Log(log))
    }

    /// Writes the records to standard error, in the order of the tiles, and empties the log. A failed assertion is an error.
    pub fn drain(&self, plan: &LaunchPlan) -> Result<()> {
        let read = |words: u32| self.0.rows(0..words.min(LOG_WORDS) as usize)?.read::<u32>();
        let head = read(RECORDS)?;
        let (printed, failed) = (head[PRINTED as usize], head[FAILED as usize]);
        if printed == 0 && failed == 0 {
            return Ok(());
        }
        let text = records(&plan.messages, &read(RECORDS.saturating_add(printed))?[RECORDS as usize..], printed);
        self.0.buffer().write(&[0; 4 * FAILURE as usize])?;
        self.0.buffer().device().synchronize()?;
        std::io::stderr().write_all(text.as_bytes()).ok();
        let failure = &head[FAILURE as usize..];
        match plan.messages.get(failure[0] as usize).filter(|_| failed > 0) {
            Some(message) if failed == 1 => Err(Error::Failed(line(message, failure))),
            Some(message) => Err(Error::Failed(format!("{} ({failed} failures in all)", line(message, failure)))),
            None => Ok(()),
        }
    }
}

/// `printed` is how many words the kernel had to write, of which `words` may be only the first.
fn records(messages: &[Message], mut words: &[u32], printed: u32) -> String {
    let (mut all, is_cut) = (Vec::new(), words.len() < printed as usize);
    while let Some(message) = words.first().and_then(|&number| messages.get(number as usize))
        && let Some((record, rest)) = words.split_at_checked(message.words() as usize)
    {
        all.push((message, record));
        words = rest;
    }
    all.sort_by_key(|(message, record)| {
        Vec::from_iter(record[1..=message.indices.len()].iter().map(|it| it.cast_signed()))
    });
    let cut = is_cut.then(|| format!("the rest is lost: a launch can print at most {LOG_WORDS} numbers"));
    all.into_iter().map(|(message, record)| line(message, record)).chain(cut).map(|line| line + "\n").collect()
}

fn line(message: &Message, record: &[u32]) -> String {
    let (indices, mut words) = record[1..].split_at(message.indices.len());
    let indices = message.indices.iter().zip(indices).map(|(name, index)| format!(" {name}={}", index.cast_signed()));
    let parts = message.parts.iter().map(|part| {
        let own = words.split_off(..part.words() as usize).expect("a record has all its parts");
        match part {
            Part::Text(text) => text.clone(),
            Part::Value(elem, shape) => {
                let (low, high) = own.split_at(shape.iter().product::<u32>() as usize);
                let bits =
                    |place: usize| u64::from(low[place]) | u64::from(high.get(place).copied().unwrap_or(0)) << 32;
                nested(shape, 0, &|place| Scalar { elem: *elem, bits: bits(place) })
            }
            Part::Position(shape) => {
                let coordinate = |axis: usize| own[0] / shape[axis + 1..].iter().product::<u32>() % shape[axis];
                format!("at {:?}", Vec::from_iter((0..shape.len()).map(coordinate)))
            }
        }
    });
    format!("{}{}: {}", message.place, String::from_iter(indices), Vec::from_iter(parts).join(" "))
}

/// The `number`th tile of this shape among some elements, as nested lists.
fn nested(shape: &[u32], number: usize, element: &dyn Fn(usize) -> Scalar) -> String {
    let Some((&len, inner)) = shape.split_first() else { return element(number).to_string() };
    let item = |at: usize| match len as usize {
        len if len <= LONGEST_AXIS || at < EDGE || at + EDGE >= len => Some(nested(inner, number * len + at, element)),
        _ => (at == EDGE).then(|| "...".to_owned()),
    };
    format!(
        "[{}]",
        Vec::from_iter((0..len as usize).filter_map(item)).join(if inner.is_empty() { ", " } else { ",\n  " })
    )
}
