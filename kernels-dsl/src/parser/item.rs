//! The top-level items of a file.

use super::Parser;
use crate::ast::{ExprKind, File, Flags, Function, Ident, ParamType, TypeExpr};
use crate::diagnostic::{Result, quoted};
use crate::lexer::Kind;
use crate::library::IMPORTS;
use crate::{ConstParam, Constant, Diagnostic, TuneParam};
use tilewright_ir::{Elem, MAX_DIM};

impl Parser<'_> {
    pub(super) fn file(mut self) -> Result<File> {
        let mut file = File::default();
        self.items(&mut file)?;
        Ok(file)
    }

    fn items(&mut self, file: &mut File) -> Result<()> {
        self.skip_separators();
        while self.peek().kind != Kind::FileEnd {
            self.item(file)?;
            let closed = self.tokens[self.next - 1].text == "}";
            if !(closed || self.at("\n") || self.at(";") || self.peek().kind == Kind::FileEnd) {
                return Err(self.expected("the end of the line"));
            }
            self.skip_separators();
        }
        Ok(())
    }

    /// Parses a library file's items as if they were written at the location of `name`.
    fn import(name: &Ident, file: &mut File) -> Result<()> {
        let Some(&(_, text)) = IMPORTS.iter().find(|(own, _)| *own == name.text) else {
            let error = Diagnostic::at(name.loc, format!("the library has no `{}` to use", name.text));
            return Err(error.help(format!("it has {}", quoted(IMPORTS.map(|(name, _)| name), "and"))));
        };
        if file.imports.contains(&text) {
            return Ok(());
        }
        file.imports.push(text);
        file.uses.push(name.loc);
        let (mut parser, first) = (Parser::new(text)?, file.functions.len());
        parser.tokens.iter_mut().for_each(|token| token.loc = name.loc);
        parser.items(file)?;
        file.functions[first..].iter_mut().for_each(|function| function.imported = true);
        Ok(())
    }

    fn item(&mut self, file: &mut File) -> Result<()> {
        if self.eat("use") {
            Parser::import(&self.ident("the name of a library file")?, file)?;
        } else if self.eat("type") {
            let name = self.ident("a name for the type")?;
            self.expect("=").map_err(|error| error.help("a type parameter has a default: `type T = bf16`"))?;
            file.types.push((name, self.ident("a type")?));
        } else if self.eat("dyn") {
            file.dynamic_dims.push(self.ident("the name of a dimension")?);
            while self.eat(",") && !self.at_item_end() {
                file.dynamic_dims.push(self.ident("the name of a dimension")?);
            }
        } else if self.eat("const") {
            self.constant(file)?;
        } else if self.eat("tune") {
            let name = self.ident("a name for the tuning parameter")?;
            self.expect("in").map_err(|error| error.help("give the candidates: `tune ROWS in [4, 8]`"))?;
            let param = TuneParam { name: name.text.clone(), candidates: self.choices(Self::candidate)? };
            file.tuning.push((name, param));
        } else if self.eat("fn") {
            let name = self.ident("a name for the function")?;
            let params = self.list("(", ")", Self::function_param)?;
            file.functions.push(self.function(name, params)?);
        } else if self.eat("kernel") {
            let name = self.ident("a name for the kernel")?;
            let (params, types) = self.list("(", ")", Self::kernel_param)?.into_iter().unzip();
            file.kernels.push((self.function(name, params)?, types));
        } else {
            let error = self.expected("`kernel`, `fn`, `type`, `dyn`, `const`, `tune` or `use`").label("");
            return Err(error.suggest(self.peek().text, ["kernel", "fn", "type", "dyn", "const", "tune", "use"]));
        }
        Ok(())
    }

    /// Whether the item ends here. A line end after a comma is skipped if more names follow it.
    fn at_item_end(&mut self) -> bool {
        if self.at("\n") && self.tokens[self.next + 1].kind == Kind::Name {
            self.advance();
        }
        matches!(self.peek().text, "\n" | ";" | "")
    }

    fn function(&mut self, name: Ident, params: Vec<Ident>) -> Result<Function> {
        (self.deepest, self.returns_values) = (0, false);
        let body = self.block()?;
        let Parser { deepest: depth, returns_values, .. } = *self;
        Ok(Function { name, params, body, depth, locals: 0, returns_values, flags: Flags::default(), imported: false })
    }

    fn function_param(&mut self) -> Result<Ident> {
        let name = self.ident("the name of a parameter")?;
        if self.at(":") {
            return Err(self.expected("`,` or `)`").help("the parameters of a `fn` have no types"));
        }
        Ok(name)
    }

    fn kernel_param(&mut self) -> Result<(Ident, ParamType)> {
        let example = "a parameter looks like `a: [M, K] bf16`, `out: mut [M] f32` or `scale: f32`";
        let name = self.ident("the name of a parameter").map_err(|error| error.help(example))?;
        let optional = self.eat("?");
        self.expect(":").map_err(|error| error.help(example))?;
        let mutable = self.eat("mut");
        Ok((name, ParamType { optional, mutable, ty: self.type_expr()? }))
    }

    pub(super) fn type_expr(&mut self) -> Result<TypeExpr> {
        let start = self.peek().loc;
        let shape = if self.at("[") { Some(self.list("[", "]", Self::expr)?) } else { None };
        let elem = self.name("an element type, such as `f32`")?;
        Ok(TypeExpr { loc: self.since(start), shape, elem })
    }

    fn constant(&mut self, file: &mut File) -> Result<()> {
        let name = self.ident("a name for the constant")?;
        let mut param = ConstParam { name: name.text.clone(), default: None, choices: Vec::new() };
        if self.eat("in") {
            param.choices = self.choices(Self::choice)?;
            param.default = Some(param.choices[0].as_str().into());
        } else if self.eat("=") {
            let value = self.expr()?;
            file.patterns.extend(matches!(value.kind, ExprKind::Pattern(_)).then(|| name.text.clone()));
            let (ExprKind::Literal(scalar) | ExprKind::Pattern(scalar)) = value.kind else {
                let error = Diagnostic::at(value.loc, "the default of a `const` is a number, `true` or `false`");
                return Err(error.help("compute a value with `let`; list texts as `const MODE in [\"a\", \"b\"]`"));
            };
            param.default = Some(match scalar.elem {
                Elem::Bool => scalar.to_bool().into(),
                Elem::I32 => scalar.to_i32().into(),
                Elem::I64 => return Err(Diagnostic::at(value.loc, "an integer `const` must fit in `i32`")),
                _ => Constant::from(scalar.to_f32()),
            });
        }
        file.consts.push((name, param));
        Ok(())
    }

    fn choices<T>(&mut self, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let start = self.peek().loc;
        let items = self.list("[", "]", item)?;
        if items.is_empty() {
            return Err(Diagnostic::at(self.since(start), "this list needs at least one value, the default"));
        }
        Ok(items)
    }

    fn choice(&mut self) -> Result<String> {
        match self.peek().kind {
            Kind::Text => Ok(self.advance().text.trim_matches('"').to_owned()),
            _ => Err(self.expected("a string")),
        }
    }

    fn candidate(&mut self) -> Result<u32> {
        let value = self.expr()?;
        match value.kind {
            ExprKind::Literal(scalar) if scalar.elem == Elem::I32 && scalar.word() <= MAX_DIM => Ok(scalar.word()),
            _ => Err(Diagnostic::at(value.loc, format!("a candidate is an integer from 0 to {MAX_DIM}"))),
        }
    }
}
