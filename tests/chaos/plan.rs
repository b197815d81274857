//! The work of a run, and the one answer that is right for it.
//!
//! A conversation is named by its path, such as `r7.0.2`, and told its job. All that it does
//! follows from those two.

use retinue_proto::ids;

/// What a lead may be told to do.
pub const JOBS: [&str; 6] = ["fan", "nest", "background", "handoff", "resume", "pay"];

/// What a conversation does at one step, before it answers with all the results that it got.
pub enum Move {
    Tools(Vec<&'static str>),
    /// Children by their number and job.
    Tasks(Vec<(u32, &'static str)>),
    Background(Vec<(u32, &'static str)>),
    AwaitBackground(Vec<(u32, &'static str)>),
    /// Gives the first task a second turn.
    Resume(u32, &'static str),
    HandOff,
}

pub fn moves(job: &str) -> Vec<Move> {
    let background = || vec![(0, "work"), (1, "pay"), (2, "say"), (3, "say")];
    match job {
        "say" => vec![],
        "work" => vec![Move::Tools(vec!["read", "write"])],
        "pay" => vec![Move::Tools(vec!["pay", "read"])],
        "fan" => vec![Move::Tasks(vec![
            (0, "work"),
            (1, "say"),
            (2, "pay"),
            (3, "say"),
        ])],
        "pair" => vec![Move::Tasks(vec![(0, "work"), (1, "pay")])],
        "nest" => vec![Move::Tasks(vec![(0, "pair"), (1, "say")])],
        "background" => {
            vec![
                Move::Background(background()),
                Move::Tools(vec!["write"]),
                Move::AwaitBackground(background()),
            ]
        }
        "handoff" => vec![
            Move::Tools(vec!["write"]),
            Move::HandOff,
            Move::Tools(vec!["pay"]),
        ],
        "resume" => vec![Move::Tasks(vec![(0, "say")]), Move::Resume(1, "work")],
        unknown => panic!("no job {unknown}"),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Approve,
    Edit,
    Reject,
}

/// What the reviewer says to the `pay` call of a conversation.
pub fn verdict(path: &str) -> Verdict {
    [Verdict::Approve, Verdict::Edit, Verdict::Reject][(ids::digest(0, [path]) % 3) as usize]
}

pub fn amount(verdict: Verdict) -> u64 {
    if verdict == Verdict::Edit { 5 } else { 100 }
}

pub fn answer(path: &str, results: &[String]) -> String {
    format!("{path}({})", results.join(","))
}

/// What must come of a conversation, with those below it.
#[derive(Default)]
pub struct Expected {
    pub answer: String,
    pub model_calls: usize,
    /// The tools that must have run, each with the path that called it.
    pub effects: Vec<(&'static str, String)>,
}

pub fn expect(path: &str, job: &str) -> Expected {
    let moves = moves(job);
    let mut results = Vec::new();
    let mut expected = Expected {
        model_calls: moves.len() + 1,
        ..Expected::default()
    };
    for next in moves {
        let children = match next {
            Move::Tasks(children) | Move::AwaitBackground(children) => children,
            Move::Resume(number, job) => vec![(number, job)],
            Move::Background(_) | Move::HandOff => continue,
            Move::Tools(tools) => {
                for tool in tools {
                    let runs = tool != "pay" || verdict(path) != Verdict::Reject;
                    results.push(if runs {
                        format!("{tool}@{path}")
                    } else {
                        "TOOL_REJECTED".to_owned()
                    });
                    expected
                        .effects
                        .extend(runs.then(|| (tool, path.to_owned())));
                }
                continue;
            }
        };
        for (number, job) in children {
            let child = expect(&format!("{path}.{number}"), job);
            results.push(child.answer);
            expected.model_calls += child.model_calls;
            expected.effects.extend(child.effects);
        }
    }
    Expected {
        answer: answer(path, &results),
        ..expected
    }
}
