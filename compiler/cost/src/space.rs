//! The schedules of one kernel: the values of its parameters, and for each choice of those the settings of the knobs.

use crate::guesses::{Guess, Guesser, pinned};
use crate::knobs::{Family, Kind};
use crate::{Chip, Hints, Params, Profile};
use rayon::prelude::*;
use std::collections::BTreeMap;
use tilewright_ir::{Kernel, Op};

/// The size that is tried first, to see what kind of kernel this is.
const PROBE: u32 = 64;
const FEW_WAVES: f64 = 3.0;
/// A scan of no more choices than this is not worth trimming.
const FEW_CHOICES: usize = 32;

/// A kernel whose tuning parameters are still open.
pub struct Subject<'a> {
    /// Each parameter with the candidates that the source declares. A tile size may have none.
    pub params: Vec<(String, Vec<u32>)>,
    pub hints: &'a Hints,
    /// Gives the simplified IR, unless the kernel does not take these values.
    pub specialize: Box<Specialize<'a>>,
}

type Specialize<'a> = dyn Fn(&Params) -> Option<Kernel> + Sync + 'a;

pub struct Space<'a> {
    guesser: Guesser<'a>,
    specialize: Box<Specialize<'a>>,
    /// Each parameter with its values, the most natural first.
    params: Vec<(String, Vec<u32>)>,
    /// The tile sizes that the source leaves open, with the values that [`Space::refine`] has yet to add.
    open: BTreeMap<String, &'static [u32]>,
    /// The tile sizes past which a scan need not look.
    ample: Params,
    /// The guesses for each choice of parameters that has been looked at, the best first.
    seen: BTreeMap<Params, Vec<Guess>>,
}

