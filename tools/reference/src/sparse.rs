//! Block-sparse attention, and the indexer that chooses its blocks.

use super::attention::attend_head;
use super::bounds::{Expected, F32};
use super::cache::{self, Cache};
use super::dots::dot;
use super::formats::between;
use super::inputs::{Random, Sequence, ints};
use super::{Part, Problem};
use rand::seq::{SliceRandom, index};
use std::ops::Range;
use tilewright_ops::{HostTensor, TensorSpec};

/// A token, as the last of the first `length` positions of a sequence.
struct Query {
    token: usize,
    length: usize,
    /// Its sequence's row of the page table.
    pages: Vec<f64>,
    page: usize,
    block: usize,
    slots: usize,
}

impl Query {
    /// `None` if the token belongs to no sequence, or to one whose lengths are wrong.
    fn of(problem: &Problem, token: usize) -> Option<Query> {
        let ints = |name| problem.ints(name).into_iter().map(i64::from).collect::<Vec<_>>();
        let (mut sequence, mut later, lengths) = (token, 0, ints("lengths"));
        if problem.inputs.contains_key("query_starts") {
            let (starts, counts, row) = (ints("query_starts"), ints("query_counts"), token as i64);
            sequence = (0..lengths.len()).find(|&it| (starts[it]..starts[it] + counts[it]).contains(&row))?;
            let (start, end) = (starts[sequence], starts[sequence] + counts[sequence]);
            (start >= 0 && end <= problem.shape("q")[0] as i64 && counts[sequence] <= lengths[sequence])
                .then_some(())?;
            later = end - 1 - row;
        }
        let (length, pages) = (usize::try_from(lengths[sequence] - later).ok()?, problem.matrix("pages").row(sequence));
        let [page, block] = ["page", "block"].map(|name| problem.number(name) as usize);
        (length <= pages.len() * page).then(|| Query {
            token,
            length,
            pages,
            page,
            block,
            slots: problem.shape("keys")[0],
        })
    }

    /// The number of blocks that it can see, its own included.
    fn blocks(&self) -> usize {
        self.length.div_ceil(self.block)
    }

    /// The slots of the positions that it sees of a block, if all of them are in the cache.
    fn slots(&self, block: usize) -> Option<Vec<usize>> {
        let slot = |at: usize| self.pages[at / self.page] as i64 * self.page as i64 + (at % self.page) as i64;
        let seen = block * self.block..self.length.min((block + 1) * self.block);
        seen.map(|at| usize::try_from(slot(at)).ok().filter(|&slot| slot < self.slots)).collect()
    }
}

/// Computes an output one token and head at a time. A head with no result is `width` times `lost`.
fn by_heads(
    problem: &Problem,
    name: &str,
    lost: f64,
    head: impl Fn(&Query, usize) -> Option<Vec<Expected>> + Sync,
) -> Part {
    let (heads, width) = (problem.shape(name)[1], problem.shape(name)[2..].iter().product());
    Part::compute(name, &problem.rows("q"), |token| {
        let query = Query::of(problem, token);
        let result = |number| query.as_ref().and_then(|query| head(query, number));
        (0..heads).flat_map(|number| result(number).unwrap_or_else(|| vec![Expected::exactly(lost); width])).collect()
    })
}

pub(super) fn index_rope(problem: &Problem) -> Vec<Part> {
    let (rotation, positions, slots) = (problem.matrix("rotation"), problem.ints("positions"), problem.ints("slots"));
    let (heads, half, elem) = (problem.shape("q")[1], rotation.columns, problem.op.outputs()[0].elem);
    let head = |token: usize, number: usize| -> Vec<Expected> {
        let is_sound = positions[token] >= 0 && (-1..problem.shape("keys")[0] as i32).contains(&slots[token]);
        let [cosine, sine] = [0, 1]
            .map(|part| rotation.picked(if is_sound { 2 * i64::from(positions[token]) + part } else { i64::MAX }));
        let (given, gain) =
            (problem.matrix("qk").row(token * (heads + 1) + number), problem.matrix("gain").row(number / heads));
        let width = given.len() as f64;
        let root = (given.iter().map(|x| x * x).sum::<f64>() / width + problem.number("eps")).sqrt();
        let x = |i: usize| given[i] / root * gain[i];
        let terms = (0..given.len()).map(|i| match i / half {
            0 => [x(i) * cosine[i], -x(i + half) * sine[i]],
            1 => [x(i) * cosine[i - half], x(i - half) * sine[i - half]],
            _ => [x(i), 0.0],
        });
        // Each term has the roundings of the norm, and two of its own.
        terms
            .map(|[a, b]| Expected { value: a + b, bound: (18.0 + 2.0 * width.sqrt()) * F32 * (a.abs() + b.abs()) })
            .collect()
    };
    let queries = |token| (0..heads).flat_map(|number| head(token, number)).map(|it| it.rounded(elem)).collect();
    let keys = cache::written(problem, cache::KEYS, elem, |token| head(token, heads));
    [Part::compute("q", &problem.rows("q"), queries)].into_iter().chain(keys).collect()
}

