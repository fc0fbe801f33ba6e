//! Finds each of the decoder's weights among a checkpoint's tensors, under any name that a family gives it.
//!
//! A weight is called after its call in the [program](crate::program) and the op's tensor, as in `3.qkv.w`.

use super::checkpoint::Checkpoint;
use super::matrix::{self, Matrix, Shape, check_float, is_stored};
use super::stack::Stack;
use super::view::View;
use super::{WIDENED, Weight, Weights, headwise};
use crate::config::{Attention, Experts, Layer};
use crate::{Config, Error, Format};
use safetensors::Dtype;
use tilewright_ir::Elem;

const HEAD: &str = "lm_head.weight";
const EMBEDDINGS: &str = "model.embed_tokens.weight";

pub struct Finder {
    pub checkpoint: Checkpoint,
    pub weights: Weights,
    plain: Dtype,
    hidden: usize,
    scale_blocks: Vec<[usize; 2]>,
}

/// Takes all the tensors, and gives `config` the type and the formats that they have.
pub fn find(checkpoint: Checkpoint, config: &mut Config) -> Result<Weights, Error> {
    let &mut Config { vocabulary, hidden, .. } = config;
    let mut finder = Finder::new(checkpoint, EMBEDDINGS, config)?;
    let table = finder.checkpoint.take(&[EMBEDDINGS.into()])?;
    config.elem = match table.dtype {
        Dtype::BF16 => Elem::Bf16,
        Dtype::F16 => Elem::F16,
        Dtype::F32 => {
            finder.weights.notes.insert("the checkpoint's f32 matrices are rounded to 16 bits");
            config.elem
        }
        other => return Err(table.bad(format!("is {other}; expected BF16, F16 or F32"))),
    };
    table.check_shape(&[vocabulary, hidden])?;
    finder.stacks([("embedding.table".into(), vec![vec![Matrix::plain(View::of(&table, vocabulary))]])]);
    finder.layers("model.", config)?;
    // A checkpoint may store the head even if it is tied, and transformers then uses it.
    if config.head.is_some() || is_stored(&finder.checkpoint, HEAD) {
        let head = finder.matrices(HEAD, None, [vocabulary, hidden], false)?;
        config.head = Some(finder.products(config.head.unwrap_or(Format::Plain), [("head.w".into(), vec![head])]));
    }
    config.fit_elem();
    finder.finish()
}

/// The modules that may hold a layer's router and experts.
fn blocks(layer: &str) -> [String; 2] {
    ["mlp", "block_sparse_moe"].map(|block| format!("{layer}.{block}"))
}

fn within(modules: &[String], names: &[&str]) -> Vec<String> {
    modules.iter().flat_map(|module| names.iter().map(move |name| format!("{module}.{name}"))).collect()
}

impl Finder {
    /// Unquantised tensors must be f32, or of the type that the tensor `typical` has.
    pub fn new(checkpoint: Checkpoint, typical: &str, config: &Config) -> Result<Finder, Error> {
        let plain = Some(checkpoint.dtype(typical)?).filter(|&dtype| dtype == Dtype::F16).unwrap_or(Dtype::BF16);
        let (hidden, scale_blocks) = (config.hidden, config.scale_blocks.clone());
        Ok(Finder { checkpoint, weights: Weights::default(), plain, hidden, scale_blocks })
    }

    /// Takes the layers and the last norm, whose tensors' names start with `root`.
    pub fn layers(&mut self, root: &str, config: &mut Config) -> Result<(), Error> {
        for (index, Layer { attention, experts, shared }) in config.layers.iter_mut().enumerate() {
            let layer = format!("{root}layers.{index}");
            for (own, name) in [("attention_norm", "input_layernorm"), ("experts_norm", "post_attention_layernorm")] {
                self.vector(format!("{index}.{own}.weight"), &[format!("{layer}.{name}.weight")], self.hidden)?;
            }
            self.attention(index, &format!("{layer}.self_attn"), attention)?;
            self.router(index, &layer, experts)?;
            self.experts(&format!("{index}.experts"), &blocks(&layer), experts)?;
            if let Some(shared) = shared {
                self.experts(&format!("{index}.shared"), &[format!("{layer}.shared_mlp")], shared)?;
            }
        }
        self.vector("norm.weight".into(), &[format!("{root}norm.weight")], self.hidden)
    }

    pub fn finish(mut self) -> Result<Weights, Error> {
        self.weights.notes.extend(self.checkpoint.finish()?);
        Ok(self.weights)
    }

    pub fn numbers(&mut self, names: &[String], shape: &[usize]) -> Result<View, Error> {
        let stored = self.checkpoint.take(names)?;
        check_float(&stored, self.plain)?;
        stored.check_shape(shape)?;
        Ok(View::of(&stored, shape[..shape.len() - 1].iter().product()))
    }

    pub fn vector(&mut self, own: String, names: &[String], length: usize) -> Result<(), Error> {
        let view = self.numbers(names, &[length])?;
        self.weights.stored.insert(own, Weight::Numbers(vec![view]));
        Ok(())
    }

