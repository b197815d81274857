//! What an agent imposes on itself and on all below it: hooks, permission rules, a mode and
//! guardrails.

use wildmatch::WildMatch;

use crate::{
    Condition, Function, Guardrail, Stage,
    links::Names,
    reader::{Fields, Item},
};

#[derive(Debug, Default)]
pub struct Policy {
    pub hooks: Vec<(Hook, Function)>,
    pub rules: Vec<Rule>,
    pub mode: Option<Mode>,
    pub guardrails: Vec<Guardrail>,
    /// Changes when those on tools do.
    pub tool_fingerprint: String,
    /// Changes when those on input do.
    pub input_fingerprint: String,
    /// Whether every `command` tool runs in a sandbox.
    pub sandbox: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    BeforeModel,
    AfterModel,
    BeforeTool,
    AfterTool,
    OnHandoff,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Plan,
    DontAsk,
}

#[derive(Debug)]
pub struct Rule {
    tools: Patterns,
    pub when: Option<Condition>,
    pub action: Permission,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Allow,
    Deny,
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
        let mut hooks = Vec::new();
        if let Some(mut fields) = fields.get("hooks").map(|item| item.fields()) {
            for hook in Hook::ALL {
                let functions = fields
                    .get(hook.word())
                    .map(|item| item.one_or_more())
                    .unwrap_or_default();
                hooks.extend(
                    functions
                        .iter()
                        .filter_map(|item| Some((hook, Function::read(item, names)?))),
                );
            }
        }
        let modes = [
            ("default", None),
            ("plan", Some(Mode::Plan)),
            ("dont-ask", Some(Mode::DontAsk)),
        ];
        let items = fields.list("guardrails");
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
        Self {
            hooks,
            tool_fingerprint: fingerprint_of(Stage::Tool),
            input_fingerprint: fingerprint_of(Stage::Input),
            rules: fields
                .list("permissions")
                .iter()
                .filter_map(|item| Rule::read(item, names))
                .collect(),
            mode: fields
                .read("permission_mode", |item| item.choice(&modes))
                .flatten(),
            guardrails: guardrails
                .into_iter()
                .map(|(_, guardrail)| guardrail)
                .collect(),
            sandbox: fields.flag("sandbox"),
        }
    }

    /// Whether any guardrail is on this stage, for any tool.
    pub fn guards(&self, stage: Stage) -> bool {
        self.guardrails
            .iter()
            .any(|guardrail| guardrail.stages.contains(&stage))
    }

    pub fn is_empty(&self) -> bool {
        self.hooks.is_empty()
            && self.rules.is_empty()
            && self.mode.is_none()
            && self.guardrails.is_empty()
            && !self.sandbox
    }
}

impl Rule {
    fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        let mut fields = item.fields();
        let actions = [
            ("allow", Permission::Allow),
            ("deny", Permission::Deny),
            ("ask", Permission::Ask),
        ];
        let when = fields.read("when", |item| {
            Condition::read(item, names, &["tool", "args", "agent"], &[])
        });
        let action = fields.require("action", "deny", |item| item.choice(&actions));
        let tools = fields.require("tool", "NAME", |item| Some(read_tool_names(item, names)));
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
    item.one_or_more()
        .iter()
        .for_each(|name| check_spelling(name, names));
    Patterns::read(item)
}

/// What a source serves is not known yet, so only its own name and near misses of other tools can
/// be judged.
fn check_spelling(item: &Item<'_>, names: &Names<'_>) {
    let json = item.json();
    let Some(name) = json.as_str() else { return };
    let (first, served) = name
        .split_once('/')
        .map_or((name, false), |(source, _)| (source, true));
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
