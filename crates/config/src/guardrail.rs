//! Checks on the text that goes into and comes out of an agent.

use regex::Regex;

use crate::{Expression, Function, fields::Fields, links::Names, policy::Patterns, reader::Item};

/// A check on text that passes through an agent.
#[derive(Debug)]
pub struct Guardrail {
    /// Where it applies.
    pub stages: Vec<Stage>,
    /// At the tool stage: which tools; `None` is all.
    tools: Option<Patterns>,
    /// What it does.
    pub check: Check,
    /// What a block says in place of the usual reason.
    pub message: Option<String>,
}

/// Where a guardrail applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// To what a model is told.
    Input,
    /// To what it says.
    Output,
    /// To a call's arguments and result.
    Tool,
}

/// What a guardrail does.
#[derive(Debug)]
pub enum Check {
    /// Longer text is cut, or else blocked.
    Length {
        /// The most characters that pass.
        max_chars: usize,
        /// Whether longer text is cut in place of being blocked.
        truncate: bool,
    },
    /// A match is replaced, or else blocked.
    Pattern {
        /// What to look for.
        regex: Regex,
        /// What a match becomes; `None` blocks the text.
        replacement: Option<String>,
    },
    /// Blocks when this is true.
    BlockWhen(Expression),
    /// Asks this function to pass, rewrite or block.
    Extension(Function),
}

impl Stage {
    /// As it is written in the configuration.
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
        let stages = fields
            .key("on", "The stage or stages that it checks")
            .require("[input, output, tool]", |item| {
                let named = item.one_or_more();
                if named.is_empty() {
                    item.reject_as_empty("on");
                }
                Some(named.iter().filter_map(stage).collect())
            });
        let tools = fields
            .key(
                "tools",
                "At the tool stage, the tools that it covers; all by default",
            )
            .get()
            .map(|item| crate::policy::read_tool_names(&item, names));
        let message = fields
            .key("message", "What a block says in place of the usual reason")
            .read(Item::text);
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
        let truncate = fields
            .key(
                "truncate",
                "With max_length: cuts the text and does not block",
            )
            .flag();
        let replacement = fields
            .key(
                "replace",
                "With regex: replaces a match and does not block; $1 is a group",
            )
            .read(Item::text);
        let max_length = fields
            .key("max_length", "Blocks text of more characters")
            .get();
        let regex = fields
            .key("regex", "Blocks a match; there is no look-around")
            .get();
        let about =
            "Blocks when this CEL expression over `text`, `tool`, `args` and `agent` is true";
        let block_when = fields.key("block_when", about).get();
        let extension = fields
            .key(
                "extension",
                "The function that passes, rewrites or blocks, as extension/name",
            )
            .get();
        let variables = ["text", "tool", "args", "agent"];
        let written = [
            max_length.map(|item| {
                Some(Self::Length {
                    max_chars: item.count()? as usize,
                    truncate,
                })
            }),
            regex.map(|item| {
                Some(Self::Pattern {
                    regex: read_regex(&item)?,
                    replacement,
                })
            }),
            block_when.map(|item| Expression::read(&item, &variables, &[]).map(Self::BlockWhen)),
            extension.map(|item| Function::read(&item, names).map(Self::Extension)),
        ];
        guardrail.exactly_one(["max_length", "regex", "block_when", "extension"], written)
    }
}

fn read_regex(item: &Item<'_>) -> Option<Regex> {
    let reject = |error: &regex::Error| {
        // The lines before the last draw the pattern.
        let error = error.to_string();
        let cause = error
            .lines()
            .last()
            .unwrap_or("")
            .trim_start_matches("error: ");
        item.reject(
            format!("not a valid regular expression: {cause}"),
            "put it in single quotes; look-around is not supported",
        );
    };
    Regex::new(item.str()?).inspect_err(reject).ok()
}
