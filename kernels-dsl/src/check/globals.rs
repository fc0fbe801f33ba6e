//! The file-level names. A file's own names shadow the prelude's, so that additions to the prelude break no file.
//! They do so only in the file's own code, and not in the library code that it uses.

use crate::ast::{Expr, ExprKind, File, Ident, Meaning, Name};
use crate::builtin::BUILTINS;
use crate::diagnostic::{Loc, Result, quoted};
use crate::{Constant, Diagnostic, ElemRef, TILE_SIZES};
use std::collections::{BTreeMap, BTreeSet};
use tilewright_ir::Elem;

const MAX_NAMES: usize = 1024;

/// The fields of a schedule. They share a namespace with the tuning parameters.
const KNOBS: [&str; 17] = [
    "warps",
    "stages",
    "lag",
    "cluster",
    "cluster_axis",
    "band",
    "swap",
    "resident",
    "split",
    "prefetch",
    "stream",
    "queue",
    "across",
    "chiplet_run",
    "early",
    "mma_sync",
    "pingpong",
];

#[derive(Default)]
pub struct Globals {
    meanings: BTreeMap<String, Meaning>,
    /// Where the file's own names are declared.
    places: BTreeMap<String, Loc>,
    /// The names of each function's parameters.
    params: BTreeMap<String, Vec<String>>,
    prelude_params: BTreeMap<String, Vec<String>>,
    /// What library code was written against: all the built-ins and the prelude. The tile sizes are the file's to declare.
    standard: BTreeMap<String, Meaning>,
    /// The locations that library code has.
    uses: BTreeSet<u32>,
    /// The allowed values of each string parameter.
    pub choices: BTreeMap<String, Vec<String>>,
}

impl Globals {
    pub fn collect(file: &File, prelude: Option<&Globals>) -> Result<Globals> {
        let mut globals = prelude.map_or_else(Globals::built_in, Globals::exported);
        globals.uses = file.uses.iter().map(|loc| loc.start).collect();
        for (name, _) in &file.types {
            globals.declare(name, Meaning::TypeParam)?;
        }
        for name in &file.dynamic_dims {
            globals.declare(name, Meaning::DynamicDim)?;
        }
        for (name, param) in &file.consts {
            let meaning = match (prelude, &param.default) {
                (None, Some(Constant::Float(bits))) => Meaning::Constant(f32::from_bits(*bits).into()),
                _ => Meaning::Const,
            };
            globals.declare(name, meaning)?;
            globals.choices.insert(name.text.clone(), param.choices.clone());
        }
        for (name, _) in &file.tuning {
            if KNOBS.iter().any(|knob| knob.eq_ignore_ascii_case(&name.text)) {
                let error = Diagnostic::at(name.loc, format!("`{}` is a field of every schedule", name.text));
                return Err(error.help(format!("a tuning parameter cannot be named {}", quoted(KNOBS, "or"))));
            }
            globals.declare(name, Meaning::Tuning)?;
        }
        for (index, function) in file.functions.iter().enumerate() {
            globals.declare(&function.name, Meaning::Function(index))?;
            let params = function.params.iter().map(|param| param.text.clone());
            globals.params.insert(function.name.text.clone(), params.collect());
        }
        for shape in file.kernels.iter().flat_map(|(_, types)| types).filter_map(|param| param.ty.shape.as_ref()) {
            shape.iter().try_for_each(|size| globals.declare_dims(size))?;
        }
        globals.declare_kernels(file)?;
        globals.check_type_defaults(file)?;
        Ok(globals)
    }

    fn built_in() -> Globals {
        let builtins = BUILTINS.map(|(name, builtin, _)| (name, Meaning::Builtin(builtin)));
        let elems = Elem::ALL.map(|elem| (elem.name(), Meaning::Elem(elem)));
        let sizes = TILE_SIZES.map(|name| (name, Meaning::Tuning));
        let floats = [("INF", f32::INFINITY), ("NAN", f32::NAN)].map(|(name, it)| (name, Meaning::Constant(it.into())));
        let all = builtins.into_iter().chain(elems).chain(sizes).chain(floats);
        Globals { meanings: all.map(|(name, meaning)| (name.to_owned(), meaning)).collect(), ..Globals::default() }
    }

    /// What the prelude gives to other files.
    fn exported(&self) -> Globals {
        let public = self.meanings.iter().filter(|(name, _)| !name.starts_with('_'));
        let meanings = public.map(|(name, &meaning)| match meaning {
            Meaning::Function(index) => (name.clone(), Meaning::Prelude(index)),
            _ => (name.clone(), meaning),
        });
        let meanings: BTreeMap<_, _> = meanings.collect();
        let private = self.meanings.iter().filter(|(_, meaning)| matches!(meaning, Meaning::Builtin(_)));
        let standard = private.chain(&meanings).filter(|(_, meaning)| !matches!(meaning, Meaning::Tuning));
        let standard = standard.map(|(name, &meaning)| (name.clone(), meaning)).collect();
        Globals { meanings, standard, prelude_params: self.params.clone(), ..Globals::default() }
    }

