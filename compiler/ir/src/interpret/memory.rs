//! The caller's tensors and arguments, and the access records that detect races.

use super::peers::{self, Peers, Visit};
use super::wide;
use crate::fault::{Checked, require};
use crate::{AtomicOp, BinaryOp, Dim, Elem, Kernel, MAX_DIM, Scalar, Tensor};
use cranelift_entity::EntityRef;
use std::collections::HashMap;
use std::sync::atomic::AtomicU8;
use std::time::{Duration, Instant};

/// A tensor's elements, little-endian and at any alignment. Bytes past the last element are left alone.
#[derive(Debug)]
pub enum Bytes<'a> {
    Read(&'a [u8]),
    /// What a mutable tensor needs.
    Write(&'a mut [u8]),
    /// Memory that other ranks use at the same time, with their group and this launch's rank in it. All such tensors of
    /// a launch have the same group and rank.
    Shared(&'a [AtomicU8], &'a Peers, u32),
}

/// The offset that marks an element as out of bounds.
pub(super) const OUTSIDE: usize = usize::MAX;

/// A view whose indices are known: the offset of each of its elements in the tensor.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Window {
    pub tensor: Tensor,
    pub places: Vec<usize>,
}

/// The kinds of access, as bits. Many tiles may read an element, or change it atomically, but not both.
const READ: u64 = 1;
const ADD: u64 = 2;
const WRITE: u64 = READ | ADD;
/// Stands for more than one tile.
const MANY: u64 = u32::MAX as u64;

/// Who touches an element.
#[derive(Clone, Copy)]
pub(super) struct Who {
    /// The index of the tile, or at the scheduled level of the block.
    pub unit: u32,
    /// For a partition's own threads, the `Barrier`s that they have passed. Nothing else orders their accesses.
    pub barriers: Option<u32>,
}

/// A tile index or a barrier count, with the kinds of access in the two lowest bits.
type Record = u64;

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub size: u32,
    /// In elements.
    pub stride: usize,
}

struct Storage<'a> {
    bytes: Bytes<'a>,
    elem: Elem,
    axes: Vec<Axis>,
    /// For each element, the tile that touched it. Empty if that is not tracked.
    touched: Vec<Record>,
    /// Likewise, how many barriers had been passed when it was last touched.
    recent: Vec<Record>,
}

pub(super) struct Memory<'a> {
    kernel: &'a Kernel,
    tensors: Vec<Storage<'a>>,
    pub args: &'a [Scalar],
    /// The tensors that no earlier kernel is taken to be writing still.
    pub settled: Vec<Tensor>,
    visit: Option<Visit<'a>>,
    /// For each block, the barriers that it had passed at its last access to a shared tensor, and at its last wait.
    latest: HashMap<u32, [Option<u32>; 2]>,
}

