//! Lowers `if`. A compile-time condition selects its block, and the others are never lowered. A run-time one becomes an
//! `If`, whose results are the expression's value and the variables that differ between its sides.

use super::Lowering;
use super::shape::{check_shape, common_shape};
use super::value::{Num, Operand, Val};
use crate::Diagnostic;
use crate::ast::{Expr, If};
use crate::diagnostic::{Loc, Result};
use tilewright_ir::{Op, Region, Type, Value};

/// The result of lowering one side of a run-time `if`.
struct Side<'a> {
    region: Region,
    val: Val<'a>,
    /// The final values of the variables that the `if` assigns.
    variables: Vec<Operand>,
}

impl<'a> Lowering<'a> {
    /// Lowers `node`, starting at its arm `first`.
    pub(super) fn branch(&mut self, node: &'a If, first: usize) -> Result<Val<'a>> {
        for (arm, (condition, block)) in node.arms.iter().enumerate().skip(first) {
            match self.condition(condition)? {
                Num::Const(known) if known.to_bool() => return self.block(block),
                Num::Const(_) => {}
                Num::Value(value) => {
                    let then = self.side(node, condition.loc, |this| this.block(block))?;
                    let otherwise = self.side(node, condition.loc, |this| this.branch(node, arm + 1))?;
                    return self.join(node, value, [then, otherwise], condition.loc);
                }
            }
        }
        node.otherwise.as_ref().map_or(Ok(Val::Nothing), |block| self.block(block))
    }

    fn condition(&mut self, expr: &'a Expr) -> Result<Num> {
        let operand = self.operand(expr)?;
        if !self.ty(operand.num).is_scalar() {
            let error = self.expected("a scalar condition", &operand.into(), expr.loc);
            return Err(error.help("choose element by element with `where(condition, a, b)`"));
        }
        self.require_bool(operand).map(|()| operand.num)
    }

    /// Lowers one side, and then restores the variables.
    fn side(&mut self, node: &If, loc: Loc, fill: impl FnOnce(&mut Self) -> Result<Val<'a>>) -> Result<Side<'a>> {
        self.spend(node.assigned.len(), loc)?;
        let variables = |this: &Self| this.variables(&node.assigned, loc);
        let (before, region) = (variables(self), self.kernel.new_region(&[]));
        let side = Side { region, val: self.inside(region, loc, fill)?, variables: variables(self) };
        self.set_variables(&node.assigned, before);
        Ok(side)
    }

    fn join(&mut self, node: &If, condition: Value, sides: [Side<'a>; 2], loc: Loc) -> Result<Val<'a>> {
        let [then, otherwise] = sides;
        let mut pairs: Vec<_> = then.variables.into_iter().zip(otherwise.variables).collect();
        pairs.extend(self.pair_up(&then.val, &otherwise.val, loc)?);
        self.at(loc);
        let mut types = Vec::new();
        for (a, b) in pairs.iter().map(|(a, b)| (a.num, b.num)).filter(|(a, b)| a != b) {
            let shape = common_shape(&self.ty(a).shape, &self.ty(b).shape);
            let shape = shape.ok_or_else(|| self.unlike(&a.into(), &b.into(), loc))?;
            check_shape(&shape, loc)?;
            let ty = Type { elem: self.either_elem(a, b), shape };
            for (region, num) in [(then.region, a), (otherwise.region, b)] {
                let num = self.inside(region, loc, |this| {
                    let num = this.convert(num, &ty);
                    Ok(this.value(num))
                });
                self.kernel.regions[region].yields.push(num?);
            }
            types.push(ty);
        }
        let op = Op::If { condition, then: then.region, otherwise: otherwise.region };
        let mut results = self.emit().inst(op, &types).into_iter().map(Num::Value);
        let joined = pairs.into_iter().filter_map(|(a, b)| {
            let num = if a.num == b.num { a.num } else { results.next()? };
            Some(self.inherit(&[a, b], num).map(|mark| Operand { num, mark, loc }))
        });
        let mut joined = joined.collect::<Result<Vec<_>>>()?.into_iter();
        self.set_variables(&node.assigned, joined.by_ref().take(node.assigned.len()));
        Ok(match (then.val, otherwise.val) {
            (Val::Tuple(_), Val::Tuple(_)) => Val::Tuple(joined.map(Val::from).collect()),
            _ => joined.next().map_or(Val::Nothing, Val::from),
        })
    }

    /// The numbers that the two sides give, pair by pair.
    fn pair_up(&self, a: &Val, b: &Val, loc: Loc) -> Result<Vec<(Operand, Operand)>> {
        let pair = |(a, b): (&Val, &Val)| match (a, b) {
            (Val::Num(..), Val::Num(..)) => Ok((self.operand_of(a, loc)?, self.operand_of(b, loc)?)),
            _ => Err(self.unlike(a, b, loc)),
        };
        match (a, b) {
            (Val::Nothing, _) | (_, Val::Nothing) => Ok(Vec::new()),
            (Val::Tuple(a), Val::Tuple(b)) if a.len() == b.len() => a.iter().zip(b.iter()).map(pair).collect(),
            _ => Ok(vec![pair((a, b))?]),
        }
    }

    fn unlike(&self, a: &Val, b: &Val, loc: Loc) -> Diagnostic {
        let message = format!("this `if` cannot choose between {} and {}", self.describe(a), self.describe(b));
        let help = "its sides must give numbers, or tiles whose shapes match";
        Diagnostic::at(loc, message).label("this is not known until run time").help(help)
    }
}
