//! What one row measures: an op at one token count, and its data.

use crate::check::check_op;
use crate::routing::Routing;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{self, Path};
use tilewright_ir::Elem;
use tilewright_jit::{Error, Hardware, OpKey, Row, Setup, Source, bucket, model};
use tilewright_ops::{Op, Settings, TensorSpec, read_safetensors};

#[derive(Clone)]
pub struct Task {
    pub op: Op,
    pub(crate) setup: Setup,
}

/// An op as plain data, to send to another process. It includes a file's text, because the file may be edited during
/// tuning.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    name: String,
    text: Option<String>,
    /// The library op that the file replaces. The settings are then that op's.
    replaced: Option<String>,
    settings: BTreeMap<String, String>,
    tokens: u32,
    /// The tensors that the op's sizes and types were inferred from.
    tensors: Vec<(String, Elem, Vec<usize>)>,
}

fn whole(path: &Path) -> String {
    path::absolute(path).unwrap_or_else(|_| path.into()).display().to_string()
}

impl Task {
    /// A task on the tensors of the file `input`, or else on random ones. `routing` is `uniform`, `skewed` or a
    /// recording's path, and matters only to a MoE layer.
    pub fn new(op: Op, input: Option<&Path>, routing: Option<&str>) -> Result<Task, Error> {
        let routing =
            routing.filter(|name| op.definition().name() == "moe" && !name.trim().eq_ignore_ascii_case("uniform"));
        let is_skewed = |name: &str| name.trim().eq_ignore_ascii_case(Routing::SKEWED);
        let setup = Setup {
            file: op.source().map(|source| whole(source.module().file_name().as_ref())),
            input: input.map(whole),
            check: None,
            routing: routing.map(|name| if is_skewed(name) { Routing::SKEWED.into() } else { whole(name.as_ref()) }),
            set: op.arguments(),
        };
        if op.tokens() == 0 {
            return Err(Error::Input(format!("`{}` has nothing to time at 0 tokens", op.name())));
        }
        Routing::open(setup.routing.as_deref(), &op)?;
        Ok(Task { op, setup })
    }

    /// With a [check](crate::check) of the user's own.
    pub fn with_check(mut self, check: Option<&Path>) -> Result<Task, Error> {
        if let Some(path) = check {
            check_op(&Source::read(path)?, &self.op)?;
            self.setup.check = Some(whole(path));
        }
        Ok(self)
    }

    /// Rebuilds the task that a row was measured on. Its file may have changed since, which also changes the op's key.
    pub fn of_row(row: &Row) -> Result<Task, Error> {
        let Row { key, setup, tokens, .. } = row;
        let mut spec = Spec::new(key, setup, *tokens);
        if let Some((name, _)) = key.op.rsplit_once('@') {
            // If the table came from another machine, look for its file in the current directory.
            let moved = Path::new(name).is_file().then_some(name);
            let path =
                setup.file.as_deref().filter(|path| Path::new(path).is_file()).or(moved).or(setup.file.as_deref());
            spec.name = path.unwrap_or(name).to_owned();
            spec.text = Some(Source::read(spec.name.as_ref())?.module().text().to_owned());
        }
        let input = setup.input.as_deref().map(Path::new);
        let tensors = input.map(read_safetensors).transpose()?.unwrap_or_default();
        spec.tensors = tensors.into_iter().map(|(name, tensor)| (name, tensor.elem, tensor.shape)).collect();
        Task::new(spec.op()?, input, setup.routing.as_deref())?.with_check(setup.check.as_deref().map(Path::new))
    }

    /// The key and token bucket that identify its row in a table.
    pub(crate) fn identity(&self) -> (OpKey, u32) {
        (self.op.key(), bucket(self.op.tokens()))
    }

    pub(crate) fn spec(&self) -> Spec {
        let mut spec = Spec::new(&self.op.key(), &self.setup, self.op.tokens());
        if let Some(module) = self.op.source().map(Source::module) {
            (spec.name, spec.text) = (module.file_name().to_owned(), Some(module.text().to_owned()));
        }
        let tensors = self.op.inputs().iter().chain(self.op.outputs()).filter(|_| self.setup.input.is_some());
        Spec { tensors: tensors.map(|it| (it.name.clone(), it.elem, it.shape.clone())).collect(), ..spec }
    }

