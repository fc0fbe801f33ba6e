//! What an editor shows of a file that has no tensors yet: its errors, the types of its names, and where those are declared.
//!
//! Types depend on sizes, so each kernel is specialised for a few made-up sets of them. An error counts only if all the sets have
//! it. No made-up size is shown: `formula` puts names in their place.

mod formula;

use crate::check::{Program, check};
use crate::diagnostic::Loc;
use crate::{Bindings, Diagnostic, MAX_SOURCE_BYTES, TILE_SIZES, library, lower, parser};
use formula::{Witness, general};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Lengths that a file is unlikely to have by itself, and that still divide into the usual parts.
const DISTINCT: [u32; 12] = [352, 416, 224, 160, 544, 608, 736, 928, 992, 1184, 1312, 1376];
/// The other sets: a length for all dimensions, and those of `BM`, `BN` and `BK`.
const PLAIN: [(u32, [u32; 3]); 3] = [(128, [32, 64, 128]), (16, [64, 128, 32]), (1024, [16, 128, 256])];
/// Two more such sets. They say nothing of errors, but show where a number stops following a size, as `minimum(K, 4096)` does.
const EXTREME: [(u32, [u32; 3]); 2] = [(1, [1, 1, 1]), (1 << 15, [16, 16, 16])];
/// Each size costs two more specialisations, so a kernel's later ones are shown as `?`.
const MOST_PROBED: usize = 16;
/// A name in a function that has more types than this shows only its first ones.
const MOST_TYPES: usize = 4;

/// Places are ranges of bytes in `text`.
#[derive(Default)]
pub struct Survey {
    /// The file, with no byte order mark and with `\n` for line ends.
    pub text: String,
    pub errors: Vec<Problem>,
    /// Each name or call, and what it is in each place that its function is called from.
    pub types: BTreeMap<(usize, usize), Vec<String>>,
    /// Each use of a name, and its declaration.
    pub declarations: Vec<[Range<usize>; 2]>,
}

pub struct Problem {
    pub place: Range<usize>,
    /// With its help, if it has any, on a second line.
    pub message: String,
}

fn range(loc: Loc) -> Range<usize> {
    loc.start as usize..loc.end as usize
}

/// A kernel, and the names of the sizes that a call or a schedule must give it.
struct Subject<'a> {
    program: &'a Program,
    kernel: usize,
    /// The dimensions, and then the tile sizes.
    names: Vec<&'a String>,
    dims: usize,
}

/// What a kernel is for one set of made-up sizes.
struct Sample {
    sizes: Vec<u32>,
    has_optional: bool,
    error: Option<Problem>,
    /// What each place was, each time that it was reached.
    types: BTreeMap<(usize, usize), Vec<String>>,
}

