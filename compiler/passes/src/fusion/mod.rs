//! Joins two kernels that run one after the other into one, in which each tile does the work of a tile of both.
//!
//! That is right if the two tiles own the same part of every tensor that one kernel writes and the other touches. What the second
//! would load then comes from the first's registers. Every store stays, so each tensor ends as it would have.

mod cells;
mod forward;

use crate::Refusal;
use crate::canonicalize::simplify::simplify;
use crate::edit::{Renames, tiles, types, written_tensors};
use cells::Pairing;
use cranelift_entity::SecondaryMap;
use tilewright_ir::{Arg, ArgData, Builder, Dim, Kernel, Op, Region, Tensor, TensorData};

/// Where the second kernel's tensors and arguments are among the first's.
struct Imports {
    tensors: SecondaryMap<Tensor, Option<Tensor>>,
    args: SecondaryMap<Arg, Option<Arg>>,
    /// Tensors that the second reads in another shape than the first has, each with that of the first. They are the last.
    reshaped: Vec<(Tensor, Tensor)>,
}

/// Both kernels are simplified. `same` names each tensor of the second that is one of the first, and then that one. Such tensors must have as
/// many elements at run time. The second's other tensors and arguments get `prefix` before their names.
pub fn fuse_kernels(
    first: &Kernel,
    second: &Kernel,
    same: &[(String, String)],
    prefix: &str,
) -> Result<Kernel, Refusal> {
    if [first, second].iter().any(|it| it.has_peers() || !it.messages.is_empty()) {
        return Err(Refusal::new("a kernel that signals, waits, prints or asserts runs alone"));
    } else if second.ops(second.body).any(|op| matches!(op, Op::Dot { .. })) {
        return Err(Refusal::new("the second kernel has a dot"));
    }
    let find = |kernel: &Kernel, name: &str| kernel.tensors.iter().find(|(_, it)| it.name == name).map(|it| it.0);
    let same: Vec<_> = same.iter().filter_map(|(own, other)| find(second, own).zip(find(first, other))).collect();
    let is_written = |&&(own, other): &&(Tensor, Tensor)| second.tensors[own].mutable || first.tensors[other].mutable;
    let conflicts: Vec<_> = same.iter().filter(is_written).copied().collect();

    let mut fused = first.clone();
    let imports = Imports::declare(&mut fused, second, &conflicts, prefix)?;
    let pairing = Pairing::of([first, second], &conflicts, &imports)?;
    append(&mut fused, second, &imports, &pairing);
    simplify(&mut fused);
    forward::forward_stores(&mut fused, &imports.reshaped);
    simplify(&mut fused);

    let kept = fused.tensors.len() - imports.reshaped.len();
    if fused.ops(fused.body).filter_map(Op::view).any(|view| view.tensor.as_u32() as usize >= kept) {
        return Err(Refusal::new("the second kernel reads a tensor in another shape, and not just as it was stored"));
    }
    fused.tensors = fused.tensors.values().take(kept).cloned().collect();
    let (written, (tiles, ..)) = (written_tensors(&fused), tiles(&fused).expect("a tile-level kernel has a `Tiles`"));
    let before = fused.walk(fused.body).into_iter().take_while(|&inst| inst != tiles);
    if before.filter_map(|inst| fused.insts[inst].op.view()).any(|view| written.contains(&view.tensor)) {
        return Err(Refusal::new("all the tiles of one kernel read what the other writes"));
    }
    fused.name = format!("{}_{}", first.name, second.name);
    Ok(fused)
}