    /// The roofline time.
    pub(crate) fn floor_us(&self, hardware: &Hardware) -> f64 {
        let routing = Routing::open(self.setup.routing.as_deref(), &self.op).unwrap_or(Routing::Uniform);
        let operand = match self.op.definition().setting("format").as_deref() {
            Some("fp8_block" | "fp8_channel") => Elem::E4m3,
            Some("int8") => Elem::I8,
            _ => Elem::Bf16,
        };
        1e6 * model::floor(hardware, self.op.flops(), operand, routing.bytes(&self.op))
    }
}

impl Spec {
    fn new(key: &OpKey, setup: &Setup, tokens: u32) -> Spec {
        let library = Op::replaced_key(key);
        let settings = library.as_ref().unwrap_or(key).shape.clone().into_iter().chain(setup.set.clone()).collect();
        Spec {
            name: key.op.clone(),
            text: None,
            replaced: library.map(|it| it.op),
            settings,
            tokens,
            tensors: Vec::new(),
        }
    }

    pub fn op(&self) -> Result<Op, Error> {
        let source = self.text.as_ref().map(|text| Source::parse(&self.name, text)).transpose()?;
        let tensors: Vec<_> =
            self.tensors.iter().map(|(name, elem, shape)| TensorSpec::new(name, *elem, shape)).collect();
        let make = |settings: &Settings| match (&source, &self.replaced) {
            (Some(source), Some(library)) => Op::new(library, settings)?.replaced_by(source),
            (Some(source), None) => Op::from_some(source, settings, &tensors),
            (None, _) if tensors.is_empty() => Op::new(&self.name, settings),
            (None, _) => Op::infer(&self.name, settings, &tensors),
        };
        let settings = self.settings.iter().fold(Settings::default(), |all, (name, value)| all.with(name, value));
        // A file with no dynamic dimension takes no token count, and given tensors may have a different count.
        make(&settings.clone().with("tokens", self.tokens))
            .or_else(|error| make(&settings).and_then(|op| op.with_tokens(self.tokens)).map_err(|_| error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tilewright_device::Device;
    use tilewright_jit::{Jit, Options};

    #[test]
    fn an_op_reaches_a_worker_as_it_is() {
        for case in crate::cases(|_| true, true).unwrap() {
            let copy = Task::new(case.op.clone(), None, None).unwrap().spec().op().unwrap();
            let facts = |op: &Op| (op.key(), op.arguments(), op.inputs().to_vec(), op.outputs().to_vec());
            assert_eq!(facts(&copy), facts(&case.op));
        }
    }

    #[test]
    fn so_does_a_file_in_the_place_of_an_op() {
        let text = "type T = bf16\ntype W = bf16\ndyn M
            kernel k(weight: [H] W, residual: mut [M, H] f32, eps: f32, own: mut [M] f32, out: mut [M, H] T) {
                for t in tiles(M) { own[t] = eps; out[t, :] = T(residual[t, :] * weight[:]) }
            }";
        let replaced = |normalize: &str| {
            let settings = Settings::parse(&["tokens=3", "hidden=8", "format=f16", "norm=f32", "eps=0.25", normalize]);
            Op::new("rms_norm", &settings.unwrap())?.replaced_by(&Source::parse("own.tile", text)?)
        };
        let op = replaced("normalize=false").unwrap();
        let copy = Task::new(op.clone(), None, None).unwrap().spec().op().unwrap();
        let facts = |op: &Op| (op.key(), op.setting("eps"), op.inputs().to_vec(), op.outputs().to_vec());
        assert_eq!(facts(&copy), facts(&op));
        assert_eq!(facts(copy.replaced().unwrap()), facts(op.replaced().unwrap()));
        // The file cannot see this setting.
        assert_ne!(replaced("normalize=true").unwrap().key(), op.key());
    }

    #[test]
    fn every_shipped_row_names_an_op_as_the_library_does() {
        let shipped = Jit::new(&Device::cpu(), Options::default()).tables().survey();
        let tables = shipped.into_iter().filter(|found| found.folder.is_none());
        let rows: Vec<_> = tables.flat_map(|found| found.table.unwrap().rows).collect();
        assert!(!rows.is_empty());
        for row in rows {
            assert_eq!(Task::of_row(&row).unwrap().identity(), (row.key.clone(), row.tokens));
            assert_eq!(Op::library_key(&row.key), Ok(row.key));
        }
    }
}