    fn declare(&mut self, name: &Ident, meaning: Meaning) -> Result<()> {
        if let Some(&other) = self.places.get(&name.text) {
            return Err(declared_twice(name, other));
        }
        if self.places.len() == MAX_NAMES {
            return Err(Diagnostic::at(name.loc, format!("the file declares more than {MAX_NAMES} names")));
        }
        self.places.insert(name.text.clone(), name.loc);
        self.meanings.insert(name.text.clone(), meaning);
        Ok(())
    }

    /// A name in a tensor's shape that the file does not declare is a static dimension.
    fn declare_dims(&mut self, size: &Expr) -> Result<()> {
        match &size.kind {
            ExprKind::Name(name) if !self.places.contains_key(&name.ident.text) => match self.get(&name.ident.text) {
                Some(Meaning::Tuning) => Ok(()),
                _ => self.declare(&name.ident, Meaning::StaticDim),
            },
            ExprKind::Chain(first, links) => {
                self.declare_dims(first)?;
                links.iter().try_for_each(|(_, operand)| self.declare_dims(operand))
            }
            ExprKind::Call(call) => call.args.iter().try_for_each(|arg| self.declare_dims(arg)),
            _ => Ok(()),
        }
    }

    /// A kernel cannot be called, so it shadows nothing: `kernel softmax` can use the function `softmax`.
    fn declare_kernels(&mut self, file: &File) -> Result<()> {
        let mut places = BTreeMap::new();
        for (kernel, _) in &file.kernels {
            if let Some(other) = places.insert(&kernel.name.text, kernel.name.loc) {
                return Err(declared_twice(&kernel.name, other));
            }
            if self.get(&kernel.name.text).is_none() {
                self.declare(&kernel.name, Meaning::Kernel)?;
            }
        }
        Ok(())
    }

    fn check_type_defaults(&self, file: &File) -> Result<()> {
        let defaults: BTreeMap<_, _> = file.types.iter().map(|(name, default)| (&name.text, default)).collect();
        let mut settled = BTreeSet::new();
        for (name, default) in &file.types {
            self.tensor_elem(default)?;
            let chain = std::iter::successors(Some(name), |name| defaults.get(&name.text).copied());
            if chain.take_while(|name| !settled.contains(&name.text)).nth(defaults.len() + 1).is_some() {
                return Err(Diagnostic::at(default.loc, format!("the default of `{}` leads in a circle", name.text)));
            }
            settled.insert(&name.text);
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<Meaning> {
        self.meanings.get(name).copied()
    }

    /// What a name means where it is written.
    pub fn resolve(&self, name: &Ident) -> Option<Meaning> {
        let in_library = |loc: Loc| self.uses.contains(&loc.start);
        let is_standard = in_library(name.loc) && !self.place(&name.text).is_some_and(in_library);
        self.standard.get(&name.text).copied().filter(|_| is_standard).or_else(|| self.get(&name.text))
    }

    pub fn place(&self, name: &str) -> Option<Loc> {
        self.places.get(name).copied()
    }

    pub fn params(&self, function: &Name) -> Vec<&str> {
        let all = if let Meaning::Prelude(_) = function.meaning { &self.prelude_params } else { &self.params };
        all.get(&function.ident.text).into_iter().flatten().map(String::as_str).collect()
    }

    /// The names whose meaning passes a test.
    pub fn names(&self, test: impl Fn(Meaning) -> bool) -> impl Iterator<Item = &str> {
        self.meanings.iter().filter(move |(_, meaning)| test(**meaning)).map(|(name, _)| name.as_str())
    }

    /// The element type of a tensor, or the default of a type parameter.
    pub fn tensor_elem(&self, name: &Ident) -> Result<ElemRef> {
        match self.resolve(name) {
            Some(Meaning::Elem(elem)) => Ok(ElemRef::Fixed(elem)),
            Some(Meaning::TypeParam) => Ok(ElemRef::Param(name.text.clone())),
            _ => Err(self.unknown_type(name)),
        }
    }

    pub fn unknown_type(&self, name: &Ident) -> Diagnostic {
        let types = || self.names(|meaning| matches!(meaning, Meaning::Elem(_) | Meaning::TypeParam));
        let error = Diagnostic::at(name.loc, format!("unknown type `{}`", name.text));
        error
            .help(format!(
                "the types are {}; declare a parameter as `type {} = bf16`",
                quoted(types(), "and"),
                name.text
            ))
            .translate(&name.text)
    }
}

pub fn declared_twice(name: &Ident, other: Loc) -> Diagnostic {
    let (first, second) = if other.start < name.loc.start { (other, name.loc) } else { (name.loc, other) };
    Diagnostic::at(second, format!("`{}` is declared twice", name.text)).also(first, "first declared here")
}