    pub fn matrices(
        &mut self,
        name: &str,
        count: Option<usize>,
        sides: [usize; 2],
        transposed: bool,
    ) -> Result<Vec<Matrix>, Error> {
        let shape = Shape { count, rows: sides[0], columns: sides[1], transposed, blocks: &self.scale_blocks };
        matrix::take(&mut self.checkpoint, name, &shape, self.plain)
    }

    /// Registers the matrices of one op, and returns the format in which the op can take them all.
    pub fn stacks<const N: usize>(&mut self, named: [(String, Vec<Vec<Matrix>>); N]) -> Format {
        let stacks =
            named.map(|(name, experts)| (Stack { experts, factors: 1 + usize::from(name.ends_with("w13")) }, name));
        let common = stacks[0].0.format().filter(|&format| stacks.iter().all(|it| it.0.format() == Some(format)));
        if common.is_none() && stacks.iter().any(|(stack, _)| stack.is_quantized()) {
            self.weights.notes.insert(WIDENED);
        }
        self.weights.stored.extend(stacks.map(|(stack, name)| (name, Weight::Matrices(stack))));
        common.unwrap_or(Format::Plain)
    }

    /// Like [`Finder::stacks`], for an op whose config has `stated` a format. Tensors do not show how activations are
    /// quantised, so the config decides that.
    fn products<const N: usize>(&mut self, stated: Format, named: [(String, Vec<Vec<Matrix>>); N]) -> Format {
        match (stated, self.stacks(named)) {
            (Format::Widened, Format::Fp8Block) => {
                self.weights.notes.insert(WIDENED);
                stated
            }
            (Format::Mxfp4Inputs(_), Format::Mxfp4) => stated,
            (_, found) => found,
        }
    }

    fn attention(&mut self, index: usize, module: &str, attention: &mut Attention) -> Result<(), Error> {
        let &mut Attention { heads, kv_heads, head_dim, value_dim, .. } = attention;
        let (mut parts, mut biases) = (Vec::new(), Vec::new());
        let by_head = headwise::take(&mut self.checkpoint, module, attention, self.hidden, self.plain)?;
        for (name, rows) in ["q", "k", "v"].into_iter().zip(attention.rows()) {
            if name == "q" || by_head.is_none() {
                parts.extend(self.matrices(
                    &format!("{module}.{name}_proj.weight"),
                    None,
                    [rows, self.hidden],
                    false,
                )?);
            }
            if attention.qkv.bias {
                biases.push(self.numbers(&[format!("{module}.{name}_proj.bias")], &[rows])?);
            }
        }
        parts.extend(by_head.into_iter().flatten());
        attention.qkv.format = self.products(attention.qkv.format, [(format!("{index}.qkv.w"), vec![parts])]);
        self.weights.stored.insert(format!("{index}.qkv.bias"), Weight::Numbers(biases));

        let out = self.matrices(&format!("{module}.o_proj.weight"), None, [self.hidden, heads * value_dim], false)?;
        attention.out.format = self.products(attention.out.format, [(format!("{index}.out.w"), vec![out])]);
        if attention.out.bias {
            self.vector(format!("{index}.out.bias"), &[format!("{module}.o_proj.bias")], self.hidden)?;
        }
        if attention.sinks {
            let names = within(&[module.into()], &["sinks", "attention_sink_bias"]);
            self.vector(format!("{index}.attention.sinks"), &names, heads)?;
        }
        if let Some(over) = attention.norm_over {
            // The kernel takes a row of gains for each head, whether the norm is per head or across heads.
            let mut gains = Vec::new();
            for (name, count) in [("q", heads), ("k", kv_heads)] {
                let (copies, length) = if over == "head" { (count, head_dim) } else { (1, count * head_dim) };
                gains.extend(vec![self.numbers(&[format!("{module}.{name}_norm.weight")], &[length])?; copies]);
            }
            self.weights.stored.insert(format!("{index}.rope.gain"), Weight::Numbers(gains));
        }
        Ok(())
    }

    fn router(&mut self, index: usize, layer: &str, experts: &mut Experts) -> Result<(), Error> {
        let Some(router) = &mut experts.router else { return Ok(()) };
        let names = within(&blocks(layer), &["gate.weight", "router.weight", "router.layer.weight"]);
        let name = names.iter().find(|name| is_stored(&self.checkpoint, name));
        let name = name.ok_or_else(|| self.checkpoint.missing(&names))?;
        let matrix = self.matrices(name, None, [experts.count, self.hidden], false)?;
        router.elem = match matrix[0].codes.dtype {
            Dtype::BF16 => Elem::Bf16,
            Dtype::F16 => Elem::F16,
            _ => Elem::F32,
        };
        self.stacks([(format!("{index}.router.w"), vec![matrix])]);
        if router.logit_bias {
            self.vector(format!("{index}.router.bias"), &[name.replace(".weight", ".bias")], experts.count)?;
        }
        if router.choice_bias {
            let names = within(&blocks(layer), &["gate.e_score_correction_bias", "e_score_correction_bias"]);
            self.vector(format!("{index}.route.bias"), &names, experts.count)?;
        }
        Ok(())
    }

