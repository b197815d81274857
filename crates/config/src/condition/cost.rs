//! What a CEL expression can cost, as far as its text tells.
//!
//! An evaluation can only be interrupted between the turns of a loop. So what one step can build is
//! bounded here.

use std::collections::HashMap;

use cel::{
    IdedExpr,
    common::ast::{EntryExpr, Expr, operators},
};

/// Sizes are in thousandths of the variables, and a literal counts as one.
const VARIABLE: u64 = 1000;
const LITERAL: u64 = 1;
/// How many times its variables a value that an expression builds may be.
pub(super) const MAX_GROWTH: u64 = 64;

#[derive(Debug, Default)]
pub(super) struct Cost {
    largest_value: u64,
    /// Whether it has a loop or a regular expression, which can take far longer than reading the
    /// variables.
    pub can_be_slow: bool,
    /// Whether a regular expression comes from its variables. One match cannot be interrupted, and
    /// a pattern that is chosen for it can take minutes.
    pub has_computed_pattern: bool,
}

impl Cost {
    pub fn of(expression: &IdedExpr) -> Self {
        let mut cost = Self::default();
        cost.size(expression, &HashMap::new());
        cost
    }

    pub fn builds_too_much(&self) -> bool {
        self.largest_value > MAX_GROWTH * VARIABLE
    }

    /// An upper bound on the size of a value. `bound` has the sizes of the names that loops have
    /// bound.
    fn size<'a>(&mut self, expression: &'a IdedExpr, bound: &HashMap<&'a str, u64>) -> u64 {
        let size = match &expression.expr {
            Expr::Unspecified | Expr::Literal(_) => LITERAL,
            Expr::Ident(name) => bound.get(name.as_str()).copied().unwrap_or(VARIABLE),
            Expr::Select(select) => self.size(&select.operand, bound),
            Expr::List(list) => total(
                list.elements
                    .iter()
                    .map(|element| self.size(element, bound)),
            ),
            Expr::Map(map) => total(
                map.entries
                    .iter()
                    .map(|entry| self.size_of_entry(&entry.expr, bound)),
            ),
            Expr::Struct(fields) => total(
                fields
                    .entries
                    .iter()
                    .map(|entry| self.size_of_entry(&entry.expr, bound)),
            ),
            Expr::Call(call) => {
                if call.func_name == "matches" {
                    self.can_be_slow = true;
                    self.has_computed_pattern |= call
                        .args
                        .last()
                        .is_some_and(|pattern| !matches!(pattern.expr, Expr::Literal(_)));
                }
                let operands = call.target.as_deref().into_iter().chain(&call.args);
                let sizes = operands.map(|operand| self.size(operand, bound));
                if call.func_name == operators::ADD {
                    total(sizes)
                } else {
                    sizes.max().unwrap_or(LITERAL)
                }
            }
            Expr::Comprehension(each) => {
                self.can_be_slow = true;
                let range = self.size(&each.iter_range, bound);
                let mut inner = bound.clone();
                inner.insert(&each.iter_var, range);
                inner.extend(each.iter_var2.as_deref().map(|name| (name, range)));
                inner.insert(&each.accu_var, 0);
                self.size(&each.loop_step, &inner)
            }
        };
        self.largest_value = self.largest_value.max(size);
        size
    }

    fn size_of_entry<'a>(&mut self, entry: &'a EntryExpr, bound: &HashMap<&'a str, u64>) -> u64 {
        match entry {
            EntryExpr::StructField(field) => self.size(&field.value, bound),
            EntryExpr::MapEntry(entry) => {
                total([self.size(&entry.key, bound), self.size(&entry.value, bound)])
            }
        }
    }
}

fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}
