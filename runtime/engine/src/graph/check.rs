//! Checks a graph against its ops, and puts users' kernels in the place of those that they fit.

use super::{Call, Extent, Graph, Place, row_bytes, tensor};
use crate::Error;
use std::collections::HashMap;
use tilewright_ir::Elem;
use tilewright_ops::{Op, Source};

/// Any number of tokens would do, but with one a tensor's strides do not show.
const TOKENS: usize = 2;

impl Graph {
    /// Checks that every op takes its settings, and that each reads a buffer as the type and the width that it was
    /// written with.
    pub fn check(&self) -> Result<(), Error> {
        let (mut ops, mut written) = (vec![None; self.templates.len()], HashMap::new());
        for call in self.all_calls() {
            let template = &self.templates[call.template];
            let op: &Op = match &mut ops[call.template] {
                Some(op) => op,
                op => op.insert(
                    template.typical(TOKENS).map_err(|error| error.within(format!("the model's {}", call.label)))?,
                ),
            };
            // A draft's heads read several rows of logits as one.
            check_types(call, op, template.extent != Extent::Blocks, &mut written)?;
        }
        Ok(())
    }

    /// Runs a user's file for each use of the op `name` whose tensors it takes. It must take those of one.
    pub fn replace(&mut self, name: &str, source: &Source) -> Result<(), Error> {
        let (mut refusal, mut is_used) = (None, false);
        for (index, template) in self.templates.iter_mut().enumerate().filter(|(_, it)| it.kind.name == name) {
            let library = template.typical(TOKENS)?;
            let own = match library.replaced_by(source) {
                Ok(own) => own,
                Err(error) => {
                    refusal.get_or_insert(error.within(format!("the model's {}", library.key())));
                    continue;
                }
            };
            (template.replacement, is_used) = (Some(source.clone()), true);
            let private = own.outputs().iter().filter(|spec| !library.outputs().contains(spec));
            let private = private.map(|spec| (spec.name.clone(), Place::Private(spec.name.clone())));
            let calls = self.calls.iter_mut().chain(&mut self.draft_calls).chain(&mut self.mask_calls);
            for call in calls.filter(|call| call.template == index) {
                call.tensors.extend(private.clone());
            }
        }
        if is_used {
            return Ok(());
        }
        let mut known: Vec<_> = self.templates.iter().map(|template| template.kind.name).collect();
        known.sort_unstable();
        known.dedup();
        Err(refusal
            .unwrap_or_else(|| Error::Input(format!("the model runs no such op; its ops are {}", known.join(", ")))))
    }
}

/// `written` has the type and the bytes of a row of each work buffer.
fn check_types(call: &Call, op: &Op, has_rows: bool, written: &mut HashMap<Place, (Elem, usize)>) -> Result<(), Error> {
    for (name, place) in call.tensors.iter().filter(|(_, place)| matches!(place.whole(), Place::Work(_))) {
        let spec = tensor(op, name);
        let row = match place {
            Place::Columns { pitch, .. } => pitch * spec.elem.bytes() as usize,
            _ => row_bytes(spec),
        };
        if op.outputs().contains(spec) {
            written
                .insert(call.sum.as_ref().filter(|_| name == "out").unwrap_or(place.whole()).clone(), (spec.elem, row));
        } else if written.get(place.whole()).is_some_and(|&(elem, own)| elem != spec.elem || (has_rows && own != row)) {
            return Err(Error::Failed(format!("{} reads {place:?} as {spec}, which is not what it holds", call.label)));
        }
    }
    Ok(())
}
