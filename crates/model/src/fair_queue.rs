//! Taking turns: among tenants, then among a tenant's principals, then among a principal's runs.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
};

use crate::{Principal, RunContext, RunId, Tenant};

/// A queue in which no tenant, principal or run gets more turns by adding more items.
#[derive(Debug)]
pub struct FairQueue<T>(Rotation<Tenant, Rotation<Principal, Rotation<RunId, VecDeque<T>>>>);

/// Members take turns. One with nothing left drops out, and a new one goes last.
#[derive(Debug)]
struct Rotation<K, V> {
    order: VecDeque<K>,
    members: HashMap<K, V>,
}

trait Turns: Default {
    type Item;

    fn is_empty(&self) -> bool;
    fn pop(&mut self) -> Option<Self::Item>;
    fn collect_upcoming<'a>(&'a self, turns: usize, into: &mut Vec<&'a Self::Item>);
}

impl<T> FairQueue<T> {
    /// Adds an item behind the others of its run.
    pub fn push(&mut self, run: &RunContext, item: T) {
        let principals = self.0.member(&run.caller.tenant);
        principals
            .member(&run.caller.principal)
            .member(&run.id)
            .push_back(item);
    }

    /// Takes the item whose turn it is.
    pub fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }

    /// About the items that so many turns would take, the very next one first.
    pub fn upcoming(&self, turns: usize) -> Vec<&T> {
        let mut items = Vec::new();
        self.0.collect_upcoming(turns, &mut items);
        items
    }

    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self(Rotation::default())
    }
}

impl<K, V> Default for Rotation<K, V> {
    fn default() -> Self {
        Self {
            order: VecDeque::new(),
            members: HashMap::new(),
        }
    }
}

impl<K: Clone + Eq + Hash, V: Default> Rotation<K, V> {
    fn member(&mut self, key: &K) -> &mut V {
        self.members.entry(key.clone()).or_insert_with(|| {
            self.order.push_back(key.clone());
            V::default()
        })
    }
}

impl<K: Eq + Hash, V: Turns> Turns for Rotation<K, V> {
    type Item = V::Item;

    fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    fn pop(&mut self) -> Option<V::Item> {
        let key = self.order.pop_front()?;
        let member = self.members.get_mut(&key)?;
        let item = member.pop();
        if member.is_empty() {
            self.members.remove(&key);
        } else {
            self.order.push_back(key);
        }
        item
    }

    fn collect_upcoming<'a>(&'a self, turns: usize, into: &mut Vec<&'a V::Item>) {
        let each = turns.div_ceil(self.order.len().max(1));
        for key in self.order.iter().take(turns) {
            self.members[key].collect_upcoming(each, into);
        }
    }
}

impl<T> Turns for VecDeque<T> {
    type Item = T;

    fn is_empty(&self) -> bool {
        VecDeque::is_empty(self)
    }

    fn pop(&mut self) -> Option<T> {
        self.pop_front()
    }

    fn collect_upcoming<'a>(&'a self, turns: usize, into: &mut Vec<&'a T>) {
        into.extend(self.iter().take(turns));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Caller;

    /// Each item is named for its tenant, its principal and its run.
    fn queue_of(items: &[&'static str]) -> FairQueue<&'static str> {
        let mut queue = FairQueue::default();
        for item in items {
            let caller = Caller {
                tenant: Tenant::new(&item[..1]),
                principal: Principal::new(&item[1..2]),
                roles: Vec::new(),
            };
            queue.push(
                &RunContext::new(RunId::new(&item[..3]), caller, String::new()),
                *item,
            );
        }
        queue
    }

    #[test]
    fn turns_go_round_tenants_then_principals_then_runs() {
        let mut queue = queue_of(&["Ap1x", "Ap1y", "Ap2x", "Aq3x", "Bp4x", "Bp4y"]);
        assert_eq!(queue.upcoming(2), [&"Ap1x", &"Bp4x"]);
        let order: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(order, ["Ap1x", "Bp4x", "Aq3x", "Bp4y", "Ap2x", "Ap1y"]);
        assert!(queue.is_empty());
    }
}