impl<'a> Space<'a> {
    /// All its schedules have the `fixed` fields.
    pub fn new(
        chip: Chip<'a>,
        Subject { params, hints, specialize }: Subject<'a>,
        fixed: &'a [(String, u32)],
    ) -> Space<'a> {
        let guesser = Guesser::new(chip, hints, fixed);
        let mut space =
            Space { guesser, specialize, params, open: BTreeMap::new(), ample: Params::new(), seen: BTreeMap::new() };
        let mut first = space.natural();
        first.iter_mut().for_each(|(name, value)| *value = pinned(fixed, name, &[*value])[0]);
        let probe =
            [first, space.natural()].into_iter().find_map(|params| Some(((space.specialize)(&params)?, params)));
        let kind = space.kind(probe);
        for (name, values) in &mut space.params {
            if values.is_empty() && pinned(fixed, name, &[]).is_empty() {
                space.open.insert(name.clone(), kind.finer_sizes(name));
            }
            *values = pinned(fixed, name, if values.is_empty() { kind.tile_sizes(name) } else { values });
        }
        space
    }

    /// Also decides whether warp-level instructions are tried on a target that has larger ones.
    fn kind(&mut self, probe: Option<(Kernel, Params)>) -> Kind {
        let has_dot =
            probe.as_ref().is_none_or(|(kernel, _)| kernel.ops(kernel.body).any(|op| matches!(op, Op::Dot { .. })));
        if !has_dot || self.guesser.chip.target.gpu().is_none() {
            return if has_dot { Kind::DotsOnCpu } else { Kind::NoDots };
        }
        let usual = |guesser: &Guesser| *guesser.families.last().expect("a GPU has a family");
        let Some((kernel, params)) = probe else { return Kind::Dots(usual(&self.guesser)) };
        // What suits the kernel is judged with its knobs free.
        let mut free = Guesser { fixed: &[], families: self.guesser.families.clone(), ..self.guesser };
        let mut guesses = free.guesses(&kernel, &params, 0);
        if guesses.iter().any(Guess::is_smooth) {
            self.guesser.is_lenient = guesses.iter().any(|guess| guess.is_padded_chain);
        } else if self.guesser.widen() {
            free.widen();
            guesses = free.guesses(&kernel, &params, 0);
        }
        match guesses.first() {
            Some(guess) if guess.family == Family::Plain => Kind::Dots(Family::Plain),
            Some(guess) if guess.is_heavy => Kind::HeavyDots,
            _ => Kind::Dots(usual(&self.guesser)),
        }
    }

    /// The first value of each parameter.
    pub fn natural(&self) -> Params {
        let first = |(name, values): &(String, Vec<u32>)| (name.clone(), values.first().copied().unwrap_or(PROBE));
        self.params.iter().map(first).collect()
    }

    /// Adds tile sizes between the usual ones. They are too many for a quick scan.
    pub fn refine(&mut self) {
        for (name, values) in &mut self.params {
            values.extend(self.open.get_mut(name).map(std::mem::take).unwrap_or_default());
        }
    }

    fn profile(&self, params: &Params) -> Option<Profile> {
        Some(Profile::of(&(self.specialize)(params)?, self.guesser.hints, params))
    }

    /// Whether the best choice so far has so few waves of tiles that the fill of the last one matters.
    pub fn has_few_waves(&self) -> bool {
        let most = FEW_WAVES * f64::from(self.guesser.chip.processors);
        self.choices().into_iter().next().and_then(|params| self.profile(&params)).is_some_and(|it| it.tiles() <= most)
    }

    /// Looks at those choices of parameters that are new, on all cores.
    fn visit(&mut self, choices: &[Params]) {
        let new = choices.par_iter().filter(|params| !self.seen.contains_key(*params));
        let look = |params: &Params| {
            let moved = self.params.iter().filter(|(name, values)| params[name] != values[0]).count();
            Some(self.guesser.guesses(&(self.specialize)(params)?, params, moved))
        };
        let found: Vec<_> = new.map(|params| (params.clone(), look(params).unwrap_or_default())).collect();
        self.seen.extend(found);
    }

    /// For when the usual schedules are all refused, or need too many registers: adds warp-level instructions, and the least
    /// value of each parameter.
    pub fn widen(&mut self) {
        let mut choices =
            vec![self.params.iter().filter_map(|(name, values)| Some((name.clone(), *values.iter().min()?))).collect()];
        if self.guesser.widen() {
            choices.extend(std::mem::take(&mut self.seen).into_keys());
        }
        self.visit(&choices);
    }

    /// The score of the best guess for a choice that has been visited.
    fn score(&self, params: &Params) -> f64 {
        self.seen[params].first().map_or(f64::INFINITY, |guess| guess.score)
    }

    /// Looks at every choice of as many parameters as give at most `limit` choices, those with most values first.
    /// The others keep their first value.
    pub fn scan(&mut self, limit: usize) {
        let mut params = self.params.clone();
        params.sort_by_key(|(_, values)| std::cmp::Reverse(values.len()));
        let mut choices = vec![self.natural()];
        for (name, values) in &params {
            let values = if choices.len() == 1 { &values[..values.len().min(limit)] } else { values };
            if choices.len() * values.len() <= limit {
                choices =
                    choices.iter().flat_map(|choice| values.iter().map(|&value| with(choice, name, value))).collect();
            }
        }
        let ample = self.ample.clone();
        let trimmed = |choice: &Params| -> Params {
            let trim = |(name, &value): (&String, &u32)| (name.clone(), value.min(*ample.get(name).unwrap_or(&value)));
            choice.iter().map(trim).collect()
        };
        self.visit(&Vec::from_iter(choices.iter().filter(|&choice| trimmed(choice) == *choice).cloned()));
        // A kernel may need more, as one does whose tiles must be whole groups of scales.
        choices.retain(|choice| self.seen.get(&trimmed(choice)).is_none_or(Vec::is_empty));
        self.visit(&choices);
    }

    /// Makes scans pass over the tiles that only add padding. Those `held` are left alone, since another kernel may gain by them.
    pub fn trim(&mut self, held: &[String]) {
        let is_worthwhile =
            self.params.iter().map(|(_, values)| values.len()).fold(1, usize::saturating_mul) > FEW_CHOICES;
        let open = self
            .params
            .par_iter()
            .filter(|(name, _)| is_worthwhile && self.open.contains_key(name) && !held.contains(name));
        self.ample = open.filter_map(|(name, values)| Some((name.clone(), self.ample_size(name, values)?))).collect();
    }

    /// The least power of two from which a larger tile saves no tile and no step, and so only adds padding. It is not below the rows
    /// of a matrix instruction.
    fn ample_size(&self, name: &str, values: &[u32]) -> Option<u32> {
        let counts = |value| self.profile(&with(&self.natural(), name, value)).map(|it| (it.tiles(), it.steps));
        let largest = *values.iter().max()?;
        let least = counts(largest)?;
        let powers = (PROBE.ilog2()..largest.ilog2()).rev().map(|power| 1 << power).filter(|it| values.contains(it));
        powers.take_while(|&value| counts(value) == Some(least)).last()
    }

    /// Improves on `start` one parameter at a time, leaving those in `held` alone.
    pub fn descend(&mut self, start: &Params, held: &[String]) {
        let mut best = start.clone();
        self.visit(std::slice::from_ref(start));
        for (name, values) in self.params.clone().into_iter().filter(|(name, _)| !held.contains(name)) {
            let choices: Vec<_> = values.iter().map(|&value| with(&best, &name, value)).collect();
            self.visit(&choices);
            for next in choices {
                if self.score(&next) < self.score(&best) {
                    best = next;
                }
            }
        }
    }

    /// All guesses so far, the best first.
    pub fn ranked(&self) -> Vec<(&Params, &Guess)> {
        let all = self.seen.iter().flat_map(|(params, guesses)| guesses.iter().map(move |guess| (params, guess)));
        let mut all: Vec<_> = all.collect();
        all.sort_by(|a, b| a.1.score.total_cmp(&b.1.score));
        all
    }

    /// The choices so far that have a guess, the best first.
    pub fn choices(&self) -> Vec<Params> {
        let mut all: Vec<_> =
            self.seen.iter().filter_map(|(params, guesses)| Some((params, guesses.first()?))).collect();
        all.sort_by(|a, b| a.1.score.total_cmp(&b.1.score));
        all.into_iter().map(|(params, _)| params.clone()).collect()
    }
}

fn with(params: &Params, name: &str, value: u32) -> Params {
    let mut params = params.clone();
    params.insert(name.to_owned(), value);
    params
}
