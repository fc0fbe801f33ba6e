//! First candidates: what won for this op before, in an old table, at a nearby token count, or in another library.

use crate::imports::Import;
use tilewright_jit::{Hardware, KernelSpec, Row, Work, bucket_distance, model};
use tilewright_passes::Schedule;

/// The most seeds that come from table rows, and the most from imports.
const MOST: usize = 3;

#[derive(Clone, PartialEq)]
pub enum Seed {
    /// A schedule for each kernel that the row has.
    Row(Vec<Option<Schedule>>),
    /// Some fields, for the matrix kernels whose name has `only` in it.
    Fields { fields: Vec<(String, u32)>, only: String },
}

/// The seeds for an op, nearest token count first. Ties go to the earlier row.
pub fn seeds(hardware: &Hardware, work: &Work, rows: &[Row], imports: &[Import]) -> Vec<Seed> {
    let rows = rows.iter().filter(|row| row.key == work.key);
    let rows = rows
        .filter_map(|row| Some((bucket_distance(row.tokens, work.tokens)?, Seed::Row(row.schedules_of(work).ok()?))));
    let mut imports: Vec<_> = imports.iter().filter(|import| import.suits(&work.key)).collect();
    imports.sort_by_key(|import| !import.is_for(&hardware.table_id()));
    let configs = imports.into_iter().filter_map(|import| {
        let near =
            import.configs().filter_map(|(tokens, fields)| Some((bucket_distance(tokens, work.tokens)?, fields)));
        let (distance, fields) = near.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|(_, fields)| !fields.is_empty())?;
        Some((distance, Seed::Fields { fields, only: import.only.clone().unwrap_or_default() }))
    });
    [nearest(rows.collect()), nearest(configs.collect())].concat()
}

fn nearest(mut seeds: Vec<(f64, Seed)>) -> Vec<Seed> {
    seeds.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut distinct = Vec::new();
    for (_, seed) in seeds {
        if distinct.len() < MOST && !distinct.contains(&seed) {
            distinct.push(seed);
        }
    }
    distinct
}

impl Seed {
    /// The schedules that it suggests for the kernel with index `place`, closest to the original first.
    pub fn schedules(&self, hardware: &Hardware, place: usize, kernel: &KernelSpec) -> Vec<Schedule> {
        let (fields, only) = match self {
            Seed::Row(schedules) => return schedules[place].iter().cloned().collect(),
            Seed::Fields { fields, only } => (fields, only),
        };
        let params = kernel.params();
        let is_param = |name: &str| params.iter().any(|(own, _)| own == name);
        if !is_param("BK") || !kernel.name.contains(only) {
            return Vec::new();
        }
        // Another compiler's warps and stages may be infeasible here while its tile sizes are still good.
        let tiles: Vec<_> = fields.iter().filter(|(name, _)| is_param(name)).cloned().collect();
        let best = |fixed: &Vec<_>| Some(model::candidates(hardware, kernel, fixed).into_iter().next()?.schedule);
        [fields, &tiles].into_iter().filter_map(best).collect()
    }
}
