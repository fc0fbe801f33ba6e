//! The module under construction, its insertion point, and the stock passes that lower it.

use super::control::quoted;
use super::{Type, Value};
use melior::Context;
use melior::dialect::{DialectHandle, DialectRegistry};
use melior::ir::operation::{OperationBuilder, OperationLike, OperationMutLike};
use melior::ir::{self, Attribute, Block, BlockLike, BlockRef, Identifier, Location, Module, Region, RegionLike};
use melior::pass::{Pass, PassManager};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

/// Names with values in MLIR's syntax, such as `("alignment", "16 : i64")`. A flag's value is `unit`.
pub type Attributes<'a> = &'a [(&'a str, &'a str)];

// `'static` stands for the life of the builder, which keeps the context alive and lets none of these out.
pub(super) type RawValue = ir::Value<'static, 'static>;
pub(super) type RawType = ir::Type<'static>;
type RawBlock = BlockRef<'static, 'static>;

thread_local! {
    /// Loading the dialects takes milliseconds, so each thread does it once.
    static CONTEXT: Rc<Context> = Rc::new(new_context());
}

fn new_context() -> Context {
    use mlir_sys::{mlirGetDialectHandle__math__, mlirGetDialectHandle__nvvm__, mlirGetDialectHandle__rocdl__};
    // SAFETY: these return handles to static data.
    let unwrapped =
        unsafe { [mlirGetDialectHandle__math__(), mlirGetDialectHandle__nvvm__(), mlirGetDialectHandle__rocdl__()] };
    // SAFETY: the handles are valid for ever.
    let unwrapped = unwrapped.map(|handle| unsafe { DialectHandle::from_raw(handle) });
    let context = Context::new_with_registry(&DialectRegistry::new(), false);
    melior::utility::register_all_llvm_translations(&context);
    for dialect in [DialectHandle::llvm(), DialectHandle::arith(), DialectHandle::scf()].iter().chain(&unwrapped) {
        dialect.load_dialect(&context);
    }
    context
}

pub struct Builder {
    module: Module<'static>,
    location: Cell<Location<'static>>,
    /// The source file and its function's debug information, if lines are recorded.
    source: OnceCell<(String, Attribute<'static>)>,
    /// The block that operations are appended to.
    block: Cell<RawBlock>,
    /// The first block of the function that is being built.
    entry: Cell<RawBlock>,
    values: RefCell<Vec<RawValue>>,
    types: RefCell<HashMap<Type, RawType>>,
    attributes: RefCell<HashMap<String, Attribute<'static>>>,
    /// The constants of the function that is being built, by type and bits.
    pub(super) constants: RefCell<HashMap<(Type, u64), Value>>,
    context: &'static Context,
    /// Last, so that it is dropped after all that points into it.
    _owner: Rc<Context>,
}

impl Builder {
    /// Starts an empty module.
    pub fn new(attributes: Attributes) -> Builder {
        let owner = CONTEXT.with(Rc::clone);
        // SAFETY: the builder holds `owner` for as long as it holds anything made from this reference.
        let context: &'static Context = unsafe { &*Rc::as_ptr(&owner) };
        let location = Location::unknown(context);
        let module = Module::new(location);
        // SAFETY: the block lives as long as the module.
        let body = unsafe { BlockRef::from_raw(module.body().to_raw()) };
        let mut builder = Builder {
            module,
            location: location.into(),
            source: OnceCell::new(),
            block: body.into(),
            entry: body.into(),
            values: RefCell::default(),
            types: RefCell::default(),
            attributes: RefCell::default(),
            constants: RefCell::default(),
            context,
            _owner: owner,
        };
        for (name, text) in attributes {
            let attribute = builder.attribute(text);
            builder.module.as_operation_mut().set_attribute(name, attribute);
        }
        builder
    }

