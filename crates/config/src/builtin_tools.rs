//! The names of the tools that Retinue itself provides, which an agent's own tools must avoid.

use crate::{LocalAgent, workspace};

/// Gives work to a sub-agent.
pub const TASK: &str = "task";
/// Reports on tasks.
pub const AGENT_STATUS: &str = "agent_status";
/// Waits for background tasks.
pub const AGENT_AWAIT: &str = "agent_await";
/// Cancels a task.
pub const AGENT_CANCEL: &str = "agent_cancel";
/// Asks the user a question.
pub const ASK_QUESTION: &str = "ask_question";
/// Returns the instructions of a skill.
pub const LOAD_SKILL: &str = "load_skill";

/// Reads a file that comes with a skill.
pub const READ_SKILL_FILE: &str = "read_skill_file";
/// Reads a file of the workspace.
pub const READ_FILE: &str = "read_file";
/// Runs a script that comes with a skill.
pub const RUN_SKILL_SCRIPT: &str = "run_skill_script";

struct Builtin {
    names: &'static [&'static str],
    /// The key of an agent's definition that brings these tools.
    key: &'static str,
    is_enabled: fn(&LocalAgent) -> bool,
}

const ALL: &[Builtin] = &[
    Builtin {
        names: &[TASK, AGENT_STATUS, AGENT_AWAIT, AGENT_CANCEL],
        key: "subagents",
        is_enabled: LocalAgent::can_delegate,
    },
    Builtin {
        names: &[ASK_QUESTION],
        key: "ask_question",
        is_enabled: |agent| agent.ask_question,
    },
    Builtin {
        names: &[LOAD_SKILL],
        key: "skills",
        is_enabled: |agent| !agent.skills.is_empty(),
    },
    Builtin {
        names: &workspace::TOOL_NAMES,
        key: "workspace",
        is_enabled: |agent| agent.workspace,
    },
];

/// Whether any agent can have a built-in tool of this name.
pub(crate) fn exists(name: &str) -> bool {
    [READ_SKILL_FILE, RUN_SKILL_SCRIPT].contains(&name)
        || ALL.iter().any(|builtin| builtin.names.contains(&name))
}

/// The key that gives this agent a built-in tool of this name, if one does.
pub(crate) fn key_that_brings(name: &str, agent: &LocalAgent) -> Option<&'static str> {
    let builtin = ALL.iter().find(|builtin| builtin.names.contains(&name))?;
    (builtin.is_enabled)(agent).then_some(builtin.key)
}
