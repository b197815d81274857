//! The conversation as a model sees it.

use std::{mem, sync::Arc};

use retinue_model::{
    CaughtFile, Content, File, Handoff, HistoryFilter, Imported, Pruning, Removal, RemovalKind,
    Replacement, Reply,
};
use retinue_proto::api;

use super::{
    Item,
    coverage::Coverage,
    item::imported_items,
    items_of, removal,
    stamp::{Stamp, Stamper},
};

/// Several times what the summaries of one shortening can read.
const MAX_UNPRUNED_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct View {
    items: Vec<Arc<Item>>,
    /// One for each item.
    stamps: Vec<Stamp>,
    pub(super) stamper: Stamper,
    /// Each handoff, with how many items come before it.
    handoffs: Vec<(usize, Handoff)>,
    /// How often earlier items have been rewritten.
    generation: u32,
    counted: Counted,
    coverage: Coverage,
}

/// What a provider last counted, with the system prompt and the tools.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Counted {
    items: usize,
    tokens: u64,
}

impl View {
    pub fn items(&self) -> &[Arc<Item>] {
        &self.items
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn coverage(&self) -> &Coverage {
        &self.coverage
    }

    /// The provider's last count, and an estimate for what has come since.
    pub fn tokens(&self) -> u64 {
        let later = self.items.iter().skip(self.counted.items);
        self.counted
            .tokens
            .saturating_add(later.map(|item| item.estimated_tokens()).sum())
    }

    /// How many of [`View::tokens`] are cut if each item's text files have this much room.
    pub fn tokens_cut_from_files(&self, room: u64) -> u64 {
        let later = self.items.iter().skip(self.counted.items);
        let of_texts =
            |item: &Arc<Item>| item.shown_texts().map(File::estimated_tokens).sum::<u64>();
        later.map(|item| of_texts(item).saturating_sub(room)).sum()
    }

    /// Whether [`View::tokens`] includes the system prompt and the tools.
    pub fn has_been_counted(&self) -> bool {
        self.counted.tokens > 0
    }

    pub fn last_user_message(&self) -> Option<usize> {
        self.items
            .iter()
            .rposition(|item| matches!(**item, Item::User(_)))
    }

    /// The place of the first item that a summary could stand for, if those in `kept` must stay.
    pub fn first_reducible(&self, kept: &[usize]) -> usize {
        let request = self.last_user_message();
        let stays = |(place, item): &(usize, &Arc<Item>)| {
            let is_summary = *place == 0 && matches!(***item, Item::Note(_));
            is_summary || Some(*place) == request || kept.contains(place)
        };
        self.items.iter().enumerate().take_while(stays).count()
    }

    /// Whether the removal would change anything.
    pub fn has(&self, removal: &Removal) -> bool {
        let items = self.items.get(removal.items.clone()).unwrap_or(&[]);
        items
            .iter()
            .any(|item| removal::without(removal.kind, item).is_some())
    }

    /// What the view would be after it.
    pub fn without(&self, removal: &Removal) -> Self {
        let mut view = self.clone();
        view.remove(removal);
        view
    }

    pub fn messages(&self) -> Vec<api::Message> {
        let mut messages = Vec::new();
        let mut ends = vec![0];
        for (item, stamp) in self.items.iter().zip(&self.stamps) {
            let start = messages.len();
            item.add_messages(&mut messages);
            stamp.mark(&mut messages[start..]);
            ends.push(messages.len());
        }
        for (place, handoff) in &self.handoffs {
            let last_before = ends.get(*place).and_then(|end| end.checked_sub(1));
            if let Some(index) = last_before {
                let handoff = Some(handoff.clone().into());
                messages[index].metadata = Some(api::MessageMetadata { handoff });
            }
        }
        messages
    }

    /// The files of the items from this place on, newest first.
    pub fn files_from(&self, place: usize) -> impl DoubleEndedIterator<Item = &File> {
        let contents = self
            .items
            .iter()
            .skip(place)
            .flat_map(|item| item.contents());
        contents.flat_map(Content::files).rev()
    }

    pub(super) fn push(&mut self, item: Item) {
        let stamp = self.stamper.stamp();
        self.push_stamped(item, stamp);
    }

    pub(super) fn push_stamped(&mut self, item: Item, stamp: Stamp) {
        self.items.push(Arc::new(item));
        self.stamps.push(stamp);
    }

    pub(super) fn import(&mut self, imported: Imported) {
        self.stamper.begin_run(&imported.run_id);
        for (item, times) in imported_items(imported.messages) {
            let stamp = self.stamper.stamp_import(times);
            self.push_stamped(item, stamp);
        }
    }

    /// Takes back the last item.
    pub(super) fn pop(&mut self) -> Option<(Item, Stamp)> {
        let last = self.items.pop()?;
        let stamp = self.stamps.pop()?;
        let items = self.items.len();
        if self.counted.items > items {
            self.counted = Counted::default();
        }
        self.coverage.remap(|covered| covered.min(items));
        Some((Arc::unwrap_or_clone(last), stamp))
    }

    pub(super) fn note_size(&mut self, tokens: u64) {
        self.counted = Counted {
            items: self.items.len(),
            tokens,
        };
    }

    pub(super) fn suspend_coverage(&mut self) {
        self.coverage.suspend(self.items.len());
    }

    pub(super) fn extend_coverage(&mut self, guards: Vec<String>, items: usize) {
        // Guards that are new to an item have seen only what is left of its results.
        let seen_before = guards
            .iter()
            .map(|guard| self.coverage.items(guard).unwrap_or(0))
            .min();
        let newly_seen = self
            .items
            .iter_mut()
            .take(items)
            .skip(seen_before.unwrap_or(0));
        newly_seen.for_each(forget_unpruned);
        self.coverage.extend(guards, items, self.items.len());
    }

    pub(super) fn hand_off(
        &mut self,
        handoff: Handoff,
        filter: HistoryFilter,
        kept: Vec<api::Message>,
    ) {
        self.suspend_coverage();
        match filter {
            // The target has another system prompt and other tools.
            HistoryFilter::Unspecified => self.counted = Counted::default(),
            HistoryFilter::Extension => {
                self.rewrite(|_, _| []);
                for item in items_of(kept) {
                    self.push(item);
                }
            }
            HistoryFilter::RemoveToolCalls => self.rewrite(|_, item| without_calls(item)),
            HistoryFilter::LastUserMessage => {
                let last = self.last_user_message();
                self.rewrite(|index, item| (Some(index) == last).then_some(item));
            }
        }
        self.handoffs.push((self.items.len(), handoff));
    }

    pub(super) fn keep_last_turn(&mut self) {
        let start = self.last_user_message().unwrap_or(self.items.len());
        self.rewrite(|index, item| (index >= start).then_some(item));
    }

    /// Puts what guardrails made of some texts in their place.
    pub(super) fn replace(&mut self, replacements: Vec<Replacement>) {
        if !replacements.is_empty() {
            self.note_rewrite();
        }
        for replacement in replacements {
            if let Some(item) = self.items.get_mut(replacement.item as usize) {
                Arc::make_mut(item).replace(replacement);
            }
        }
    }

    pub(super) fn mask_files(&mut self, caught_files: &[CaughtFile]) {
        if caught_files.is_empty() {
            return;
        }
        self.note_rewrite();
        for item in self.items.iter_mut().filter(|item| item.has_files()) {
            Arc::make_mut(item).mask_files(caught_files);
        }
    }

    pub(super) fn edit_last_user_message(&mut self, edit: impl FnOnce(&mut Content)) {
        self.note_rewrite();
        if let Some(index) = self.last_user_message()
            && let Item::User(message) = Arc::make_mut(&mut self.items[index])
        {
            edit(message);
        }
    }

    /// Puts one message in place of the first `count` items. What the user last asked for is too
    /// important to survive only in a model's words, so it stays.
    pub(super) fn summarise(&mut self, count: usize, kept: &[u32], summary: String) {
        let request = self.last_user_message();
        let stays = |index: usize| Some(index) == request || kept.contains(&(index as u32));
        let staying = (0..count).filter(|index| stays(*index)).count();
        // A summary is covered only by the guards that covered all which it stands for.
        let mut coverage = self.coverage.clone();
        coverage.remap(|covered| {
            if covered < count {
                0
            } else {
                1 + staying + (covered - count)
            }
        });

        self.rewrite(|index, item| (index >= count || stays(index)).then_some(item));
        self.items.insert(0, Arc::new(Item::Note(summary)));
        self.stamps.insert(0, self.stamper.stamp());
        self.coverage = coverage;
        for (place, _) in &mut self.handoffs {
            *place += 1;
        }
    }

    /// Cuts the results in the first `count` items.
    pub(super) fn prune(&mut self, count: usize, pruning: Pruning, keep_chars: usize) {
        self.note_rewrite();
        let mut unpruned_bytes = 0;
        for item in self.items.iter_mut().take(count).rev() {
            for place in 0..item.results().len() {
                if item.results()[place].is_cut_by(pruning, keep_chars) {
                    Arc::make_mut(item).results_mut()[place].prune(keep_chars);
                }
            }
            let unpruned = item.results().iter().flat_map(|result| &result.unpruned);
            unpruned_bytes += unpruned.map(Content::bytes).sum::<usize>();
            if unpruned_bytes > MAX_UNPRUNED_BYTES {
                forget_unpruned(item);
            }
        }
    }

    pub(super) fn remove(&mut self, removal: &Removal) {
        if removal.kind == RemovalKind::Items && removal.items.start == 0 {
            return self.summarise(removal.items.end, &[], removal::NO_HISTORY.to_owned());
        }
        self.rewrite(|index, item| {
            if removal.kind == RemovalKind::Items && index == removal.items.start {
                return vec![Arc::new(Item::Note(removal::NO_HISTORY.to_owned()))];
            }
            let is_concerned = removal.items.contains(&index);
            match is_concerned
                .then(|| removal::without(removal.kind, &item))
                .flatten()
            {
                Some(left) => left.into_iter().map(Arc::new).collect(),
                None => vec![item],
            }
        });
    }

    fn note_rewrite(&mut self) {
        self.generation += 1;
        self.counted = Counted::default();
    }

    /// Replaces or drops each item, and moves each handoff to the last item before it that is left.
    fn rewrite<I>(&mut self, keep: impl Fn(usize, Arc<Item>) -> I)
    where
        I: IntoIterator<Item = Arc<Item>>,
    {
        self.note_rewrite();
        let mut kept_before = vec![0];
        let stamps = mem::take(&mut self.stamps);
        let items = mem::take(&mut self.items).into_iter().zip(stamps);
        for (index, (item, stamp)) in items.enumerate() {
            for (part, left) in keep(index, item).into_iter().enumerate() {
                self.items.push(left);
                self.stamps.push(match part {
                    0 => stamp.clone(),
                    _ => self.stamper.stamp_like(&stamp),
                });
            }
            kept_before.push(self.items.len());
        }
        let moved = |count: usize| kept_before.get(count).copied().unwrap_or(0);
        for (place, _) in &mut self.handoffs {
            *place = moved(*place);
        }
        self.coverage.remap(moved);
    }
}

fn forget_unpruned(item: &mut Arc<Item>) {
    if item
        .results()
        .iter()
        .any(|result| result.unpruned.is_some())
    {
        for result in Arc::make_mut(item).results_mut() {
            result.unpruned = None;
        }
    }
}

fn without_calls(item: Arc<Item>) -> Option<Arc<Item>> {
    let Item::Step { author, reply, .. } = &*item else {
        return Some(item);
    };
    if reply.text.is_empty() {
        return None;
    }
    let reply = Reply {
        text: reply.text.clone(),
        ..Reply::default()
    };
    Some(Arc::new(Item::Step {
        author: author.clone(),
        reply,
        results: Vec::new(),
    }))
}
