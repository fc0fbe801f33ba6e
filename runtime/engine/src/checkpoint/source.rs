//! Where mixers get their weights: from a checkpoint, or else as the config's rules predict them.
//!
//! Both give the same kind of description, so a command that reads no weights builds the graph that a checkpoint would.

use super::layout::{self, Arrangement, Shape, check_float};
use super::reader::{Reader, Spare};
use super::view::View;
use super::{Checkpoint, Fill, Matrix, Numbers};
use crate::config::quantization::Rules;
use crate::{Error, Format};
use safetensors::Dtype;
use std::collections::BTreeSet;
use std::ops::Range;

const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];

pub struct Source<'a> {
    pub(super) reader: Option<Reader<'a>>,
    pub rules: &'a Rules,
    /// What the names of the decoder's tensors start with, and what they may start with in the config's rules.
    pub root: &'static str,
    roots: &'a [&'static str],
    /// The type of the unquantised tensors that are not f32.
    pub(super) plain: Dtype,
}

/// A linear layer, or some of its rows.
#[derive(Clone)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Numbers>,
}

impl Linear {
    pub fn rows(&self, rows: Range<usize>) -> Linear {
        Linear { matrix: self.matrix.cut_rows(rows.clone()), bias: self.bias.as_ref().map(|bias| bias.slice(rows)) }
    }
}

