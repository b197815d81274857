//! What an agent imposes on itself and on all below it: hooks, permission rules, a mode and
//! guardrails.

use wildmatch::WildMatch;

use crate::{Condition, Function, Guardrail, Stage, fields::Fields, links::Names, reader::Item};

/// What binds an agent and those below it.
#[derive(Debug, Default)]
pub struct Policy {
    /// In the order in which they run.
    pub hooks: Vec<(Hook, Function)>,
    /// The first that matches a call decides.
    pub rules: Vec<Rule>,
    /// `None` is the default mode.
    pub mode: Option<Mode>,
    /// In the order in which they run.
    pub guardrails: Vec<Guardrail>,
    /// Changes when those on tools do.
    pub tool_fingerprint: String,
    /// Changes when those on input do.
    pub input_fingerprint: String,
    /// Whether every `command` tool runs in a sandbox.
    pub sandbox: bool,
}

/// A point at which an extension is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// Before a step's model call.
    BeforeModel,
    /// After a reply.
    AfterModel,
    /// Before a call, which it can deny, change or answer.
    BeforeTool,
    /// After a call, whose result it can replace.
    AfterTool,
    /// Before the first step of a handoff's target.
    OnHandoff,
    /// Before the run is reported as done.
    OnRunEnd,
}

impl Hook {
    const ALL: [Self; 6] = [
        Self::BeforeModel,
        Self::AfterModel,
        Self::BeforeTool,
        Self::AfterTool,
        Self::OnHandoff,
        Self::OnRunEnd,
    ];

    /// Its key under `hooks`.
    pub fn word(self) -> &'static str {
        match self {
            Self::BeforeModel => "before_model",
            Self::AfterModel => "after_model",
            Self::BeforeTool => "before_tool",
            Self::AfterTool => "after_tool",
            Self::OnHandoff => "on_handoff",
            Self::OnRunEnd => "on_run_end",
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::BeforeModel => "Runs before a step's model call",
            Self::AfterModel => "Runs after a reply",
            Self::BeforeTool => "Can deny a call, replace its arguments or supply its result",
            Self::AfterTool => "Can replace a call's result",
            Self::OnHandoff => "Runs before a handoff target's first step",
            Self::OnRunEnd => "Runs before the run is reported as done",
        }
    }
}

/// A permission mode other than the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Denies tools that are not read-only.
    Plan,
    /// Rejects what would wait for a person.
    DontAsk,
}

/// A permission rule.
#[derive(Debug)]
pub struct Rule {
    tools: Patterns,
    /// It matches only if this holds.
    pub when: Option<Condition>,
    /// What it does to a call that it matches.
    pub action: Permission,
}

/// What a rule does to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    /// Skips the later rules.
    Allow,
    /// Refuses it.
    Deny,
    /// Raises an approval.
    Ask,
}

/// Tool names, in which `*` stands for any text.
#[derive(Debug)]
pub(crate) struct Patterns(Vec<WildMatch>);

impl Patterns {
    pub fn read(item: &Item<'_>) -> Self {
        Self(
            item.one_or_more()
                .iter()
                .filter_map(Item::str)
                .map(WildMatch::new)
                .collect(),
        )
    }

    pub fn match_any(&self, names: &[String]) -> bool {
        self.0
            .iter()
            .any(|pattern| names.iter().any(|name| pattern.matches(name)))
    }
}

