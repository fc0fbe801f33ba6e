//! Checks of a recurrent layer's batch, for a caller that has it on the host. On a device, a bad sequence gives NaN.

use crate::library::ids::refuse;
use crate::values::Values;
use crate::{HostTensors, Result};
use std::collections::BTreeMap;

/// Checks that each sequence with tokens has rows and a slot of its own, and a length that includes those tokens.
pub fn check(values: &Values, inputs: &HostTensors) -> Result<()> {
    let [starts, counts] = ["query_starts", "query_counts"].map(|name| inputs.get(name).map(|it| it.to_i32()));
    let (lengths, [pool, tokens]) = (inputs["lengths"].to_i32(), ["SLOTS", "TOKENS"].map(|it| values.size(it) as i64));
    if let Some(runs) = inputs.get("runs") {
        check_runs(runs.to_i32().as_chunks().0, &inputs["slots"].to_i32())?;
    }
    let (mut holders, mut rows) = (BTreeMap::new(), Vec::new());
    for (sequence, slot) in inputs["slots"].to_i32().into_iter().enumerate() {
        let (place, count) = (sequence.to_string(), counts.as_ref().map_or(1, |counts| counts[sequence]));
        if count < 0 {
            return refuse("query_counts", &place, count, "at least 0");
        }
        if let Some(start) = starts.as_ref().map(|starts| starts[sequence]).filter(|_| count > 0) {
            if start < 0 || i64::from(start) + i64::from(count) > tokens {
                return refuse("query_starts", &place, start, &format!("where {count} of the {tokens} rows start"));
            }
            rows.push((start, start + count, sequence));
        }
        if count == 0 || slot == -1 {
            continue;
        }
        if !(0..pool).contains(&slot.into()) {
            return refuse("slots", &place, slot, &format!("at least 0 and below {pool}, or -1 for padding"));
        }
        if let Some(other) = holders.insert(slot, sequence) {
            return refuse("slots", &place, slot, &format!("different from `slots[{other}]`"));
        }
        if lengths[sequence] < count {
            return refuse(
                "lengths",
                &place,
                lengths[sequence],
                &format!("at least {count}, the number of new tokens"),
            );
        }
    }
    rows.sort_unstable();
    match rows.iter().zip(rows.iter().skip(1)).find(|((_, end, _), (start, ..))| start < end) {
        Some((&(first, end, other), &(start, _, sequence))) => {
            let allowed = format!("outside sequence {other}, which has rows {first} to {}", end - 1);
            refuse("query_starts", &sequence.to_string(), start, &allowed)
        }
        None => Ok(()),
    }
}

/// Checks that the runs of a decode cover each row once, padding aside.
fn check_runs(runs: &[[i32; 2]], slots: &[i32]) -> Result<()> {
    let mut end = 0;
    for (row, &[count, kept]) in runs.iter().enumerate() {
        let left = (runs.len() - row) as i32;
        if row < end && count != 0 {
            return refuse("runs", &format!("{row}, 0"), count, "0, since the row is in an earlier one's run");
        } else if row < end && slots[row] != -1 {
            return refuse("slots", &row.to_string(), slots[row], "-1, since the row is in an earlier one's run");
        } else if count == 0 && slots[row] == -1 {
            continue;
        } else if !(1..=left).contains(&count) {
            return refuse("runs", &format!("{row}, 0"), count, &format!("from 1 to the {left} rows that are left"));
        } else if !(1..=count).contains(&kept) {
            return refuse("runs", &format!("{row}, 1"), kept, &format!("from 1 to the run's {count} rows"));
        }
        end = row + count as usize;
    }
    Ok(())
}
