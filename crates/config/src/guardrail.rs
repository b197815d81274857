//! Checks on the text that goes into and comes out of an agent.

use regex::Regex;

use crate::{
    Expression, Function,
    links::Names,
    policy::Patterns,
    reader::{Fields, Item},
};

#[derive(Debug)]
pub struct Guardrail {
    pub stages: Vec<Stage>,
    /// At the tool stage: which tools; `None` is all.
    tools: Option<Patterns>,
    pub check: Check,
    /// What a block says in place of the usual reason.
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Input,
    Output,
    Tool,
}

#[derive(Debug)]
pub enum Check {
    /// Longer text is cut, or else blocked.
    Length {
        max_chars: usize,
        truncate: bool,
    },
    /// A match is replaced, or else blocked.
    Pattern {
        regex: Regex,
        replacement: Option<String>,
    },
    BlockWhen(Expression),
    Extension(Function),
}

impl Stage {
    pub fn word(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Tool => "tool",
        }
    }
}

impl Guardrail {
    pub(crate) fn read(item: &Item<'_>, names: &Names<'_>) -> Option<Self> {
        let mut fields = item.fields();
        let stage = |item: &Item<'_>| {
            item.choice(
                &[Stage::Input, Stage::Output, Stage::Tool].map(|stage| (stage.word(), stage)),
            )
        };
        let stages = fields.require("on", "[input, output, tool]", |item| {
            let named = item.one_or_more();
            if named.is_empty() {
                item.reject_as_empty("on");
            }
            Some(named.iter().filter_map(stage).collect())
        });
        let (tools, message) = (
            fields
                .get("tools")
                .map(|item| crate::policy::read_tool_names(&item, names)),
            fields.read("message", Item::text),
        );
        let check = Check::read(item, &mut fields, names)?;
        Some(Self {
            stages: stages?,
            tools,
            check,
            message,
        })
    }

    /// `tool_names` are all that the tool is known by, at the tool stage.
    pub fn applies(&self, stage: Stage, tool_names: &[String]) -> bool {
        self.stages.contains(&stage)
            && (stage != Stage::Tool
                || self
                    .tools
                    .as_ref()
                    .is_none_or(|tools| tools.match_any(tool_names)))
    }
}

impl Check {
    fn read(guardrail: &Item<'_>, fields: &mut Fields<'_>, names: &Names<'_>) -> Option<Self> {
        let (truncate, replacement) = (fields.flag("truncate"), fields.read("replace", Item::text));
        let pattern = |item: Item<'_>| {
            let invalid = |error: regex::Error| {
                let cause = error
                    .to_string()
                    .lines()
                    .last()
                    .unwrap_or_default()
                    .trim_start_matches("error: ")
                    .to_owned();
                item.reject(
                    format!("not a valid regular expression: {cause}"),
                    "put it in single quotes; look-around is not supported",
                );
            };
            Some(Self::Pattern {
                regex: Regex::new(item.str()?).map_err(invalid).ok()?,
                replacement,
            })
        };
        let written = [
            fields.get("max_length").map(|item| {
                Some(Self::Length {
                    max_chars: item.count()? as usize,
                    truncate,
                })
            }),
            fields.get("regex").map(pattern),
            fields.get("block_when").map(|item| {
                Expression::read(&item, &["text", "tool", "args", "agent"], &[])
                    .map(Self::BlockWhen)
            }),
            fields
                .get("extension")
                .map(|item| Function::read(&item, names).map(Self::Extension)),
        ];
        guardrail.exactly_one(
            written,
            "`max_length`, `regex`, `block_when` and `extension`",
        )
    }
}
