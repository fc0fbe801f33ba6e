//! Linear layers: which of them one GEMM can compute, and in what format.

use super::{Builder, DRAFT, Node, Place, kinds};
use crate::checkpoint::{Linear, Numbers, Stack};
use crate::{Error, Format};
use std::ops::Range;
use tilewright_device::ALIGNMENT;
use tilewright_ir::Elem;

pub const WIDENED: &str = "some quantised matrices are widened to 16 bits, as no kernel takes them as they are";

/// The gain of random projections whose output is added to the residual stream.
const BRANCH_GAIN: f32 = 0.25;

/// How `--quantize` and `tune --format` treat a matrix.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Experts,
    /// It gets any format but one of 4 bits.
    Projection,
    /// It is never quantised at load time.
    Kept,
}

/// Consecutive columns of a projection's result.
pub(crate) struct Output {
    pub name: &'static str,
    pub role: Role,
    pub parts: Vec<Linear>,
}

impl Output {
    pub fn new(name: &'static str, parts: Vec<Linear>) -> Output {
        Output { name, role: Role::Projection, parts }
    }
}

impl Stack {
    /// For matrices whose output is added to the residual stream.
    pub fn of_branch(mut self) -> Stack {
        self.deviation *= BRANCH_GAIN;
        self
    }
}

fn stack_of<'a>(parts: impl IntoIterator<Item = &'a Linear>) -> Stack {
    Stack::single(parts.into_iter().map(|part| part.matrix.clone()).collect())
}

impl Builder<'_> {
    /// The format in which an op takes matrices that the checkpoint has as `own`.
    pub fn format_for(&self, own: Format, role: Role) -> Format {
        match (self.stage.format, role) {
            (Some(Format::Plain), _) => Format::Plain,
            (None, _) | (_, Role::Kept) => own,
            (Some(asked), Role::Projection) if asked.has_four_bits() => Format::Plain,
            (Some(asked), _) => asked,
        }
    }

    /// The same for an op that is about to be emitted.
    pub fn settle_format(&mut self, own: Format, role: Role) -> Format {
        let (format, facts) = (self.format_for(own, role), &mut self.graph.facts);
        let known = &mut facts.formats[usize::from(self.stage.prefix == DRAFT)];
        if !known.contains(&format) {
            known.push(format);
        }
        facts.notes.extend((format == Format::Widened).then_some(WIDENED));
        format
    }

    /// A node for `gemm` with the weights `stack`, which are called `name` if several calls share them.
    pub fn gemm(&mut self, a: Place, stack: Stack, role: Role, name: Option<&str>) -> Node {
        let ([n, k], format) = (stack.sides(), self.settle_format(stack.format, role));
        let node = Node::default().formatted(format, self.elem, &["w"]).set("n", n).set("k", k).with("a", a);
        match name {
            Some(name) => node.sharing("w", name, stack.taken_as(format)),
            None => node.with("w", stack.taken_as(format)),
        }
    }

    /// Computes the `outputs` from `input`, in the type `out`. Neighbours share a GEMM if that changes neither's format.
    pub fn project(&mut self, input: &Place, out: Elem, outputs: &[Output]) -> Vec<Place> {
        let format =
            |all: &[Output]| self.format_for(stack_of(all.iter().flat_map(|it| &it.parts)).format, all[0].role);
        let width = |output: &Output| stack_of(&output.parts).sides()[0];
        let traits = |output: &Output| (format(std::slice::from_ref(output)), output.parts[0].bias.is_some());
        let joins = |all: &[Output]| {
            let is_aligned = |output| (width(output) * out.bytes() as usize).is_multiple_of(ALIGNMENT);
            let first = traits(&all[0]);
            all.iter().all(|output| is_aligned(output) && traits(output) == first) && format(all) == first.0
        };
        let (mut groups, mut rest) = (Vec::new(), outputs);
        while !rest.is_empty() {
            let count = 1 + (2..=rest.len()).take_while(|&count| joins(&rest[..count])).count();
            groups.extend(rest.split_off(..count));
        }

        let mut places = Vec::new();
        for group in groups {
            let (parts, whole) = (|| group.iter().flat_map(|output| &output.parts), Place::Work(group[0].name));
            let bias = parts().map(|part| part.bias.clone()).collect::<Option<_>>().map(Numbers::concat);
            let node = self.gemm(input.clone(), stack_of(parts()), group[0].role, None).maybe("bias", bias);
            self.emit(group[0].name, &kinds::GEMM, node.set("out", out).with("out", whole.clone()));
            let (pitch, mut first) = (group.iter().map(width).sum(), 0);
            for output in group {
                places.push(if group.len() == 1 {
                    whole.clone()
                } else {
                    Place::Columns { of: whole.clone().into(), first, pitch }
                });
                first += width(output);
            }
        }
        places
    }

    /// A projection that every rank computes whole, or whose rows are this rank's already.
    pub fn project_one(&mut self, name: &'static str, input: &Place, linear: Linear) -> Place {
        self.project(input, self.elem, &[Output::new(name, vec![linear])]).remove(0)
    }

    /// A mixer's output projection, of which this rank has the `columns`. The ranks' results are summed in `out`.
    pub fn project_out(
        &mut self,
        input: Place,
        linear: Linear,
        columns: Range<usize>,
        out: Place,
    ) -> Result<Place, Error> {
        let Linear { matrix, bias } = linear;
        let format = self.format_for(matrix.format(), Role::Projection);
        self.shard.check_columns("a layer's output projection", columns.len(), format)?;
        let stack = Stack::single(vec![matrix.cut([0..matrix.rows, columns])]).of_branch();
        let node = self.gemm(input, stack, Role::Projection, None).maybe("bias", self.once(bias));
        Ok(self.emit_summed("out", &kinds::GEMM, node, out))
    }
}
