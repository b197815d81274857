//! What a runner keeps for a short while to save work. Losing any of it only costs a read.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use retinue_agent::{Conversation, Team};
use retinue_config::Problems;
use retinue_mesh::lock;
use retinue_proto::mesh::RegisteredAgent;

const KEPT_FOR: Duration = Duration::from_secs(20);
const MAX_CONVERSATIONS: usize = 4096;
const MAX_TEAMS: usize = 256;

#[derive(Default)]
pub(crate) struct Memory {
    conversations: Mutex<HashMap<String, Box<Kept>>>,
    teams: Mutex<HashMap<Vec<RegisteredAgent>, Arc<Team>>>,
}

struct Kept {
    conversation: Conversation,
    length: u32,
    since: Instant,
}

impl Memory {
    pub fn keep(&self, id: String, conversation: Conversation, length: u32) {
        let mut conversations = lock(&self.conversations);
        // The oldest wait for people, and must not crowd out those that wait a moment for
        // sub-agents.
        if conversations.len() >= MAX_CONVERSATIONS {
            let mut times: Vec<_> = conversations.values().map(|kept| kept.since).collect();
            let (_, median, _) = times.select_nth_unstable(MAX_CONVERSATIONS / 2);
            conversations.retain(|_, kept| kept.since > *median);
        }
        conversations.insert(
            id,
            Box::new(Kept {
                conversation,
                length,
                since: Instant::now(),
            }),
        );
    }

    /// A log only grows, so a conversation of the right length is the right one.
    pub fn take(&self, id: &str, length: u32) -> Option<Conversation> {
        lock(&self.conversations)
            .remove(id)
            .filter(|kept| kept.length == length)
            .map(|kept| kept.conversation)
    }

    pub fn purge(&self) {
        lock(&self.conversations).retain(|_, kept| kept.since.elapsed() < KEPT_FOR);
    }

    /// The configured team, with the registered agents that a run carries.
    pub fn team(
        &self,
        configured: &Arc<Team>,
        registered: &[RegisteredAgent],
    ) -> Result<Arc<Team>, Problems> {
        if registered.is_empty() {
            return Ok(configured.clone());
        }
        if let Some(team) = lock(&self.teams).get(registered) {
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
        teams.insert(registered.to_vec(), team.clone());
        Ok(team)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_conversation_displaces_old_ones() {
        let memory = Memory::default();
        for number in 0..=MAX_CONVERSATIONS {
            memory.keep(number.to_string(), Conversation::default(), 1);
        }
        assert!(memory.take(&MAX_CONVERSATIONS.to_string(), 1).is_some());
        assert!(memory.take("0", 1).is_none());
    }
}