    fn experts(&mut self, own: &str, modules: &[String], experts: &mut Experts) -> Result<(), Error> {
        // For each layout, a tensor that identifies it, and the names of its gate, up and down projections, or of the
        // fused gate-up and down projections.
        const LAYOUTS: [(&str, &[&str]); 6] = [
            ("experts.0.gate_proj.weight", &["gate_proj", "up_proj", "down_proj"]),
            ("experts.0.w1.weight", &["w1", "w3", "w2"]),
            ("experts.0.gate_up_proj.weight", &["gate_up_proj", "down_proj"]),
            ("gate_proj.weight", &["gate_proj", "up_proj", "down_proj"]),
            ("experts.gate_up_proj", &["experts.gate_up_proj", "experts.down_proj"]),
            ("input_linear.weight", &["input_linear.weight", "output_linear.weight"]),
        ];
        let mut layouts = modules.iter().flat_map(|module| LAYOUTS.map(|(sign, names)| (module, sign, names)));
        let Some((module, sign, names)) =
            layouts.find(|(module, sign, _)| is_stored(&self.checkpoint, &format!("{module}.{sign}")))
        else {
            return Err(self.checkpoint.missing(&within(modules, &LAYOUTS.map(|(sign, _)| sign))));
        };
        let [(w13, w13_bias), (w2, w2_bias)] = match *names {
            [gate_up, down] if !sign.starts_with("experts.0.") => {
                self.stacked(&[gate_up, down].map(|name| format!("{module}.{name}")), experts)?
            }
            _ => self.apart(module, names, experts)?,
        };
        let named = [(format!("{own}.w13"), w13), (format!("{own}.w2"), w2)];
        experts.projections.format = self.products(experts.projections.format, named);
        for (name, bias) in [("w13_bias", w13_bias), ("w2_bias", w2_bias)] {
            self.weights.stored.insert(format!("{own}.{name}"), Weight::Numbers(bias));
        }
        Ok(())
    }

    /// Takes experts that each have their own tensors.
    fn apart(&mut self, module: &str, names: &[&str], experts: &Experts) -> Result<[Projections; 2], Error> {
        let mut both: [Projections; 2] = Default::default();
        let (first, last) = names.split_at(names.len() - 1);
        let is_joined = first.len() == 1;
        let up = [2 * experts.intermediate / first.len(), self.hidden];
        let products =
            [(first, up, is_joined && experts.interleaved), (last, [self.hidden, experts.intermediate], false)];
        for expert in 0..experts.count {
            let module = if experts.router.is_some() { format!("{module}.experts.{expert}") } else { module.into() };
            for ((matrices, biases), (names, sides, alternates)) in both.iter_mut().zip(products) {
                let mut parts = Vec::new();
                for name in names {
                    let weight = format!("{module}.{name}.weight");
                    for whole in self.matrices(&weight, None, sides, false)? {
                        parts.extend(gate_first(whole, &weight, alternates)?);
                    }
                    if experts.projections.bias {
                        let bias = self.numbers(&[format!("{module}.{name}.bias")], &sides[..1])?;
                        biases.extend(gate_bias_first(bias, alternates));
                    }
                }
                matrices.push(parts);
            }
        }
        Ok(both)
    }

    /// Takes experts that are stacked in two tensors.
    fn stacked(&mut self, names: &[String; 2], experts: &Experts) -> Result<[Projections; 2], Error> {
        let &Experts { count, intermediate, interleaved, .. } = experts;
        let mut both: [Projections; 2] = Default::default();
        let sides = [[2 * intermediate, self.hidden], [self.hidden, intermediate]];
        for (index, (matrices, biases)) in both.iter_mut().enumerate() {
            let (name, alternates) = (&names[index], interleaved && index == 0);
            for whole in self.matrices(name, experts.router.map(|_| count), sides[index], interleaved)? {
                matrices.push(gate_first(whole, name, alternates)?);
            }
            if experts.projections.bias {
                let all = self.numbers(&[format!("{name}_bias")], &[count, sides[index][0]])?;
                biases.extend((0..count).flat_map(|expert| gate_bias_first(all.select(expert, 1, 1), alternates)));
            }
        }
        Ok(both)
    }
}

/// Returns the matrix `name` unchanged, or its gate rows and its up rows if those are interleaved.
fn gate_first(whole: Matrix, name: &str, alternates: bool) -> Result<Vec<Matrix>, Error> {
    let parts = if alternates { whole.alternate_rows() } else { Some(vec![whole]) };
    parts.ok_or_else(|| {
        Error::Input(format!("tensor {name} alternates gate and up rows, and its blocks part such pairs"))
    })
}

/// The same for its bias, which is one row.
fn gate_bias_first(bias: View, alternates: bool) -> impl Iterator<Item = View> {
    let (column, ways) = (bias.transposed(), 1 + usize::from(alternates));
    (0..ways).map(move |first| column.select(first, ways, column.rows / ways).transposed())
}

/// For one projection, each expert's matrices, and all their biases.
type Projections = (Vec<Vec<Matrix>>, Vec<View>);