impl Policy {
    pub(crate) fn read(fields: &mut Fields<'_>, names: &Names<'_>) -> Self {
        let hooks = fields.safety_key("hooks", "Functions of extensions that run around its work");
        let hooks = hooks
            .get()
            .iter()
            .flat_map(|item| read_hooks(item, names))
            .collect();
        let modes = [
            ("default", None),
            ("plan", Some(Mode::Plan)),
            ("dont-ask", Some(Mode::DontAsk)),
        ];
        let items = fields
            .safety_key(
                "guardrails",
                "Checks on inputs, outputs and calls, in order",
            )
            .list();
        let guardrails: Vec<_> = items
            .iter()
            .filter_map(|item| Some((item, Guardrail::read(item, names)?)))
            .collect();
        let fingerprint_of = |stage: Stage| {
            let on_stage = guardrails
                .iter()
                .filter(|(_, guardrail)| guardrail.stages.contains(&stage));
            crate::fingerprint(on_stage.map(|(item, _)| item.fingerprint([])))
        };
        let about_mode = "plan denies tools that are not read-only; \
            dont-ask rejects what would wait for a person";
        let about_sandbox = "Runs every command tool and stdio MCP server, \
            its own and those below it, under bubblewrap";
        Self {
            hooks,
            tool_fingerprint: fingerprint_of(Stage::Tool),
            input_fingerprint: fingerprint_of(Stage::Input),
            rules: fields
                .safety_key(
                    "permissions",
                    "Rules for its calls and those below it; the first that matches decides",
                )
                .list()
                .iter()
                .filter_map(|item| Rule::read(item, names))
                .collect(),
            mode: fields
                .safety_key("permission_mode", about_mode)
                .choice(&modes),
            guardrails: guardrails
                .into_iter()
                .map(|(_, guardrail)| guardrail)
                .collect(),
            sandbox: fields.safety_key("sandbox", about_sandbox).flag(),
        }
    }

    /// Whether any guardrail is on this stage, for any tool.
    pub fn guards(&self, stage: Stage) -> bool {
        self.guardrails
            .iter()
            .any(|guardrail| guardrail.stages.contains(&stage))
    }

    /// Whether it binds nothing.
    pub fn is_empty(&self) -> bool {
        self.hooks.is_empty()
            && self.rules.is_empty()
            && self.mode.is_none()
            && self.guardrails.is_empty()
            && !self.sandbox
    }
}

fn read_hooks(item: &Item<'_>, names: &Names<'_>) -> Vec<(Hook, Function)> {
    let mut fields = item.fields();
    let mut hooks = Vec::new();
    for hook in Hook::ALL {
        let functions = fields.safety_key(hook.word(), hook.description()).get();
        for item in functions.iter().flat_map(Item::one_or_more) {
            hooks.extend(Function::read(&item, names).map(|function| (hook, function)));
        }
    }
    hooks
}

impl Rule {
    fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        let mut fields = item.fields();
        let actions = [
            ("allow", Permission::Allow),
            ("deny", Permission::Deny),
            ("ask", Permission::Ask),
        ];
        let when = fields
            .safety_key("when", "A condition over `tool`, `args` and `agent`")
            .read(|item| Condition::read(item, names, &["tool", "args", "agent"], &[]));
        let action = fields
            .key("action", "ask raises an approval; allow skips later rules")
            .require("deny", |item| item.choice(&actions));
        let tools = fields
            .key("tool", "The tools that it covers; * and ? are wildcards")
            .require("NAME", |item| Some(read_tool_names(item, names)));
        Some(Self {
            tools: tools?,
            when,
            action: action?,
        })
    }

    /// `names` are all that one tool is known by.
    pub fn covers(&self, names: &[String]) -> bool {
        self.tools.match_any(names)
    }
}

/// A misspelt name would guard nothing.
pub(crate) fn read_tool_names(item: &Item<'_>, names: &Names<'_>) -> Patterns {
    for name in item.one_or_more() {
        check_spelling(&name, names);
    }
    Patterns::read(item)
}

/// What a source serves is not known yet, so only its own name and near misses of other tools can
/// be judged.
fn check_spelling(item: &Item<'_>, names: &Names<'_>) {
    let json = item.json();
    let Some(name) = json.as_str() else { return };
    let served = name.contains('/');
    let first = name.split_once('/').map_or(name, |(source, _)| source);
    if first.contains(['*', '?'])
        || crate::builtin_tools::exists(name)
        || names.tools.contains(&name)
    {
        return;
    }
    if served && !names.extensions.contains(&first) && !names.mcp_servers.contains(&first) {
        item.reject(
            format!("there is no MCP server or extension `{first}`"),
            "write a served tool as `source/name`",
        );
    } else if let Some(near) = names
        .tools
        .iter()
        .find(|tool| !served && strsim::damerau_levenshtein(name, tool) <= 2)
    {
        item.reject(
            format!("there is no tool `{name}`"),
            format!("did you mean `{near}`? Write a served tool as `source/{name}`"),
        );
    }
}