impl<'a> Source<'a> {
    /// The root is the first under which the checkpoint has a weight of one of the modules `typical`. Other unquantised
    /// tensors must have that weight's type, or be f32.
    pub fn new(
        checkpoint: Option<&'a Checkpoint>,
        rules: &'a Rules,
        roots: &'a [&'static str],
        typical: &[&str],
    ) -> Source<'a> {
        let weight = |root: &str| typical.iter().find_map(|module| checkpoint?.get(&format!("{root}{module}.weight")));
        let root = roots.iter().copied().find(|root| weight(root).is_some()).unwrap_or(roots[0]);
        let plain = if weight(root).is_some_and(|it| it.dtype == Dtype::F16) { Dtype::F16 } else { Dtype::BF16 };
        Source { reader: checkpoint.map(Reader::new), rules, root, roots, plain }
    }

    pub fn has_checkpoint(&self) -> bool {
        self.reader.is_some()
    }

    /// Whether the checkpoint has this weight, in any format.
    pub fn has(&self, name: &str) -> bool {
        self.reader.as_ref().is_some_and(|reader| layout::is_stored(reader.checkpoint, name))
    }

    /// The first of the modules `names`, each with `prefix` before it, that has a weight; or else the first of all.
    pub fn module(&self, prefix: &str, names: &[&str]) -> String {
        let mut modules = names.iter().map(|name| format!("{prefix}{name}"));
        modules.find(|module| self.has(&format!("{module}.weight"))).unwrap_or_else(|| format!("{prefix}{}", names[0]))
    }

    /// The error for a checkpoint that has none of these tensors.
    pub fn missing(&self, names: &[String]) -> Option<Error> {
        self.reader.as_ref().map(|reader| reader.checkpoint.missing(names))
    }

    /// The format that the config gives a module. `aliases` are other names that its rules may use.
    pub fn stated(&self, module: &str, aliases: &[String]) -> Format {
        let names = aliases.iter().map(String::as_str).chain([module]).flat_map(|name| {
            let others =
                name.strip_prefix(self.root).map(|rest| self.roots.iter().map(move |root| format!("{root}{rest}")));
            others.into_iter().flatten().chain([name.to_owned()])
        });
        self.rules.format(names, module.ends_with("lm_head"))
    }

    /// The first of these tensors that exists.
    pub fn numbers(&mut self, names: &[String], shape: &[usize], fill: Fill) -> Result<Numbers, Error> {
        let Some(reader) = &mut self.reader else {
            return Ok(Numbers::random(&names[0], shape.iter().product(), fill));
        };
        let stored = reader.take(names)?;
        // AWQ and GPTQ save a quantised layer's bias in f16, whatever the model's type.
        let is_of_integers = self.rules.packing.is_some() && stored.dtype == Dtype::F16;
        check_float(stored, if is_of_integers { Dtype::F16 } else { self.plain })?;
        stored.check_shape(shape).map(|()| Numbers::stored(View::of(stored, 1)))
    }

    /// The first of these tensors that exists, which must be one positive number.
    pub fn scale(&mut self, names: &[String]) -> Result<Option<f32>, Error> {
        let Some(stored) = self.reader.as_mut().and_then(|reader| reader.take_any(names)) else { return Ok(None) };
        let is_one_float = FLOATS.contains(&stored.dtype) && stored.shape.iter().all(|&size| size == 1);
        let scale = is_one_float.then(|| View::of(stored, 1).numbers(0)[0]).filter(|it| *it > 0.0 && it.is_normal());
        scale
            .map(Some)
            .ok_or_else(|| stored.bad(format!("is {:?} {}; expected one positive number", stored.shape, stored.dtype)))
    }

    /// Fails if the checkpoint has one of these tensors and it is not all zeros. The message ends with `why`.
    pub fn refuse_offsets(&mut self, names: &[String], why: &str) -> Result<(), Error> {
        let mut stored = names.iter().filter_map(|name| self.reader.as_mut()?.take_any(std::slice::from_ref(name)));
        let offset = stored.find(|stored| stored.bytes().iter().any(|&byte| byte != 0));
        offset.map_or(Ok(()), |offset| Err(offset.bad(format!("is not all zeros, and {why}"))))
    }

    /// A module's weight, which must not be quantised.
    pub fn table(&mut self, module: &str, sides: [usize; 2]) -> Result<Matrix, Error> {
        let Some(reader) = &mut self.reader else { return Ok(Matrix::unknown(sides, Format::Plain)) };
        let stored = reader.take(&[format!("{module}.weight")])?;
        if !FLOATS.contains(&stored.dtype) {
            return Err(stored.bad(format!("is {}; expected BF16, F16 or F32", stored.dtype)));
        }
        stored.check_shape(&sides).map(|()| Matrix::plain(View::of(stored, sides[0])))
    }

    /// The matrices of the tensor `name`: one, or as `many` says. Without a checkpoint they have the `stated` format.
    pub fn matrices(
        &mut self,
        name: &str,
        [rows, columns]: [usize; 2],
        many: Option<(usize, Arrangement)>,
        stated: Format,
    ) -> Result<Vec<Matrix>, Error> {
        let (count, arrangement) = (many.map(|it| it.0), many.map_or(Arrangement::Stacked, |it| it.1));
        let Some(reader) = &mut self.reader else {
            return Ok(vec![Matrix::unknown([rows, columns], stated); count.unwrap_or(1)]);
        };
        layout::take(reader, name, &Shape { count, arrangement, rows, columns, rules: self.rules, stated }, self.plain)
    }

    /// A module's weight. Without a checkpoint it has the `stated` format.
    pub fn matrix(&mut self, module: &str, sides: [usize; 2], stated: Format) -> Result<Matrix, Error> {
        self.matrices(&format!("{module}.weight"), sides, None, stated).map(|mut all| all.remove(0))
    }

    pub fn bias(&mut self, module: &str, rows: usize, has_bias: bool) -> Result<Option<Numbers>, Error> {
        has_bias.then(|| self.numbers(&[format!("{module}.bias")], &[rows], Fill::Constant(0.0))).transpose()
    }

    pub fn linear(&mut self, module: &str, sides: [usize; 2], has_bias: bool) -> Result<Linear, Error> {
        let matrix = self.matrix(module, sides, self.stated(module, &[]))?;
        Ok(Linear { matrix, bias: self.bias(module, sides[0], has_bias)? })
    }

    /// A linear layer whose rows are `count` chunks of these sides. In block FP8, each was quantised by itself.
    pub fn chunks(
        &mut self,
        module: &str,
        count: usize,
        sides: [usize; 2],
        has_bias: bool,
    ) -> Result<Vec<Linear>, Error> {
        let ([rows, columns], name, stated) = (sides, format!("{module}.weight"), self.stated(module, &[]));
        let is_fp8 = |reader: &Reader| reader.checkpoint.get(&name).is_some_and(|it| it.dtype == Dtype::F8_E4M3);
        let own = |index: usize| index * rows..(index + 1) * rows;
        let matrices = if self.reader.as_ref().is_none_or(is_fp8) {
            self.matrices(&name, sides, Some((count, Arrangement::Concatenated)), stated)?
        } else {
            let whole = self.matrix(module, [count * rows, columns], stated)?;
            (0..count).map(|index| whole.cut_rows(own(index))).collect()
        };
        let bias = self.bias(module, count * rows, has_bias)?;
        let linear = |(index, matrix)| Linear { matrix, bias: bias.as_ref().map(|bias| bias.slice(own(index))) };
        Ok(matrices.into_iter().enumerate().map(linear).collect())
    }

    /// Fails if a tensor was not used, unless it is `spare`. Returns notes for the user.
    pub fn finish(&self, spare: &[Spare]) -> Result<BTreeSet<&'static str>, Error> {
        self.reader.as_ref().map_or(Ok(BTreeSet::new()), |reader| reader.finish(spare))
    }
}
