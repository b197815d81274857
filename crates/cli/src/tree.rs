//! The live tree of a run: redrawn in place on a terminal, a line for each change in a pipe.

use std::collections::HashMap;

use console::{Term, style};
use indexmap::IndexMap;
use retinue_proto::api::{Event, FinishReason, Subagent, Usage, event::Kind};

use crate::terminal::{self, one_line};

const SPINNER: [&str; 10] = ["⠋", "⠙", "⠹", "⠸", "⠼", "⠴", "⠦", "⠧", "⠇", "⠏"];
const SPEECH_BYTES: usize = 70;
const DETAIL_WIDTH: usize = 100;

/// The key of the lead's node; every other node's is the id of its call.
const ROOT: &str = "";

pub struct Tree {
    term: Term,
    live: bool,
    nodes: IndexMap<String, Node>,
    children: HashMap<String, Vec<String>>,
    drawn_lines: usize,
    frame: usize,
}

#[derive(Default)]
struct Node {
    label: String,
    detail: String,
    /// The end of what its model is saying.
    speech: String,
    state: State,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Working,
    Waiting,
    Done,
    Failed,
}

impl Tree {
    pub fn new() -> Self {
        let term = Term::buffered_stderr();
        let live = term.is_term() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        Self {
            term,
            live,
            nodes: IndexMap::new(),
            children: HashMap::new(),
            drawn_lines: 0,
            frame: 0,
        }
    }

    pub fn take(&mut self, event: &Event) {
        let Some(kind) = &event.kind else { return };
        let owner = event
            .subagent
            .as_ref()
            .map_or(ROOT, |place| &place.tool_call_id);
        self.update(owner, event.subagent.as_ref(), kind);
        if !self.live
            && let Some(line) = kind.describe()
        {
            let lead = self.nodes.get(ROOT).map_or("", |node| &node.label);
            let who = event.subagent.as_ref().map_or(lead.to_owned(), |place| {
                format!("{} {}", place.name, place.task_id)
            });
            let indent = "  ".repeat(
                event
                    .subagent
                    .as_ref()
                    .map_or(0, |place| place.depth as usize),
            );
            terminal::note(&format!("{indent}[{who}] {}", one_line(&line, 160)));
        }
    }

    fn update(&mut self, owner: &str, place: Option<&Subagent>, kind: &Kind) {
        match kind {
            Kind::RunStart(start) => self.node(ROOT).label.clone_from(&start.agent),
            Kind::StepStart(start) => {
                self.node(owner).label = start.agent.clone();
                self.node(owner).speech = String::new();
            }
            Kind::ProviderRetry(retry) => {
                self.node(owner).speech = format!("retrying: {}\n", retry.reason)
            }
            Kind::WaitStart(wait) => {
                self.node(owner).speech = format!("waits for {}\n", wait.describe())
            }
            Kind::WaitDone(_) => self.node(owner).speech.clear(),
            Kind::TextDelta(delta) => {
                let speech = &mut self.node(owner).speech;
                if delta.offset == 0 {
                    speech.clear();
                }
                speech.push_str(&delta.text);
                if speech.len() > SPEECH_BYTES {
                    let cut = speech.floor_char_boundary(speech.len() - SPEECH_BYTES / 2);
                    speech.replace_range(
                        ..speech[..cut]
                            .rfind(' ')
                            .filter(|space| *space > 3)
                            .unwrap_or(cut),
                        "…",
                    );
                }
            }
            Kind::ToolStart(start) => {
                self.node(owner).speech.clear();
                self.children
                    .entry(owner.to_owned())
                    .or_default()
                    .push(start.tool_call_id.clone());
                let node = self.node(&start.tool_call_id);
                node.label = one_line(&start.tool_name, 64);
                node.detail = one_line(&start.arguments_json, DETAIL_WIDTH);
            }
            Kind::TaskStart(_) => {
                let Some(Subagent {
                    name,
                    description,
                    parent,
                    ..
                }) = place.cloned()
                else {
                    return;
                };
                // A retry resumes background tasks whose calls were in another run.
                if !self.nodes.contains_key(owner) {
                    let above = parent.map_or(ROOT.to_owned(), |parent| parent.tool_call_id);
                    self.children
                        .entry(above)
                        .or_default()
                        .push(owner.to_owned());
                }
                *self.node(owner) = Node {
                    label: name,
                    detail: one_line(&description, DETAIL_WIDTH),
                    ..Node::default()
                };
            }
            Kind::ToolDone(done) if done.tool_name != "task" => {
                self.node(&done.tool_call_id).state = State::Done
            }
            Kind::ToolError(failed) => {
                let node = self.node(&failed.tool_call_id);
                node.state = State::Failed;
                node.detail = failed
                    .error
                    .as_ref()
                    .map(|error| one_line(&error.message, DETAIL_WIDTH))
                    .unwrap_or_default();
            }
            Kind::ApprovalRequested(approval) => {
                self.node(&approval.tool_call_id).state = State::Waiting
            }
            Kind::ApprovalDecided(approval) => {
                self.node(&approval.tool_call_id).state = State::Working
            }
            Kind::TaskDone(done) => self.end(owner, done.finish_reason()),
            Kind::RunDone(run) => {
                self.end(ROOT, run.finish_reason());
                self.node(ROOT).detail =
                    run.usage.as_ref().map(Usage::describe).unwrap_or_default();
            }
            _ => {}
        }
    }

