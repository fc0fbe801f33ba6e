//! `For` and `If`. Scalars pass through them in registers. Each tile has one buffer, which the regions yield into.

use super::emitter::{Buffer, Emitter, Reg};
use super::lifetimes::Time;
use tilewright_ir::{Region, Value};

impl Emitter<'_> {
    /// The scalars among `values`, and the tiles.
    fn split(&self, values: &[Value]) -> (Vec<Value>, Vec<Value>) {
        values.iter().partition(|&&value| self.kernel.ty(value).is_scalar())
    }

    fn bind(&self, values: &[Value], regs: &[Reg], buffers: &[Buffer]) {
        let (scalars, tiles) = self.split(values);
        scalars.iter().zip(regs).for_each(|(&value, &reg)| self.set_scalar(value, reg));
        tiles.iter().zip(buffers).for_each(|(&value, buffer)| self.set_buffer(value, buffer));
    }

    fn reserve(&self, buffers: &[Buffer], until: Time) {
        buffers.iter().for_each(|buffer| self.scratch.borrow_mut().keep(buffer.offset, until));
    }

    /// Moves the tiles among `values` into `buffers` as a parallel copy, and returns the scalars.
    fn pass(&self, values: &[Value], buffers: &[Buffer]) -> Vec<Reg> {
        let (scalars, tiles) = self.split(values);
        let moves: Vec<_> = tiles.into_iter().zip(buffers).filter(|&(value, to)| !self.is_in(value, to)).collect();
        let sources: Vec<_> = moves.iter().map(|&(value, _)| self.fusion.sources(value)).collect();
        let mut delayed = Vec::new();
        for (i, &(value, to)) in moves.iter().enumerate() {
            let (own, later) = (sources[i].iter().filter(|source| !source.aligned), sources[i + 1..].iter().flatten());
            if own.chain(later).any(|source| self.is_in(source.value, to)) {
                let parked = self.temporary(&to.ty);
                self.copy(value, &parked);
                delayed.push((parked, to));
            } else {
                self.copy(value, to);
            }
        }
        for (parked, to) in delayed {
            self.fill(to, |at| self.fetch(&parked, at));
        }
        scalars.into_iter().map(|value| self.scalar(value)).collect()
    }

    fn region(&self, region: Region, buffers: &[Buffer]) -> Vec<Reg> {
        self.insts(&self.kernel.regions[region].insts);
        self.scratch.borrow_mut().now = self.lifetimes.end[region];
        self.pass(&self.kernel.regions[region].yields, buffers)
    }

    pub fn for_loop(&self, count: Value, init: &[Value], body: Region, results: &[Value]) {
        let mut buffers: Vec<Buffer> = Vec::new();
        for tile in self.split(init).1 {
            let free = self.dies_now(tile) && !buffers.iter().any(|taken| self.is_in(tile, taken));
            buffers.push(if free { self.buffer(tile) } else { self.temporary(self.kernel.ty(tile)) });
        }
        self.reserve(&buffers, self.lifetimes.end[body]);
        let (b, params) = (self.b, &self.kernel.regions[body].params);
        let (count, first) = (self.scalar(count), self.pass(init, &buffers));
        let step = |index, regs: &[Reg]| {
            self.bind(params, &[&[index], regs].concat(), &buffers);
            self.region(body, &buffers)
        };
        let regs = match self.kernel.break_of(body) {
            Some(is_last) => b.breaking_loop(count, &first, |index, regs| (step(index, regs), self.scalar(is_last))),
            None => b.for_loop(b.i32(0), count, b.i32(1), &first, step),
        };
        self.bind(results, &regs, &buffers);
    }

    pub fn branch(&self, condition: Value, [then, otherwise]: [Region; 2], results: &[Value]) {
        let (scalars, tiles) = self.split(results);
        let types: Vec<_> = scalars.iter().map(|&value| self.math.ty(self.kernel.ty(value).elem)).collect();
        let buffers: Vec<_> = tiles.iter().map(|&value| self.temporary(self.kernel.ty(value))).collect();
        self.reserve(&buffers, self.lifetimes.end[otherwise]);
        let (then, otherwise) = (|| self.region(then, &buffers), || self.region(otherwise, &buffers));
        self.bind(results, &self.b.if_else(self.scalar(condition), &types, then, otherwise), &buffers);
    }
}
