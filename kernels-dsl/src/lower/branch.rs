//! Lowers `if`. A compile-time condition selects its block, and the others are never lowered. A run-time one becomes an
//! `If`, whose results are the expression's value and the variables that differ between its sides.

use super::Lowering;
use super::shape::{check_shape, common_shape};
use super::value::{Num, Operand, Val};
use crate::Diagnostic;
use crate::ast::{Block, Expr, If};
use crate::diagnostic::{Loc, Result};
use tilewright_ir::{Op, Region, Scalar, Type, Value};

/// The result of lowering one side of a run-time `if`.
struct Side<'a> {
    region: Region,
    val: Val<'a>,
    /// The final values of the variables that the `if` assigns.
    variables: Vec<Operand>,
    returned: Val<'a>,
}

impl<'a> Lowering<'a> {
    /// Lowers `node`, starting at its arm `first`.
    pub(super) fn branch(&mut self, node: &'a If, first: usize) -> Result<Val<'a>> {
        for (arm, (condition, block)) in node.arms.iter().enumerate().skip(first) {
            match self.condition(condition)? {
                Num::Const(known) if known.to_bool() => return self.block(block),
                Num::Const(_) => {}
                Num::Value(value) => {
                    let then = self.side(&node.assigned, condition.loc, |this| this.block(block))?;
                    let otherwise = self.side(&node.assigned, condition.loc, |this| this.branch(node, arm + 1))?;
                    return self.join(&node.assigned, value, [then, otherwise], condition.loc);
                }
            }
        }
        node.otherwise.as_ref().map_or(Ok(Val::Nothing), |block| self.block(block))
    }

    /// Lowers a block that may assign some variables, under an `if` with no `else`.
    pub(super) fn guarded(&mut self, condition: Value, assigned: &[usize], block: &'a Block) -> Result<()> {
        let then = self.side(assigned, block.loc, |this| this.block(block))?;
        let otherwise = self.side(assigned, block.loc, |_| Ok(Val::Nothing))?;
        self.join(assigned, condition, [then, otherwise], block.loc).map(drop)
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
    fn side(
        &mut self,
        assigned: &[usize],
        loc: Loc,
        fill: impl FnOnce(&mut Self) -> Result<Val<'a>>,
    ) -> Result<Side<'a>> {
        self.spend(assigned.len(), loc)?;
        let variables = |this: &Self| this.variables(assigned, loc);
        let (before, region) = (variables(self), self.kernel.new_region(&[]));
        let returned = self.returned.clone();
        let val = self.inside(region, loc, fill)?;
        let side =
            Side { region, val, variables: variables(self), returned: std::mem::replace(&mut self.returned, returned) };
        self.set_variables(assigned, before);
        Ok(side)
    }

    fn join(&mut self, assigned: &[usize], condition: Value, sides: [Side<'a>; 2], loc: Loc) -> Result<Val<'a>> {
        let [then, otherwise] = sides;
        let mut pairs: Vec<_> = then.variables.into_iter().zip(otherwise.variables).collect();
        let returned =
            [self.or_zeros(&then.returned, &otherwise.returned), self.or_zeros(&otherwise.returned, &then.returned)];
        pairs.extend(self.pair_up(&returned[0], &returned[1], loc)?);
        pairs.extend(self.pair_up(&then.val, &otherwise.val, loc)?);
        self.at(loc);
        let mut types = Vec::new();
        for &(first, second) in pairs.iter().filter(|(a, b)| a.num != b.num) {
            let (a, b) = (first.num, second.num);
            let shape = common_shape(&self.ty(a).shape, &self.ty(b).shape);
            let shape = shape.ok_or_else(|| self.unlike(&a.into(), &b.into(), loc))?;
            check_shape(&shape, loc)?;
            let ty = Type { elem: self.either_elem(a, b), shape };
            for (region, operand) in [(then.region, first), (otherwise.region, second)] {
                let num = self.inside(region, loc, |this| {
                    let num = this.convert(operand, &ty);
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
        self.set_variables(assigned, joined.by_ref().take(assigned.len()));
        self.returned = match &returned[0] {
            Val::Nothing => Val::Nothing,
            Val::Tuple(items) => Val::Tuple(joined.by_ref().take(items.len()).map(Val::from).collect()),
            _ => joined.next().map_or(Val::Nothing, Val::from),
        };
        Ok(match (then.val, otherwise.val) {
            (Val::Tuple(_), Val::Tuple(_)) => Val::Tuple(joined.map(Val::from).collect()),
            _ => joined.next().map_or(Val::Nothing, Val::from),
        })
    }

    /// What a side has returned. If only the `other` has, any numbers of its types will do.
    fn or_zeros(&self, own: &Val<'a>, other: &Val<'a>) -> Val<'a> {
        match (own, other) {
            (Val::Nothing, Val::Num(num, _)) => Num::Const(Scalar::zero(self.elem(*num))).into(),
            (Val::Nothing, Val::Tuple(items)) => {
                Val::Tuple(items.iter().map(|item| self.or_zeros(own, item)).collect())
            }
            (Val::Nothing, _) => other.clone(),
            _ => own.clone(),
        }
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