impl<'a> Subject<'a> {
    fn new(program: &'a Program, kernel: usize) -> Subject<'a> {
        let signature = &program.signatures[kernel];
        let bare = signature.consts.iter().filter(|param| param.default.is_none()).map(|param| &param.name);
        let mut names: Vec<_> = signature.static_dims.iter().chain(bare).collect();
        let dims = names.len();
        names.extend(signature.tuning.iter().filter(|it| it.candidates.is_empty()).map(|it| &it.name));
        Subject { program, kernel, names, dims }
    }

    fn sample(&self, sizes: Vec<u32>, has_optional: bool) -> Sample {
        let (all, mut bindings) = (self.names.iter().zip(&sizes), Bindings::default());
        bindings.constants.extend(all.clone().take(self.dims).map(|(&name, &size)| (name.clone(), size.into())));
        let tensors = self.program.signatures[self.kernel].tensors.iter();
        bindings.present.extend(tensors.filter(|_| has_optional).map(|it| it.name.clone()));
        let params = all.skip(self.dims).map(|(&name, &size)| (name.clone(), size)).collect();
        let (outcome, notes) = lower::survey(self.program, self.kernel, &bindings, &params);
        let mut types = BTreeMap::<_, Vec<_>>::new();
        for (loc, text) in notes {
            types.entry((loc.start as usize, loc.end as usize)).or_default().push(text);
        }
        let error = outcome.err().map(|error| Problem { place: range(error.place()), message: error.with_help() });
        Sample { sizes, has_optional, error, types }
    }

    /// Each set with the optional tensors, and without them if there are any.
    fn samples(&self, sets: impl IntoIterator<Item = Vec<u32>>) -> Vec<Sample> {
        let has_any = self.program.signatures[self.kernel].tensors.iter().any(|tensor| tensor.optional);
        let cases = &[true, false][..1 + usize::from(has_any)];
        sets.into_iter().flat_map(|sizes| cases.iter().map(move |&has| self.sample(sizes.clone(), has))).collect()
    }

    fn plain(&self, (dim, tiles): (u32, [u32; 3])) -> Vec<u32> {
        let size = |name: &&String| TILE_SIZES.iter().zip(tiles).find(|(own, _)| *own == name).map_or(dim, |it| it.1);
        self.names.iter().map(size).collect()
    }

    /// `base` with each size in turn doubled, and halved.
    fn probes(&self, base: &Sample) -> Vec<Sample> {
        let probe = |index: usize, size: u32| {
            let mut sizes = base.sizes.clone();
            sizes[index] = size;
            self.sample(sizes, base.has_optional)
        };
        let sizes = base.sizes.iter().enumerate().take(MOST_PROBED);
        sizes.flat_map(|(index, size)| [size * 2, size / 2].map(|size| probe(index, size))).collect()
    }

    /// The text that `read` finds in the first of the `samples`, as it holds for all of them that have one.
    fn general<'s>(&self, samples: &[&'s Sample], read: impl Fn(&'s Sample) -> Option<&'s String>) -> String {
        let witnesses = samples.iter().filter_map(|it| Some(Witness { sizes: &it.sizes, text: read(it)? }));
        general(&self.names, &Vec::from_iter(witnesses))
    }
}

impl Survey {
    pub fn of(text: &str) -> Survey {
        let mut survey = Survey { text: crate::diagnostic::Source::new("", text).text.clone(), ..Survey::default() };
        let parsed = match text.len() {
            ..=MAX_SOURCE_BYTES => parser::parse(&survey.text),
            _ => Err(Diagnostic::new(format!("the file is larger than the limit of {MAX_SOURCE_BYTES} bytes"))),
        };
        match parsed.and_then(|file| check(file, Some(library::prelude()))) {
            Ok(program) => {
                survey.declarations = program.declarations.iter().map(|places| places.map(range)).collect();
                (0..program.kernels.len()).for_each(|kernel| survey.specialize(&program, kernel));
            }
            Err(error) => survey.errors.push(Problem { place: range(error.place()), message: error.with_help() }),
        }
        survey
    }

    fn specialize(&mut self, program: &Program, kernel: usize) {
        let subject = Subject::new(program, kernel);
        let distinct = DISTINCT.into_iter().cycle().take(subject.names.len()).collect();
        let usual = subject.samples([distinct].into_iter().chain(PLAIN.map(|set| subject.plain(set))));
        let extreme = subject.samples(EXTREME.map(|set| subject.plain(set)));
        let place_of = |sample: &Sample| sample.error.as_ref().map(|error| error.place.clone());
        let mut error = place_of(&usual[0]).filter(|place| {
            usual.iter().all(|it| place_of(it).as_ref() == Some(place))
                && self.errors.iter().all(|old| old.place != *place)
        });
        let mut seen = BTreeSet::new();
        for base in &usual {
            let new: Vec<_> = base.types.iter().filter(|(place, _)| seen.insert(**place)).collect();
            if new.is_empty() && error.is_none() {
                continue;
            }
            let probes = subject.probes(base);
            let others = usual.iter().chain(&extreme).filter(|it| it.has_optional == base.has_optional);
            let samples: Vec<_> = [base].into_iter().chain(&probes).chain(others).collect();
            if let Some(place) = error.take() {
                let message =
                    subject.general(&samples, |it| Some(&it.error.as_ref().filter(|it| it.place == place)?.message));
                self.errors.push(Problem { place, message });
            }
            for (place, texts) in new {
                let (known, mut met) = (self.types.entry(*place).or_default(), BTreeSet::new());
                for (time, _) in texts.iter().enumerate().filter(|(_, text)| met.insert(*text)).take(MOST_TYPES) {
                    let text = subject.general(&samples, |it| it.types.get(place)?.get(time));
                    known.extend((known.len() < MOST_TYPES && !known.contains(&text)).then_some(text));
                }
            }
        }
    }
}
