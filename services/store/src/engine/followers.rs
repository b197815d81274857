//! Pushing news to the gateways and approvals services that follow this store.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard},
};

use retinue_ledger::{Changes, Ledger};
use retinue_mesh::lock;
use retinue_model::{RunState, wire};
use retinue_proto::mesh::{
    EventBatch, FollowResponse, LiveDelta, Subject, Topic, follow_response::Kind,
};

use super::streams::Sender;

pub(super) type Follower = Sender<FollowResponse>;

type Topics = HashMap<Subject, HashMap<String, Vec<Follower>>>;

#[derive(Default)]
pub(super) struct Followers(Mutex<Topics>);

impl Followers {
    fn topics(&self) -> MutexGuard<'_, Topics> {
        lock(&self.0)
    }

    pub fn add(&self, topic: &Topic, follower: &Follower) {
        let mut topics = self.topics();
        let followers = topics
            .entry(topic.subject())
            .or_default()
            .entry(topic.key.clone())
            .or_default();
        if !followers.iter().any(|known| known.is(follower)) {
            followers.push(follower.clone());
        }
    }

    pub fn remove(&self, topic: &Topic, follower: &Follower) {
        let mut topics = self.topics();
        let keys = topics.entry(topic.subject()).or_default();
        if keys
            .get_mut(&topic.key)
            .is_some_and(|followers| is_empty_without(followers, follower))
        {
            keys.remove(&topic.key);
        }
    }

    pub fn remove_everywhere(&self, follower: &Follower) {
        for keys in self.topics().values_mut() {
            keys.retain(|_, followers| !is_empty_without(followers, follower));
        }
    }

    pub fn publish(&self, ledger: &Ledger, changes: &Changes) {
        let run = ledger.run();
        if !changes.log.is_empty() {
            self.send(Subject::Events, run.id().as_str(), || {
                let events = changes
                    .log
                    .iter()
                    .flat_map(|row| wire::describe_events(run, &row.record));
                Kind::Events(EventBatch {
                    events: events.collect(),
                })
            });
        }
        if changes.came_to_rest && is_at_rest(ledger) {
            self.send(Subject::Result, run.id().as_str(), || {
                Kind::Settled(Box::new(ledger.describe()))
            });
        }
        for approval in changes.approvals.values() {
            self.send(Subject::Inbox, run.context.caller.tenant.as_str(), || {
                Kind::Approval(Box::new(wire::describe_approval(approval, &run.context)))
            });
        }
    }

    pub fn relay(&self, delta: Box<LiveDelta>) {
        if let Some(run_id) = delta.event.as_ref().map(|event| event.run_id.clone()) {
            self.send(Subject::Events, &run_id, || Kind::Delta(delta));
        }
    }

    /// `news` is only made if anybody follows the topic.
    fn send(&self, subject: Subject, key: &str, news: impl FnOnce() -> Kind) {
        let Some(followers) = self
            .topics()
            .get(&subject)
            .and_then(|keys| keys.get(key))
            .cloned()
        else {
            return;
        };
        let kind = news();
        let can_wait = matches!(kind, Kind::Delta(_));
        let message = FollowResponse {
            topic: Some(Topic {
                subject: subject.into(),
                key: key.to_owned(),
            }),
            kind: Some(kind),
        };
        for (follower, message) in followers
            .iter()
            .zip(std::iter::repeat_n(message, followers.len()))
        {
            if !(can_wait && follower.is_lagging()) {
                follower.send(message);
            }
        }
    }
}

impl Follower {
    /// Covers what this store wrote while the subscription was on its way. `recent` is the run, if
    /// it did.
    pub fn catch_up(&self, recent: Option<&Ledger>, topic: Topic) {
        let kind = match (topic.subject(), recent) {
            (Subject::Inbox, _) | (Subject::Events, Some(_)) => Kind::Reread(true),
            (Subject::Result, Some(ledger)) if is_at_rest(ledger) => Kind::Reread(true),
            _ => return,
        };
        self.send(FollowResponse {
            topic: Some(topic),
            kind: Some(kind),
        });
    }
}

fn is_at_rest(ledger: &Ledger) -> bool {
    matches!(ledger.run().state, RunState::Paused | RunState::Done { .. })
}

fn is_empty_without(followers: &mut Vec<Follower>, leaving: &Follower) -> bool {
    followers.retain(|follower| !follower.is(leaving));
    followers.is_empty()
}
