//! What an editor shows of a file that has no tensors yet: its errors, the types of its names, and where those are declared.
//!
//! Types depend on sizes, so each kernel is specialised for a few made-up sets of them. An error counts only if all the sets have
//! it. In the first set all sizes differ, so that they can be shown by their names.

use crate::check::{Program, check};
use crate::diagnostic::Loc;
use crate::{Bindings, Diagnostic, MAX_SOURCE_BYTES, Signature, library, lower, parser};
use std::collections::BTreeMap;
use std::ops::Range;

/// Lengths that a file is unlikely to have by itself, and that still divide into the usual parts.
const DISTINCT: [u32; 12] = [352, 416, 224, 160, 544, 608, 736, 928, 992, 1184, 1312, 1376];
/// The other sets: a length for all dimensions, and those of `BM`, `BN` and `BK`.
const PLAIN: [(u32, [u32; 3]); 3] = [(128, [32, 64, 128]), (16, [64, 128, 32]), (1024, [16, 128, 256])];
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

/// One set of made-up sizes for a kernel.
struct Sample {
    bindings: Bindings,
    params: BTreeMap<String, u32>,
    /// The name of each size that only one has.
    names: BTreeMap<String, String>,
}

impl Sample {
    fn all(signature: &Signature) -> Vec<Sample> {
        let bare = signature.consts.iter().filter(|param| param.default.is_none()).map(|param| &param.name);
        let dims: Vec<_> = signature.static_dims.iter().chain(bare).collect();
        let tiles: Vec<_> = signature.tuning.iter().filter(|it| it.candidates.is_empty()).map(|it| &it.name).collect();
        let sample = |sizes: Vec<u32>, has_optional: bool| {
            let (all, mut bindings) = (dims.iter().chain(&tiles).zip(&sizes), Bindings::default());
            bindings.constants.extend(all.clone().take(dims.len()).map(|(&name, &size)| (name.clone(), size.into())));
            bindings.present.extend(signature.tensors.iter().filter(|_| has_optional).map(|it| it.name.clone()));
            let params = all.clone().skip(dims.len()).map(|(&name, &size)| (name.clone(), size)).collect();
            let is_unique = |size: &u32| DISTINCT.contains(size) && sizes.iter().filter(|&it| it == size).count() == 1;
            let names = all.filter(|(_, size)| is_unique(size)).map(|(&name, size)| (size.to_string(), name.clone()));
            Sample { bindings, params, names: names.collect() }
        };
        let distinct = || DISTINCT.into_iter().cycle().take(dims.len() + tiles.len()).collect();
        let plain = PLAIN.map(|(dim, sizes)| {
            let size = |name: &&String| {
                crate::TILE_SIZES.iter().zip(sizes).find(|(own, _)| *own == name).map_or(dim, |it| it.1)
            };
            dims.iter().chain(&tiles).map(size).collect::<Vec<_>>()
        });
        let sets = [distinct()].into_iter().chain(plain);
        sets.flat_map(|sizes| [true, false].map(|has_optional| sample(sizes.clone(), has_optional))).collect()
    }

    /// `text` with names in place of the sizes.
    fn named(&self, text: &str) -> String {
        let words = text.as_bytes().chunk_by(|a, b| a.is_ascii_alphanumeric() == b.is_ascii_alphanumeric());
        let words = words.map(String::from_utf8_lossy);
        words.map(|word| self.names.get(&*word).cloned().unwrap_or_else(|| word.into_owned())).collect()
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
        let (mut errors, mut types) = (Vec::new(), BTreeMap::new());
        for sample in Sample::all(&program.signatures[kernel]) {
            let (outcome, notes) = lower::survey(program, kernel, &sample.bindings, &sample.params);
            let mut own = BTreeMap::<_, Vec<_>>::new();
            notes.into_iter().for_each(|(loc, text)| {
                own.entry((loc.start as usize, loc.end as usize)).or_default().push(sample.named(&text))
            });
            own.into_iter().for_each(|(place, texts)| _ = types.entry(place).or_insert(texts));
            let Err(error) = outcome else {
                errors.clear();
                break;
            };
            errors.push(Problem { place: range(error.place()), message: sample.named(&error.with_help()) });
        }
        if errors.iter().all(|error| error.place == errors[0].place) {
            let first = errors.into_iter().next();
            self.errors.extend(first.filter(|new| self.errors.iter().all(|old| old.place != new.place)));
        }
        for (place, texts) in types {
            let known = self.types.entry(place).or_default();
            for text in texts {
                known.extend((known.len() < MOST_TYPES && !known.contains(&text)).then_some(text));
            }
        }
    }
}
