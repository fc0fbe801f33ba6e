//! Checks of an op's indices, for a caller that has them on the host. On a device, a bad one gives NaN.

use super::{attention, cache_layout};
use crate::values::Values;
use crate::{Error, HostTensors, Result};

/// Marks a row that is there only to fill a batch.
const PADDING: i32 = -1;

pub fn refuse(name: &str, place: &str, id: i32, allowed: &str) -> Result<()> {
    Err(Error::Input(format!("`{name}[{place}]` is {id}, but should be {allowed}")))
}

fn below(limit: u64) -> String {
    format!("at least 0 and below {limit}")
}

/// Checks that each element of the tensor `name` is below the dimension `dim`.
pub fn within(values: &Values, inputs: &HostTensors, name: &str, dim: &str) -> Result<()> {
    check(inputs, name, 0, values.size(dim))
}

/// The same, where an element may also be padding.
pub fn within_or_padding(values: &Values, inputs: &HostTensors, name: &str, dim: &str) -> Result<()> {
    check(inputs, name, PADDING, values.size(dim))
}

fn check(inputs: &HostTensors, name: &str, least: i32, limit: u64) -> Result<()> {
    let mut ids = inputs[name].to_i32().into_iter().enumerate();
    let Some((place, id)) = ids.find(|&(_, id)| id < least || i64::from(id) >= limit as i64) else { return Ok(()) };
    let padding = if least == PADDING { ", or -1 for padding" } else { "" };
    refuse(name, &place.to_string(), id, &(below(limit) + padding))
}

/// Checks that the scalar `name` is below the dimension `dim`.
pub fn scalar_within(values: &Values, name: &str, dim: &str) -> Result<()> {
    match values.get(name) {
        Some(value) if !(0..values.size(dim) as i64).contains(&value) => {
            Err(Error::Input(format!("`{name}` is {value}, but should be {}", below(values.size(dim)))))
        }
        _ => Ok(()),
    }
}

/// The queries of each sequence, if their bounds rise and are rows of `q`.
fn query_counts(bounds: &[i32], tokens: i64) -> Result<Vec<i32>> {
    for (place, (&least, &bound)) in [0].iter().chain(bounds).zip(bounds).enumerate() {
        if bound < least || i64::from(bound) > tokens {
            refuse("query_bounds", &place.to_string(), bound, &format!("from {least} to the {tokens} rows of `q`"))?;
        }
    }
    Ok(bounds.windows(2).map(|ends| ends[1] - ends[0]).collect())
}

/// Checks that no row of `q` belongs to two sequences.
fn disjoint(starts: &[i32], counts: &[i32]) -> Result<()> {
    let mut sequences: Vec<usize> = (0..counts.len()).filter(|&it| counts[it] > 0).collect();
    sequences.sort_by_key(|&it| starts[it]);
    let end = |it: usize| i64::from(starts[it]) + i64::from(counts[it]);
    sequences.array_windows().find(|&&[first, next]| end(first) > starts[next].into()).map_or(
        Ok(()),
        |&[first, next]| {
            let allowed =
                format!("outside rows {} to {} of `q`, which sequence {first} has", starts[first], end(first) - 1);
            refuse("query_starts", &next.to_string(), starts[next], &allowed)
        },
    )
}

/// Checks that attention's queries are rows of `q`, and that each page that they attend to is in the cache.
pub fn sequences(values: &Values, inputs: &HostTensors) -> Result<()> {
    let [page, width, window, slots, tokens] =
        ["PAGE", "MAX_PAGES", "WINDOW", "SLOTS", "TOKENS"].map(|name| values.size(name) as i64);
    let (pitch, last_head) = (cache_layout::pitch(values) as i64, cache_layout::last_head(values) as i64);
    let [starts, counts] = match inputs.get("query_bounds").map(|it| it.to_i32()) {
        Some(bounds) => {
            let counts = query_counts(&bounds, tokens)?;
            [Some(bounds), Some(counts)]
        }
        None => ["query_starts", "query_counts"].map(|name| inputs.get(name).map(|it| it.to_i32())),
    };
    starts.iter().zip(&counts).try_for_each(|(starts, counts)| disjoint(starts, counts))?;
    let pages = inputs["pages"].to_i32();
    for (sequence, length) in inputs["lengths"].to_i32().into_iter().enumerate() {
        let (place, count) = (sequence.to_string(), counts.as_ref().map_or(1, |counts| counts[sequence]));
        if length < 0 {
            return refuse("lengths", &place, length, "at least 0");
        }
        if count > 0 && i64::from(length) > width * page {
            return refuse(
                "lengths",
                &place,
                length,
                &format!("at most the {width} pages of {page} that `pages` holds"),
            );
        }
        if let Some(start) = starts.as_ref().map(|starts| starts[sequence]).filter(|_| count != 0) {
            if !attention::is_causal(values) && count < 0 {
                return refuse("query_counts", &place, count, "at least 0");
            }
            if attention::is_causal(values) && inputs.contains_key("query_bounds") && count > length {
                return refuse("lengths", &place, length, &format!("at least the sequence's {count} queries"));
            }
            if attention::is_causal(values) && !(0..=length).contains(&count) {
                return refuse("query_counts", &place, count, &format!("from 0 to the sequence's length, {length}"));
            }
            if start < 0 || i64::from(start) + i64::from(count) > tokens {
                return refuse(
                    "query_starts",
                    &place,
                    start,
                    &format!("where {count} of the {tokens} rows of `q` start"),
                );
            }
        }
        let length = i64::from(length);
        let first = if window > 0 { (length - i64::from(count) + 1 - window).max(0) } else { 0 };
        for column in (first / page..width).take_while(|column| count > 0 && column * page < length) {
            let id = pages[sequence * width as usize + column as usize];
            if id < 0
                || i64::from(id).saturating_mul(pitch).saturating_add(last_head)
                    > slots - (length - column * page).min(page)
            {
                let allowed = format!("a page of the cache, which has {slots} slots in pages of {page}");
                return refuse("pages", &format!("{sequence}, {column}"), id, &allowed);
            }
        }
    }
    Ok(())
}