impl<'a> Memory<'a> {
    pub fn new(kernel: &'a Kernel, given: &'a mut [Bytes], args: &'a [Scalar], races: bool) -> Checked<Memory<'a>> {
        require!(given.len() == kernel.tensors.len(), "it takes {} tensors, not {}", kernel.tensors.len(), given.len());
        require!(args.len() == kernel.args.len(), "it takes {} arguments, not {}", kernel.args.len(), args.len());
        for (arg, value) in kernel.args.values().zip(args) {
            require!(arg.elem == value.elem, "`{}` must be {}, not {}", arg.name, arg.elem, value.elem);
            require!(!arg.is_dim || value.word() <= MAX_DIM, "`{}` must be in 0..={MAX_DIM}, not {value}", arg.name);
        }
        let (mut tensors, mut visit) = (Vec::new(), None);
        for (tensor, bytes) in kernel.tensors.values().zip(given) {
            let size = |dim: &Dim| match *dim {
                Dim::Static(size) => size,
                Dim::Dynamic(arg) => args[arg.index()].word(),
            };
            let dims: Vec<u32> = tensor.dims.iter().map(size).collect();
            let stride =
                |axis| tensor.stride(axis).iter().fold(1usize, |all, dim| all.saturating_mul(size(dim) as usize));
            let axes: Vec<_> =
                dims.iter().enumerate().map(|(axis, &size)| Axis { size, stride: stride(axis) }).collect();
            let reach =
                |end: usize, axis: &Axis| end.saturating_add(axis.stride.saturating_mul(axis.size as usize - 1));
            let elements = if dims.contains(&0) { 0 } else { axes.iter().fold(1, reach) };
            let (length, bytes) = match bytes {
                Bytes::Read(_) if tensor.mutable => return Err(format!("`{}` must be writable", tensor.name)),
                Bytes::Read(bytes) => (bytes.len(), Bytes::Read(bytes)),
                Bytes::Write(bytes) => (bytes.len(), Bytes::Write(bytes)),
                &mut Bytes::Shared(bytes, peers, rank) => {
                    visit.get_or_insert_with(|| Visit::new(peers, rank));
                    (bytes.len(), Bytes::Shared(bytes, peers, rank))
                }
            };
            let needed = elements.saturating_mul(tensor.elem.bytes() as usize);
            require!(needed <= length, "`{}` is {dims:?} {}, but has {length} bytes", tensor.name, tensor.elem);
            let touched = vec![0; if races && tensor.mutable { elements } else { 0 }];
            let recent = vec![0; if kernel.is_scheduled() { touched.len() } else { 0 }];
            tensors.push(Storage { bytes, elem: tensor.elem, axes, touched, recent });
        }
        Ok(Memory { kernel, tensors, args, settled: Vec::new(), visit, latest: HashMap::new() })
    }

    pub fn axes(&self, tensor: Tensor) -> &[Axis] {
        &self.tensors[tensor.index()].axes
    }

    pub fn load(&mut self, window: &Window, who: Who) -> Checked<Vec<u32>> {
        self.touch(window, who, READ)?;
        self.share(window, who, false)?;
        let storage = &self.tensors[window.tensor.index()];
        let elements = window.places.iter().map(|&place| storage.get(place));
        Ok(if storage.elem == Elem::I64 { wide::words(elements) } else { elements.map(Scalar::word).collect() })
    }

    pub fn store(&mut self, window: &Window, values: &[u32], who: Who) -> Checked {
        self.touch(window, who, WRITE)?;
        self.share(window, who, true)?;
        let storage = &mut self.tensors[window.tensor.index()];
        let values = wide::scalars(storage.elem, values);
        window.places.iter().zip(values).for_each(|(&place, value)| storage.set(place, value));
        Ok(())
    }

    /// `operands` are the values, and the second operand if it has one.
    pub fn atomic(&mut self, op: AtomicOp, window: &Window, operands: [&[u32]; 2], who: Who) -> Checked<Vec<u32>> {
        self.touch(window, who, ADD)?;
        match op {
            AtomicOp::Signal => return self.signal(window, operands[0], who),
            AtomicOp::Wait(_) => return Ok(self.wait(window, operands, who)),
            // These are atomic only within a device, so to other ranks they are stores.
            _ => self.share(window, who, true)?,
        }
        let storage = &mut self.tensors[window.tensor.index()];
        let (elem, [values, expected]) = (storage.elem, operands.map(|words| wide::scalars(storage.elem, words)));
        let change = |(number, (&place, value)): (usize, (&usize, Scalar))| {
            let old = storage.get(place);
            let combined = |op| old.cast(elem.arithmetic()).binary(op, value.cast(elem.arithmetic())).cast(elem);
            let new = match op {
                AtomicOp::Add => combined(BinaryOp::Add),
                AtomicOp::Min => combined(BinaryOp::Min),
                AtomicOp::Max => combined(BinaryOp::Max),
                AtomicOp::CompareSwap(_) if old == expected[number] => value,
                _ => old,
            };
            storage.set(place, new);
            old
        };
        Ok(wide::words(window.places.iter().zip(values).enumerate().map(change)))
    }

    fn signal(&mut self, window: &Window, values: &[u32], who: Who) -> Checked<Vec<u32>> {
        let [accessed, _] = *self.latest.entry(who.unit).or_default();
        require!(
            accessed.is_none() || accessed != who.barriers,
            "there is no barrier between an access and this signal"
        );
        let storage = &mut self.tensors[window.tensor.index()];
        for (&place, &value) in window.places.iter().zip(values) {
            match storage.shared(place).zip(self.visit.as_mut()) {
                Some((flag, visit)) => visit
                    .signal(who.unit, flag, value.cast_signed())
                    .map_err(|why| storage.race(&self.kernel.tensors[window.tensor].name, place, &why))?,
                None => storage.set(place, value.cast_signed().into()),
            }
        }
        Ok(vec![0; values.len()])
    }

    /// Nothing else can raise a flag that is not shared, so a wait for one takes no time.
    fn wait(&mut self, window: &Window, [wanted, patience]: [&[u32]; 2], who: Who) -> Vec<u32> {
        self.latest.entry(who.unit).or_default()[1] = who.barriers;
        let (storage, start) = (&self.tensors[window.tensor.index()], Instant::now());
        let is_late = |((&place, &wanted), &patience): ((&usize, &u32), &u32)| {
            let deadline = start + Duration::from_millis(patience.cast_signed().try_into().unwrap_or(0));
            u32::from(match storage.shared(place).zip(self.visit.as_mut()) {
                Some((flag, visit)) => !visit.wait(who.unit, flag, wanted.cast_signed(), deadline),
                None => place != OUTSIDE && !peers::has_reached(storage.get(place).to_i32(), wanted.cast_signed()),
            })
        };
        window.places.iter().zip(wanted).zip(patience).map(is_late).collect()
    }

    /// Checks an access against those of other ranks, if the tensor is shared.
    fn share(&mut self, window: &Window, who: Who, writes: bool) -> Checked {
        let storage = &self.tensors[window.tensor.index()];
        let (Bytes::Shared(..), Some(visit)) = (&storage.bytes, &mut self.visit) else { return Ok(()) };
        let [accessed, waited] = self.latest.entry(who.unit).or_default();
        require!(waited.is_none() || *waited != who.barriers, "there is no barrier between a wait and this access");
        *accessed = who.barriers;
        window.places.iter().try_for_each(|&place| {
            let checked = storage.shared(place).map_or(Ok(()), |element| visit.access(who.unit, element, writes));
            checked.map_err(|why| storage.race(&self.kernel.tensors[window.tensor].name, place, &why))
        })
    }

    fn touch(&mut self, window: &Window, who: Who, way: u64) -> Checked {
        let storage = &mut self.tensors[window.tensor.index()];
        if storage.touched.is_empty() {
            return Ok(());
        }
        let (who, barriers) = (u64::from(who.unit), who.barriers);
        for &place in &window.places {
            let Some(record) = storage.touched.get_mut(place) else { continue };
            let (other, ways) = (*record >> 2, *record & WRITE);
            if ways == 0 || other == who {
                *record = who << 2 | ways | way;
            } else if ways == way && way != WRITE {
                *record = MANY << 2 | way;
            } else {
                let unit = if self.kernel.is_scheduled() { "block" } else { "tile" };
                let other = if other == MANY { "others".to_owned() } else { format!("{unit} {other}") };
                let element = format!("{}{:?}", self.kernel.tensors[window.tensor].name, storage.coordinates(place));
                return Err(format!("a race: {unit} {who} and {other} touch `{element}`, and one of them writes it"));
            }
        }
        let Some(place) = barriers.and_then(|barriers| storage.unordered(window, barriers.into(), way)) else {
            return Ok(());
        };
        let element = format!("{}{:?}", self.kernel.tensors[window.tensor].name, storage.coordinates(place));
        Err(format!("there is no barrier between two accesses to `{element}`, and one of them writes it"))
    }
}

impl<'a> Storage<'a> {
    /// An element's bytes, if the tensor is shared and the element is in bounds.
    fn shared(&self, place: usize) -> Option<&'a [AtomicU8]> {
        let (Bytes::Shared(bytes, ..), size) = (&self.bytes, self.elem.bytes() as usize) else { return None };
        (place != OUTSIDE).then(|| &bytes[place * size..][..size])
    }