    fn node(&mut self, key: &str) -> &mut Node {
        self.nodes.entry(key.to_owned()).or_default()
    }

    fn end(&mut self, key: &str, reason: FinishReason) {
        let node = self.node(key);
        node.state = if reason.answered() {
            State::Done
        } else {
            State::Failed
        };
        node.speech = if reason == FinishReason::Stop {
            String::new()
        } else {
            reason.word().to_owned()
        };
    }

    /// Redraws, in no more lines than the screen has, since only those can be taken back.
    pub fn draw(&mut self) {
        self.paint(usize::from(self.term.size().0).saturating_sub(2).max(2));
    }

    /// Draws the whole tree and leaves it on the screen.
    pub fn leave(&mut self) {
        self.paint(usize::MAX);
        self.drawn_lines = 0;
    }

    fn paint(&mut self, room: usize) {
        if !self.live {
            return;
        }
        self.frame += 1;
        let mut lines = Vec::new();
        self.render(ROOT, "", "", &mut lines);
        if lines.len() > room {
            let all = lines.len();
            lines.retain(|(state, _)| *state != State::Done);
            lines.truncate(room - 1);
            lines.push((State::Working, format!("… and {} more", all - lines.len())));
        }
        let width = usize::from(self.term.size().1).saturating_sub(1);
        self.term.clear_last_lines(self.drawn_lines).ok();
        for (_, line) in &lines {
            self.term
                .write_line(&console::truncate_str(line, width, "…"))
                .ok();
        }
        self.term.flush().ok();
        self.drawn_lines = lines.len();
    }

    fn render(&self, key: &str, branch: &str, stem: &str, lines: &mut Vec<(State, String)>) {
        let Some(node) = self.nodes.get(key) else {
            return;
        };
        let mark = match node.state {
            State::Working => style(SPINNER[self.frame % SPINNER.len()]).cyan(),
            State::Waiting => style("?").yellow(),
            State::Done => style("✓").green(),
            State::Failed => style("✗").red(),
        };
        let label = style(&node.label).bold();
        let rest = format!("{}  {}", node.detail, one_line(&node.speech, DETAIL_WIDTH));
        lines.push((
            node.state,
            format!(
                "{branch}{} {} {}",
                mark.for_stderr(),
                label.for_stderr(),
                style(rest.trim()).dim().for_stderr()
            ),
        ));
        let children = self.children.get(key).map_or(&[][..], Vec::as_slice);
        for (index, child) in children.iter().enumerate() {
            let (branch, below) = if index + 1 == children.len() {
                ("└─ ", "   ")
            } else {
                ("├─ ", "│  ")
            };
            self.render(
                child,
                &format!("{stem}{branch}"),
                &format!("{stem}{below}"),
                lines,
            );
        }
    }
}