/// A row that is no sequence's query is not written, and so keeps the -1 that outputs start as.
pub(super) fn index(problem: &Problem) -> Part {
    by_heads(problem, "blocks", -1.0, |query, head| {
        let [top_k, first, local] = ["top_k", "init_blocks", "local_blocks"].map(|name| problem.number(name) as usize);
        let far = query.blocks().saturating_sub(local);
        let (first, scores) = (first.min(far), scores(problem, query, head, far)?);
        let forced = || (0..first).chain(far..query.blocks());
        let [low, high] = choices(&scores, first..far, top_k - forced().count()).map(|mut ids| {
            ids.extend(forced());
            ids.sort_unstable();
            ids.into_iter().map(|id| id as f64).chain(std::iter::repeat(-1.0)).take(top_k)
        });
        Some(low.zip(high).map(|(low, high)| between(low, high)).collect())
    })
}

/// The scores of the first `count` blocks, if all are finite. A maximum is no further off than its worst term.
fn scores(problem: &Problem, query: &Query, head: usize, count: usize) -> Option<Vec<Expected>> {
    let keys = Cache::of(problem, cache::KEYS);
    let row = cache::query(problem, problem.matrix("q").row(query.token * problem.shape("q")[1] + head));
    let larger = |a: Expected, b: Expected| Expected { value: a.value.max(b.value), bound: a.bound.max(b.bound) };
    let score = |block| {
        let products = query.slots(block)?.into_iter().map(|slot| dot(&row, &keys.row(slot)).after(1.0));
        products.reduce(larger).filter(|score| score.value.is_finite())
    };
    (0..count).map(score).collect()
}

/// The best `count` of the `candidates`. Equal scores go to the lower id. Where two differ by less than their errors,
/// either may win, so this gives the choice with the lowest ids and the one with the highest.
fn choices(scores: &[Expected], candidates: Range<usize>, count: usize) -> [Vec<usize>; 2] {
    let mut ranked: Vec<_> = candidates.collect();
    ranked.sort_by(|&a, &b| (scores[b].value + 0.0).total_cmp(&(scores[a].value + 0.0)));
    let (won, lost) = ranked.split_at(count.min(ranked.len()));
    let is_close = |a: Expected, b: Expected| a.value != b.value && (a.value - b.value).abs() < a.bound + b.bound;
    let has_rival = |id: usize, others: &[usize]| others.iter().any(|&other| is_close(scores[id], scores[other]));
    let (mut open, sure): (Vec<_>, Vec<_>) = won.iter().partition(|&&id| has_rival(id, lost));
    let places = open.len();
    open.extend(lost.iter().filter(|&&id| has_rival(id, won)));
    open.sort_unstable();
    [&open[..places], &open[open.len() - places..]].map(|taken| [&sure[..], taken].concat())
}

/// A row that is no sequence's query is not written, and so keeps the NaN that outputs start as.
pub(super) fn attention(problem: &Problem) -> Part {
    by_heads(problem, "out", f64::NAN, |query, head| {
        if query.length == 0 {
            return Some(vec![Expected::exactly(0.0); problem.shape("out")[2..].iter().product()]);
        }
        let mut named = problem.matrix("blocks").row(query.token * problem.shape("q")[1] + head);
        named.retain(|&id| id != -1.0);
        let is_valid = |j: usize| (0.0..query.blocks() as f64).contains(&named[j]) && !named[..j].contains(&named[j]);
        (!named.is_empty() && (0..named.len()).all(is_valid)).then_some(())?;
        let slots = named.iter().map(|&id| query.slots(id as usize)).collect::<Option<Vec<_>>>()?;
        Some(attend(problem, query.token, head, &slots.concat()))
    })
}

/// The query heads of one KV head, over these slots.
fn attend(problem: &Problem, token: usize, head: usize, slots: &[usize]) -> Vec<Expected> {
    let heads = problem.shape("q")[1];
    let [keys, values] = [cache::KEYS, cache::VALUES].map(|names| {
        let cache = Cache::of(problem, names);
        slots.iter().map(|slot| cache.row(slot * heads + head)).collect::<Vec<_>>()
    });
    let [out, _] = attend_head(problem, token, head, &keys, &values.iter().map(Vec::as_slice).collect::<Vec<_>>(), 0.0);
    out
}

/// For each query and head, its own block and a uniform choice of the earlier ones, in a random order with any padding.
/// The rows of no sequence hold ids that are not valid.
pub(super) fn random_blocks(
    spec: &TensorSpec,
    block: usize,
    sequences: &[Sequence],
    random: &mut Random,
) -> HostTensor {
    let (heads, top_k) = (spec.shape[1], spec.shape[2]);
    let mut ids = vec![i32::MAX; spec.elements()];
    for sequence in sequences.iter().filter(|it| it.length > 0) {
        let rows = ids[sequence.start * heads * top_k..].chunks_mut(top_k).take(sequence.queries * heads);
        for (row, named) in rows.enumerate() {
            let own = (sequence.length - sequence.queries + row / heads) / block;
            let chosen = index::sample(random, own, own.min(top_k - 1)).into_iter().chain([own]);
            named.fill(-1);
            named.iter_mut().zip(chosen).for_each(|(place, id)| *place = id as i32);
            named.shuffle(random);
        }
    }
    ints(&spec.shape, ids)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_scores_within_their_errors_leave_the_choice_open() {
        let scores = |values: [f64; 5]| values.map(|value| Expected { value, bound: 0.01 });
        assert_eq!(choices(&scores([1.0, 5.0, 3.0, 3.0, 3.0]), 0..5, 3), [[1, 2, 3], [1, 2, 3]]);
        assert_eq!(choices(&scores([2.99, 5.0, 1.0, 3.0, 2.9]), 0..5, 2), [[1, 0], [1, 3]]);
    }
}
