//! The settings and tensors of one call, as a mixer gathers them.

use super::{Extent, Place};
use crate::Format;
use crate::checkpoint::{Numbers, Stack};
use tilewright_ir::Elem;
use tilewright_ops::Settings;

#[derive(Clone, Default)]
pub(crate) struct Node {
    pub(super) settings: Settings,
    pub(super) tensors: Vec<(&'static str, Operand)>,
    pub(super) extent: Option<Extent>,
    pub(super) most_keys: Option<usize>,
}

/// A weight is named after its call's label and its tensor, as in `3.qkv.w`, unless several calls share it.
#[derive(Clone)]
pub(crate) enum Operand {
    Place(Place),
    Numbers(Numbers),
    Matrices(Stack),
    Shared(String, Stack),
}

impl From<Place> for Operand {
    fn from(place: Place) -> Operand {
        Operand::Place(place)
    }
}

impl From<Numbers> for Operand {
    fn from(numbers: Numbers) -> Operand {
        Operand::Numbers(numbers)
    }
}

impl From<Stack> for Operand {
    fn from(stack: Stack) -> Operand {
        Operand::Matrices(stack)
    }
}

impl Node {
    pub fn set(self, key: &str, value: impl ToString) -> Node {
        Node { settings: self.settings.with(key, value), ..self }
    }

    pub fn with(mut self, name: &'static str, operand: impl Into<Operand>) -> Node {
        self.tensors.push((name, operand.into()));
        self
    }

    /// Gives it a tensor that the op can do without.
    pub fn maybe(self, name: &'static str, operand: Option<impl Into<Operand>>) -> Node {
        operand.into_iter().fold(self, |node, operand| node.set(name, true).with(name, operand))
    }

    /// Gives it a weight under a name of its own.
    pub fn sharing(self, name: &'static str, weight: &str, stack: Stack) -> Node {
        self.with(name, Operand::Shared(weight.into(), stack))
    }

    pub fn over(self, extent: Extent) -> Node {
        Node { extent: Some(extent), ..self }
    }

    /// Says that it reads at most this many positions of a sequence's cache.
    pub fn seeing(self, most_keys: Option<usize>) -> Node {
        Node { most_keys, ..self }
    }

    /// Sets the format of its `matrices`, for activations of the type `elem`.
    pub fn formatted(self, format: Format, elem: Elem, matrices: &[&str]) -> Node {
        if format.stored() == Format::Plain {
            return self.set("format", elem);
        }
        let node = self.set("format", format).set("dtype", elem);
        match format {
            Format::Mxfp4Inputs(rule) => node.set("activations", rule.setting()),
            Format::Int4 { group, has_zeros } => matrices
                .iter()
                .fold(node.set("group_size", group), |node, name| node.set(&format!("{name}_zero"), has_zeros)),
            _ => node,
        }
    }
}
