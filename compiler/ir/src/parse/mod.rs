//! Parses the text that the printer writes, so that a pass can be tested as text in and text out. This file parses a
//! kernel's declarations and regions. The result is not verified.

mod ops;
mod words;

use crate::fault::Checked;
use crate::{ArgData, Buffer, BufferData, Builder, Digit, Dim, Elem, Fault, Kernel, Layout, Op, Pipeline, Region};
use crate::{Partition, PipelineData, Scalar, Strides, TensorData, Type, Value};
use std::collections::HashMap;
use words::Words;

pub fn parse(text: &str) -> Result<Kernel, Fault> {
    let kernel = Kernel::new("");
    let mut parser = Parser { words: Words::of(text), region: kernel.body, kernel, values: HashMap::new() };
    match parser.kernel() {
        Ok(()) => Ok(parser.kernel),
        Err(reason) => Err(Fault { message: format!("line {}: {reason}", parser.words.line()), line: None }),
    }
}

struct Parser<'t> {
    words: Words<'t>,
    kernel: Kernel,
    /// Where instructions go.
    region: Region,
    values: HashMap<&'t str, Value>,
}

/// A value's type, and its layout if it has one.
type Declared = (Type, Option<Layout>);

impl<'t> Parser<'t> {
    fn builder(&mut self) -> Builder<'_> {
        Builder::new(&mut self.kernel, self.region)
    }

    /// Items with commas between them.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Checked<T>) -> Checked<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.words.accept(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// The same between brackets, where there may be none.
    fn enclosed<T>(&mut self, [open, close]: [&str; 2], item: impl FnMut(&mut Self) -> Checked<T>) -> Checked<Vec<T>> {
        self.words.expect(open)?;
        let items = if self.words.peek() == close { Vec::new() } else { self.list(item)? };
        self.words.expect(close).map(|()| items)
    }

    fn kernel(&mut self) -> Checked {
        self.words.skip_blank_lines();
        self.words.expect("kernel")?;
        self.kernel.name = self.words.take()?.to_owned();
        self.enclosed(["(", ")"], Self::parameter)?;
        self.kernel.cluster = self.words.optional("cluster")?.unwrap_or(1);
        self.words.expect("{")?;
        while self.declaration()? {}
        let mut partitions = Vec::new();
        while self.words.accept("partition") {
            let (first_warp, warps) = (self.words.field("warps")?, self.words.field("..+")?);
            let registers = self.words.optional("registers")?;
            partitions.push(Partition { first_warp, warps, registers, body: self.nested(Vec::new())? });
            self.words.skip_blank_lines();
        }
        if !partitions.is_empty() {
            self.builder().effect(Op::Partitions(partitions));
        }
        self.instructions()
    }

    fn parameter(&mut self) -> Checked {
        let name = self.words.take()?.to_owned();
        self.words.expect(":")?;
        let mutable = self.words.accept("mut");
        if self.words.peek() == "[" {
            let (dims, elem) = (self.enclosed(["[", "]"], Self::dim)?, self.elem()?);
            let pitches = self.words.accept("by").then(|| self.enclosed(["[", "]"], Self::dim)).transpose()?;
            let (unit_axis, is_aligned) = (dims.len().checked_sub(1), self.words.accept("aligned"));
            let strides = pitches.map(|pitches| Strides { unit_axis, pitches, is_aligned });
            self.kernel.tensors.push(TensorData { name, elem, dims, mutable, strides });
        } else {
            let elem = self.elem()?;
            self.kernel.args.push(ArgData { name, elem, is_dim: false, multiple: 1 });
        }
        Ok(())
    }

    fn dim(&mut self) -> Checked<Dim> {
        let (name, args) = (self.words.take()?, &mut self.kernel.args);
        Ok(name.parse().map(Dim::Static).unwrap_or_else(|_| {
            let known = args.iter().find(|(_, arg)| arg.name == name).map(|(arg, _)| arg);
            let new = || args.push(ArgData { name: name.to_owned(), elem: Elem::I32, is_dim: true, multiple: 1 });
            Dim::Dynamic(known.unwrap_or_else(new))
        }))
    }

    /// Reads a dynamic dimension, a pipeline or a buffer, and says whether there was one.
    fn declaration(&mut self) -> Checked<bool> {
        self.words.skip_blank_lines();
        if self.words.accept("dyn") {
            let Dim::Dynamic(arg) = self.dim()? else { return Err("expected a name".into()) };
            self.kernel.args[arg].multiple = self.words.optional("by")?.unwrap_or(1);
        } else if self.words.accept(&self.kernel.pipelines.next_key().to_string()) {
            let slots = self.words.field(":")?;
            self.words.expect("slots")?;
            let flags = if self.words.accept(",") { self.list(|it| it.words.take())? } else { Vec::new() };
            let [clustered, local] = ["clustered", "local"].map(|flag| flags.contains(&flag));
            self.kernel.pipelines.push(PipelineData { slots, clustered, local });
        } else if self.words.accept(&self.kernel.buffers.next_key().to_string()) {
            self.words.expect(":")?;
            let ([rows, columns], elem) = (self.words.array()?, self.elem()?);
            let mut data =
                BufferData { elem, rows, columns, swizzle: 0, pad: 0, slots: 1, pipeline: None, offset: 0, stride: 0 };
            while self.words.accept(",") {
                match self.words.peek() {
                    "swizzle" => data.swizzle = self.words.field("swizzle")?,
                    "pad" => data.pad = self.words.field("pad")?,
                    "at" => data.offset = self.words.field("at")?,
                    "in" => data.pipeline = Some(self.words.take().and_then(|_| self.pipeline())?),
                    _ => {
                        (data.slots, data.stride) = (self.words.number()?, self.words.field("slots")?);
                        self.words.expect("apart")?;
                    }
                }
            }
            self.kernel.buffers.push(data);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn pipeline(&mut self) -> Checked<Pipeline> {
        self.words.numbered("pipeline").map(Pipeline::from_u32)
    }

    fn buffer(&mut self) -> Checked<Buffer> {
        self.words.numbered("buffer").map(Buffer::from_u32)
    }

    fn elem(&mut self) -> Checked<Elem> {
        let name = self.words.take()?;
        Elem::from_name(name).ok_or_else(|| format!("{name:?} is no element type"))
    }

    fn declared(&mut self) -> Checked<Declared> {
        let shape = if self.words.peek() == "[" { self.words.numbers()? } else { Vec::new() };
        let ty = Type::tile(self.elem()?, &shape);
        let axes = (self.words.peek() == "<").then(|| self.enclosed(["<", ">"], Self::digits)).transpose()?;
        Ok((ty, axes.map(Layout::new)))
    }

    fn digits(&mut self) -> Checked<Vec<Digit>> {
        let mut digits = Vec::new();
        self.words.accept("_");
        while ![",", ">"].contains(&self.words.peek()) {
            let word = self.words.take()?;
            let digit = || {
                let (owner, numbers) = word.split_at_checked(1)?;
                let (size, stride) = numbers.split_once('/').unwrap_or((numbers, "1"));
                let (size, stride) = size.parse().ok().zip(stride.parse().ok())?;
                match owner {
                    "r" => Some(Digit::register(size)),
                    "l" => Some(Digit::lane(size, stride)),
                    _ => (owner == "w").then_some(Digit::warp(size, stride)),
                }
            };
            digits.insert(0, digit().ok_or_else(|| format!("{word:?} is no digit of a layout"))?);
        }
        Ok(digits)
    }

    /// A value's name, or a constant or an argument, which becomes an instruction here.
    fn value(&mut self) -> Checked<Value> {
        let word = self.words.take()?;
        if let Some(&value) = self.values.get(word) {
            return Ok(value);
        }
        if let Some((arg, _)) = self.kernel.args.iter().find(|(_, arg)| arg.name == word) {
            return Ok(self.builder().arg(arg));
        }
        let scalar = match Elem::from_name(word) {
            Some(Elem::I64) => {
                let number: i64 = self.words.field("(")?;
                self.words.expect(")").map(|()| number.into())?
            }
            Some(elem) => {
                let number: f32 = self.words.field("(")?;
                self.words.expect(")").map(|()| Scalar::from(number).cast(elem))?
            }
            None => (word.parse::<bool>().map(Scalar::from).ok())
                .or_else(|| word.parse::<i32>().map(Scalar::from).ok())
                .or_else(|| word.parse::<f32>().map(Scalar::from).ok())
                .ok_or_else(|| format!("{word:?} is not defined"))?,
        };
        Ok(self.builder().constant(scalar))
    }

    fn bind(&mut self, values: &[Value], named: Vec<(&'t str, Declared)>) {
        for (&value, (name, (_, layout))) in values.iter().zip(named) {
            self.values.insert(name, value);
            layout.into_iter().for_each(|layout| self.kernel.set_layout(value, layout));
        }
    }

    /// A region in braces.
    fn nested(&mut self, params: Vec<(&'t str, Declared)>) -> Checked<Region> {
        self.words.expect("{")?;
        let region = self.kernel.new_region(&params.iter().map(|(_, (ty, _))| ty.clone()).collect::<Vec<_>>());
        self.bind(&self.kernel.regions[region].params.clone(), params);
        let outer = std::mem::replace(&mut self.region, region);
        self.instructions()?;
        self.region = outer;
        Ok(region)
    }

    /// The rest of a region, with its closing brace.
    fn instructions(&mut self) -> Checked {
        loop {
            self.words.skip_blank_lines();
            if self.words.accept("}") {
                return Ok(());
            } else if self.words.accept("yield") {
                self.kernel.regions[self.region].yields = self.list(Self::value)?;
                continue;
            }
            let mut names = Vec::new();
            if self.words.peek().starts_with('%') {
                names = self.list(|it| it.words.take())?;
                self.words.expect("=")?;
            }
            let (op, results) = self.instruction()?;
            if names.len() != results.len() {
                return Err(format!("there are {} results, and {} types", names.len(), results.len()));
            }
            let values = self.builder().inst(op, &results.iter().map(|(ty, _)| ty.clone()).collect::<Vec<_>>());
            self.bind(&values, names.into_iter().zip(results).collect());
        }
    }

    /// The types after an instruction's operands.
    fn results(&mut self) -> Checked<Vec<Declared>> {
        if self.words.accept(":") { self.list(Self::declared) } else { Ok(Vec::new()) }
    }

    fn instruction(&mut self) -> Checked<(Op, Vec<Declared>)> {
        let name = self.words.take()?;
        if name == "if" {
            let (condition, results, then) = (self.value()?, self.results()?, self.nested(Vec::new())?);
            let otherwise =
                if self.words.accept("else") { self.nested(Vec::new())? } else { self.kernel.new_region(&[]) };
            return Ok((Op::If { condition, then, otherwise }, results));
        } else if !["for", "tiles", "claim"].contains(&name) {
            return Ok((self.operation(name)?, self.results()?));
        }
        // Each parameter of a loop comes with `<` and its count, or with `=` and its first value.
        let head = self.list(|it| Ok((it.words.take()?, it.words.take().and_then(|_| it.value())?)))?;
        let (names, mut operands): (Vec<_>, Vec<_>) = head.into_iter().unzip();
        let queue = (name == "claim").then(|| Ok::<_, String>((self.after("from")?, self.after("of")?))).transpose()?;
        let results = self.results()?;
        let indices = vec![(Type::scalar(Elem::I32), None); names.len().saturating_sub(results.len())];
        let body = self.nested(names.into_iter().zip([indices, results.clone()].concat()).collect())?;
        let op = match queue {
            Some((first, stride)) => Op::Claim { first, stride, count: operands[0], body },
            None if name == "tiles" => Op::Tiles { counts: operands, body },
            None => Op::For { count: operands.remove(0), init: operands, body },
        };
        Ok((op, results))
    }

    /// A value after a keyword.
    fn after(&mut self, keyword: &str) -> Checked<Value> {
        self.words.expect(keyword).and_then(|()| self.value())
    }
}
