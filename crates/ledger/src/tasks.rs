//! A run's tasks as a tree. Every change goes through here, so none is left unwritten.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use retinue_model::{BudgetShare, LastHolder, Millis, Signal, Task, TaskNumber, TaskState};

use crate::{BrokenInvariant, Deadline, Result, reservations::Shares};

#[derive(Clone, Debug)]
pub(crate) struct Tasks {
    /// Boxed, because a node of the map has room for eleven and most runs have a few.
    by_number: BTreeMap<TaskNumber, Box<Task>>,
    runnable: BTreeSet<TaskNumber>,
    shares: Shares,
    changed: BTreeMap<TaskNumber, Deadline>,
}

impl Tasks {
    pub fn restore(rows: impl IntoIterator<Item = Task>) -> Self {
        let mut tasks = Self {
            by_number: BTreeMap::new(),
            runnable: BTreeSet::new(),
            shares: Shares::default(),
            changed: BTreeMap::new(),
        };
        for task in rows {
            tasks.insert(task);
        }
        tasks.changed.clear();
        tasks
    }

    pub fn take_changed(&mut self) -> BTreeMap<TaskNumber, Deadline> {
        mem::take(&mut self.changed)
    }

    /// Notes the time on the tasks that have become runnable since the last write, and still are.
    pub fn note_queued(&mut self, now: Millis) {
        for number in self
            .changed
            .keys()
            .filter(|number| self.runnable.contains(number))
        {
            if let Some(task) = self.by_number.get_mut(number) {
                task.queued_at.get_or_insert(now);
            }
        }
    }

    /// For a number from outside, whose task may be long gone.
    pub fn find(&self, number: TaskNumber) -> Option<&Task> {
        self.by_number.get(&number).map(Box::as_ref)
    }

    /// For a number that the ledger itself holds.
    pub fn get(&self, number: TaskNumber) -> Result<&Task> {
        self.find(number)
            .ok_or(BrokenInvariant::MissingTask(number))
    }

    /// For changes to anything but its state and its share.
    pub fn edit(&mut self, number: TaskNumber) -> Result<&mut Task> {
        let task = self
            .by_number
            .get_mut(&number)
            .ok_or(BrokenInvariant::MissingTask(number))?;
        self.changed.entry(number).or_insert(Deadline::Keep);
        Ok(task)
    }

    pub fn set_state(&mut self, number: TaskNumber, state: TaskState) -> Result<()> {
        if state == TaskState::Runnable {
            self.runnable.insert(number);
        } else {
            self.runnable.remove(&number);
        }
        let task = self.edit(number)?;
        if matches!(state, TaskState::Claimed(_)) {
            task.last_holder = None;
        } else if let Some(lease) = task.lease() {
            task.last_holder = Some(LastHolder::Released(lease.holder));
        }
        task.state = state;
        self.changed.insert(number, Deadline::Restart);
        Ok(())
    }

    pub fn set_share(&mut self, number: TaskNumber, share: Option<BudgetShare>) -> Result<()> {
        let before = mem::replace(&mut self.edit(number)?.share, share);
        self.shares.remove(number, before);
        self.shares.add(number, share);
        Ok(())
    }

    pub fn shares(&self) -> &Shares {
        &self.shares
    }

    pub fn insert(&mut self, task: Task) {
        self.shares.add(task.number, task.share);
        if task.state == TaskState::Runnable {
            self.runnable.insert(task.number);
        }
        self.changed.insert(task.number, Deadline::Restart);
        self.by_number.insert(task.number, Box::new(task));
    }

    pub fn remove(&mut self, number: TaskNumber) {
        if let Some(task) = self.by_number.remove(&number) {
            self.shares.remove(number, task.share);
        }
        self.runnable.remove(&number);
        self.changed.insert(number, Deadline::Keep);
    }

    pub fn len(&self) -> usize {
        self.by_number.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &Task> {
        self.by_number.values().map(Box::as_ref)
    }

    pub fn runnable(&self) -> impl Iterator<Item = &Task> {
        self.runnable.iter().filter_map(|number| self.find(*number))
    }

    /// Oldest first. A child's number is above its parent's, and a leaf needs no search at all.
    pub fn children<'a>(&'a self, parent: &'a Task) -> impl Iterator<Item = &'a Task> {
        let later = self
            .by_number
            .range(parent.number..)
            .map(|(_, task)| task.as_ref());
        later
            .filter(|task| task.parent == Some(parent.number))
            .take(parent.children as usize)
    }

    pub fn live_children<'a>(&'a self, parent: &'a Task) -> impl Iterator<Item = &'a Task> {
        self.children(parent).filter(|task| task.end().is_none())
    }

    /// A task that is gone has ended too, and its parent has read that.
    pub fn has_ended(&self, number: TaskNumber) -> bool {
        self.find(number).is_none_or(|task| task.end().is_some())
    }

    /// In no order.
    pub fn unread_signals<'a>(&'a self, task: &'a Task) -> impl Iterator<Item = &'a Signal> {
        self.children(task).filter_map(Task::end).chain(&task.inbox)
    }
}