    fn race(&self, name: &str, place: usize, why: &str) -> String {
        format!("a race on `{name}{:?}`: {why}", self.coordinates(place))
    }

    #[inline]
    fn get(&self, place: usize) -> Scalar {
        let bytes: &[u8] = match &self.bytes {
            Bytes::Read(bytes) => bytes,
            Bytes::Write(bytes) => bytes,
            Bytes::Shared(..) => return Scalar { elem: self.elem, bits: self.shared(place).map_or(0, peers::read) },
        };
        let bits = match self.elem.bytes() {
            _ if place == OUTSIDE => 0,
            1 => bytes[place].into(),
            2 => u16::from_le_bytes(bytes.as_chunks().0[place]).into(),
            4 => u32::from_le_bytes(bytes.as_chunks().0[place]).into(),
            _ => u64::from_le_bytes(bytes.as_chunks().0[place]),
        };
        Scalar { elem: self.elem, bits }
    }

    fn set(&mut self, place: usize, value: Scalar) {
        let size = self.elem.bytes() as usize;
        if let (Bytes::Write(bytes), true) = (&mut self.bytes, place != OUTSIDE) {
            bytes[place * size..][..size].copy_from_slice(&value.bits.to_le_bytes()[..size]);
        } else if let Some(element) = self.shared(place) {
            peers::write(element, value.bits);
        }
    }

    /// Records an access, and returns an element of it that had a conflicting access since the last barrier. One
    /// instruction may name an element twice, so all are checked before any is marked.
    fn unordered(&mut self, window: &Window, barriers: u64, way: u64) -> Option<usize> {
        let conflicts = |record: &Record| {
            let ways = if record >> 2 == barriers { record & WRITE } else { 0 };
            ways != 0 && ways | way == WRITE
        };
        let inside = || window.places.iter().copied().filter(|&place| place != OUTSIDE);
        let conflict = inside().find(|&place| conflicts(&self.recent[place]));
        inside().for_each(|place| self.recent[place] = barriers << 2 | way);
        conflict
    }

    fn coordinates(&self, mut place: usize) -> Vec<usize> {
        let (mut coordinates, mut axes) = (vec![0; self.axes.len()], Vec::from_iter(self.axes.iter().enumerate()));
        axes.sort_by_key(|(_, axis)| std::cmp::Reverse(axis.stride));
        for (number, axis) in axes.into_iter().filter(|(_, axis)| axis.size > 1 && axis.stride > 0) {
            (coordinates[number], place) = (place / axis.stride, place % axis.stride);
        }
        coordinates
    }
}