    /// Makes the module's one function carry a line table for that file, and no other debug information.
    pub fn record_lines(&self, path: &str, function: &str) {
        // ptxas takes every escape that LLVM writes, except that of a quote.
        let path = &path.replace('"', "'");
        let file = format!(r#"#llvm.di_file<{} in "">"#, quoted(path));
        let unit = format!(
            "#llvm.di_compile_unit<id = distinct[0]<>, sourceLanguage = DW_LANG_C, file = {file}, isOptimized = true, \
             emissionKind = DebugDirectivesOnly>"
        );
        let subprogram = format!(
            r#"#llvm.di_subprogram<id = distinct[1]<>, compileUnit = {unit}, scope = {file}, name = {}, file = {file},
               subprogramFlags = "Definition|Optimized", type = #llvm.di_subroutine_type<>>"#,
            quoted(function)
        );
        self.source.get_or_init(|| (path.to_owned(), self.attribute(&subprogram)));
        self.move_to_line(1);
    }

    /// Sets the source line of the operations that follow. 0 keeps the current line.
    pub fn move_to_line(&self, line: u32) {
        if let Some((path, _)) = self.source.get().filter(|_| line > 0) {
            self.location.set(Location::new(self.context, path, line as usize, 0));
        }
    }

    /// Appends any operation that has no regions.
    pub fn op(&self, name: &str, operands: &[Value], results: &[Type], attributes: Attributes) -> Vec<Value> {
        self.op_with_regions(name, operands, results, attributes, Vec::new())
    }

    /// As [`Builder::op`], for an operation with one result.
    pub fn value(&self, name: &str, operands: &[Value], result: Type, attributes: Attributes) -> Value {
        self.op(name, operands, &[result], attributes)[0]
    }

    pub(super) fn op_with_regions(
        &self,
        name: &str,
        operands: &[Value],
        results: &[Type],
        attributes: Attributes,
        regions: Vec<Region<'static>>,
    ) -> Vec<Value> {
        let types: Vec<_> = results.iter().map(|&ty| self.raw_type(ty)).collect();
        let made = self.append(self.create(name, &self.raw_values(operands), &types, attributes, regions));
        made.into_iter().zip(results).map(|(value, &ty)| self.adopt(value, ty)).collect()
    }

    /// As [`Builder::op`], for an operation that packs several results into one LLVM struct.
    pub fn op_packed(&self, name: &str, operands: &[Value], results: &[Type], attributes: Attributes) -> Vec<Value> {
        if results.len() < 2 {
            return self.op(name, operands, results, attributes);
        }
        let fields: Vec<_> = results.iter().map(|&ty| self.raw_type(ty)).collect();
        let packed = melior::dialect::llvm::r#type::r#struct(self.context, &fields, false);
        let packed = self.append(self.create(name, &self.raw_values(operands), &[packed], attributes, Vec::new()));
        let field = |(i, &ty)| {
            let position = [("position", &*format!("array<i64: {i}>"))];
            let extract = self.create("llvm.extractvalue", &packed, &fields[i..=i], &position, Vec::new());
            self.adopt(self.append(extract)[0], ty)
        };
        results.iter().enumerate().map(field).collect()
    }

    /// As [`Builder::value`], but at the start of the function, where it dominates every use.
    pub(super) fn hoisted(&self, name: &str, operands: &[Value], result: Type, attributes: Attributes) -> Value {
        let operation = self.create(name, &self.raw_values(operands), &[self.raw_type(result)], attributes, Vec::new());
        let entry = self.entry.get();
        let operation = match self.raw_values(operands).first().map(|&value| value.try_into()) {
            Some(Ok::<ir::operation::OperationResult, _>(operand)) => {
                // SAFETY: the operand is a constant, which the entry block holds.
                let owner = unsafe { ir::OperationRef::from_raw(operand.owner().to_raw()) };
                entry.insert_operation_after(owner, operation)
            }
            _ => entry.insert_operation(0, operation),
        };
        self.adopt(operation.results().next().expect("it was given a result").into(), result)
    }

    fn create(
        &self,
        name: &str,
        operands: &[RawValue],
        results: &[RawType],
        attributes: Attributes,
        regions: Vec<Region<'static>>,
    ) -> ir::Operation<'static> {
        let location = match self.source.get().filter(|_| name == "llvm.func") {
            Some(&(_, function)) => Location::fused(self.context, &[self.location.get()], function),
            None => self.location.get(),
        };
        let mut state = OperationBuilder::new(name, location).add_operands(operands).add_results(results);
        for (name, text) in attributes {
            state = state.add_attributes(&[(Identifier::new(self.context, name), self.attribute(text))]);
        }
        regions.into_iter().fold(state, |state, region| state.add_regions([region])).build().expect("no inference")
    }