impl Imports {
    fn declare(
        fused: &mut Kernel,
        second: &Kernel,
        conflicts: &[(Tensor, Tensor)],
        prefix: &str,
    ) -> Result<Imports, Refusal> {
        let mut imports = Imports { tensors: SecondaryMap::new(), args: SecondaryMap::new(), reshaped: Vec::new() };
        let mut reshaped = Vec::new();
        for &(own, other) in conflicts {
            let (data, known) = (&second.tensors[own], &mut fused.tensors[other]);
            // With one dynamic axis and rows of one size, tensors of as many elements have as many rows.
            let (Some((rows, row)), Some((known_rows, known_row))) = (rows_of(data), rows_of(known)) else {
                return Err(Refusal::new(format!(
                    "`{}` is not dense, or has a dynamic axis after its first",
                    data.name
                )));
            };
            let has_same_rows = match (rows, known_rows) {
                (Dim::Dynamic(arg), Dim::Dynamic(known)) => *imports.args[arg].get_or_insert(known) == known,
                _ => matches!(rows, Dim::Static(_)) && rows == known_rows,
            };
            let is_alike = data.dims[1..] == known.dims[1..];
            if !has_same_rows || row != known_row || data.elem != known.elem || (data.mutable && !is_alike) {
                return Err(Refusal::new(format!("the kernels do not see `{}` alike", data.name)));
            } else if is_alike {
                (imports.tensors[own], known.mutable) = (Some(other), true);
            } else {
                reshaped.push((own, other));
            }
        }
        for (arg, data) in &second.args {
            let named = ArgData { name: format!("{prefix}{}", data.name), ..data.clone() };
            imports.args[arg].get_or_insert_with(|| fused.args.push(named));
        }
        let is_apart = |own: &Tensor| conflicts.iter().all(|it| it.0 != *own);
        for own in second.tensors.keys().filter(is_apart).chain(reshaped.iter().map(|it| it.0)) {
            let mut data =
                TensorData { name: format!("{prefix}{}", second.tensors[own].name), ..second.tensors[own].clone() };
            let pitches = data.strides.iter_mut().flat_map(|it| &mut it.pitches);
            for dim in data.dims.iter_mut().chain(pitches) {
                if let Dim::Dynamic(arg) = dim {
                    *arg = imports.arg(*arg);
                }
            }
            imports.tensors[own] = Some(fused.tensors.push(data));
        }
        imports.reshaped = reshaped.into_iter().map(|(own, other)| (imports.tensor(own), other)).collect();
        Ok(imports)
    }

    fn tensor(&self, own: Tensor) -> Tensor {
        self.tensors[own].expect("every tensor is imported")
    }

    fn arg(&self, own: Arg) -> Arg {
        self.args[own].expect("every argument is imported")
    }

    /// Appends copies of the second kernel's instructions, up to any `Tiles`.
    fn copy(&self, b: &mut Builder, second: &Kernel, region: Region, renames: &mut Renames) {
        for data in second.regions[region].insts.iter().map(|&inst| &second.insts[inst]) {
            let mut op = match data.op {
                Op::Tiles { .. } => return,
                Op::Arg(arg) => Op::Arg(self.arg(arg)),
                ref op => op.clone(),
            };
            renames.apply(op.operands_mut());
            op.view_mut().into_iter().for_each(|view| view.tensor = self.tensor(view.tensor));
            for inner in op.regions_mut() {
                let (own, source) = (*inner, &second.regions[*inner]);
                *inner = b.nest(&types(second, &source.params), |b, params| {
                    renames.add_all(&source.params, params);
                    self.copy(b, second, own, renames);
                    source.yields.iter().map(|&value| renames.get(value)).collect()
                });
            }
            b.line = data.line;
            renames.add_all(&data.results, &b.inst(op, &types(second, &data.results)));
        }
    }
}

/// A dense tensor's first axis, and the elements of the rest if those are static.
fn rows_of(tensor: &TensorData) -> Option<(Dim, u64)> {
    let (&rows, rest) = tensor.dims.split_first().filter(|_| tensor.strides.is_none())?;
    let times = |all: u64, dim: &Dim| if let Dim::Static(size) = *dim { all.checked_mul(size.into()) } else { None };
    Some((rows, rest.iter().try_fold(1, times)?))
}

/// Puts what the second kernel does before its tiles before the first's, and each of its tiles after the first's.
fn append(fused: &mut Kernel, second: &Kernel, imports: &Imports, pairing: &Pairing) {
    let [(inst, _, body), (.., own_body)] =
        [&*fused, second].map(|it| tiles(it).expect("a tile-level kernel has a `Tiles`"));
    let (top, mut renames) = (fused.body, Renames::default());
    fused.regions[top].insts.retain(|&other| other != inst);
    let mut b = Builder::new(fused, top);
    imports.copy(&mut b, second, second.body, &mut renames);
    b.append(inst);
    b.region = body;
    let params = b.kernel.regions[body].params.clone();
    renames.add_all(&second.regions[own_body].params, &pairing.indices(&mut b, &params));
    imports.copy(&mut b, second, own_body, &mut renames);
}
