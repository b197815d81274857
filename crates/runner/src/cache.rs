//! What a runner keeps for a short while to save work. Losing any of it only costs a read.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use retinue_agent::{Conversation, Team};
use retinue_config::Problems;
use retinue_mesh::lock;
use retinue_model::{ConversationId, Prefix, RegisteredAgent};
use tokio::time::Instant;

const KEPT_FOR: Duration = Duration::from_secs(20);
const MAX_CONVERSATIONS: usize = 4096;
const MAX_TEAMS: usize = 256;

#[derive(Default)]
pub(crate) struct Cache {
    conversations: Mutex<HashMap<ConversationId, Box<Kept>>>,
    teams: Mutex<HashMap<Vec<RegisteredAgent>, Arc<Team>>>,
}

struct Kept {
    conversation: Conversation,
    length: u32,
    since: Instant,
}

impl Cache {
    /// `conversation` is the fold of the records in `prefix`.
    pub fn keep(&self, prefix: Prefix, conversation: Conversation) {
        let mut conversations = lock(&self.conversations);
        // The oldest wait for people, and must not crowd out those that wait a moment for
        // sub-agents.
        if conversations.len() >= MAX_CONVERSATIONS {
            let mut times: Vec<_> = conversations.values().map(|kept| kept.since).collect();
            let (_, median, _) = times.select_nth_unstable(MAX_CONVERSATIONS / 2);
            conversations.retain(|_, kept| kept.since > *median);
        }
        let kept = Kept {
            conversation,
            length: prefix.length,
            since: Instant::now(),
        };
        conversations.insert(prefix.conversation, Box::new(kept));
    }

    /// A log only grows, so a conversation of the right length is the right one.
    pub fn take(&self, prefix: &Prefix) -> Option<Conversation> {
        let kept = lock(&self.conversations).remove(&prefix.conversation)?;
        (kept.length == prefix.length).then_some(kept.conversation)
    }

    pub fn purge(&self) {
        lock(&self.conversations).retain(|_, kept| kept.since.elapsed() < KEPT_FOR);
    }

    /// The configured team, with the registered agents that a run carries.
    pub fn team(
        &self,
        configured: &Arc<Team>,
        registered: Vec<RegisteredAgent>,
    ) -> Result<Arc<Team>, Problems> {
        if registered.is_empty() {
            return Ok(configured.clone());
        }
        if let Some(team) = lock(&self.teams).get(&registered) {
            return Ok(team.clone());
        }
        let definitions = registered
            .iter()
            .map(|agent| (agent.name.as_str(), agent.definition_json.as_str()));
        let team = Arc::new(Team::new(configured.config.with_registered(definitions)?));
        let mut teams = lock(&self.teams);
        if teams.len() >= MAX_TEAMS {
            teams.clear();
        }
        teams.insert(registered, team.clone());
        Ok(team)
    }
}