    fn append(&self, operation: ir::Operation<'static>) -> Vec<RawValue> {
        self.block.get().append_operation(operation).results().map(RawValue::from).collect()
    }

    /// Makes a region of one block and runs `fill`, which gets its arguments, with operations going there.
    pub(super) fn region<R>(&self, arguments: &[Type], fill: impl FnOnce(&[Value]) -> R) -> (Region<'static>, R) {
        let region = Region::new();
        let types: Vec<_> = arguments.iter().map(|&ty| (self.raw_type(ty), self.location.get())).collect();
        let block: RawBlock = region.append_block(Block::new(&types));
        let argument = |(i, &ty)| self.adopt(block.argument(i).expect("it was given this argument").into(), ty);
        let arguments: Vec<_> = arguments.iter().enumerate().map(argument).collect();
        let outer = self.block.replace(block);
        let result = fill(&arguments);
        self.block.set(outer);
        (region, result)
    }

    /// Makes the current block the one that holds constants and stack slots.
    pub(super) fn start_function(&self) {
        self.entry.set(self.block.get());
        self.constants.borrow_mut().clear();
    }

    /// Runs `fill` with operations going to the module itself.
    pub(super) fn at_top_level<R>(&self, fill: impl FnOnce() -> R) -> R {
        // SAFETY: the block lives as long as the module.
        let outer = self.block.replace(unsafe { BlockRef::from_raw(self.module.body().to_raw()) });
        let result = fill();
        self.block.set(outer);
        result
    }

    fn adopt(&self, value: RawValue, ty: Type) -> Value {
        let mut values = self.values.borrow_mut();
        values.push(value);
        Value { number: values.len() as u32 - 1, ty }
    }

    fn raw_values(&self, values: &[Value]) -> Vec<RawValue> {
        let known = self.values.borrow();
        values.iter().map(|value| known[value.number as usize]).collect()
    }

    fn raw_type(&self, ty: Type) -> RawType {
        let parse = || RawType::parse(self.context, &ty.to_string()).expect("every type has a spelling");
        *self.types.borrow_mut().entry(ty).or_insert_with(parse)
    }

    fn attribute(&self, text: &str) -> Attribute<'static> {
        let mut known = self.attributes.borrow_mut();
        known.get(text).copied().unwrap_or_else(|| {
            let attribute = Attribute::parse(self.context, text).unwrap_or_else(|| panic!("bad attribute `{text}`"));
            known.insert(text.to_owned(), attribute);
            attribute
        })
    }

    /// How many values have been made.
    pub fn size(&self) -> usize {
        self.values.borrow().len()
    }

    /// The module in MLIR's syntax.
    pub fn text(&self) -> String {
        self.module.as_operation().to_string()
    }

    /// Verifies the module, lowers it to the `llvm`, `nvvm` and `rocdl` dialects, and hands it to `translate`.
    pub fn lower<R>(mut self, translate: impl FnOnce(&Module) -> Option<R>) -> Result<R, String> {
        let messages = Rc::new(RefCell::new(Vec::new()));
        let sink = Rc::clone(&messages);
        let handler = self.context.attach_diagnostic_handler(move |diagnostic| {
            sink.borrow_mut().push(diagnostic.to_string());
            true
        });
        let passes = PassManager::new(self.context);
        passes.enable_verifier(false);
        for create in [
            mlir_sys::mlirCreateConversionSCFToControlFlowPass,
            mlir_sys::mlirCreateConversionConvertNVVMToLLVMPass,
            mlir_sys::mlirCreateConversionConvertMathToLLVMPass,
            mlir_sys::mlirCreateConversionArithToLLVMConversionPass,
            mlir_sys::mlirCreateConversionConvertControlFlowToLLVMPass,
        ] {
            // SAFETY: each of these makes a pass that the manager then owns.
            passes.add_pass(unsafe { Pass::from_raw_fn(create) });
        }
        let lowered = self.module.as_operation().verify() && passes.run(&mut self.module).is_ok();
        let result = lowered.then(|| translate(&self.module)).flatten();
        self.context.detach_diagnostic_handler(handler);
        result.ok_or_else(|| messages.borrow().join("\n"))
    }
}
