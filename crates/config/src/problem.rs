//! What is wrong with a configuration, and how to put it right.

use std::fmt;

/// One mistake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The file, or the name of a registered agent.
    pub file: String,
    /// The line, from 1.
    pub line: Option<u64>,
    /// What is wrong.
    pub cause: String,
    /// What to do about it.
    pub fix: String,
}

impl Problem {
    pub(crate) fn new(
        file: String,
        line: Option<u64>,
        cause: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            file,
            line,
            cause: cause.into(),
            fix: fix.into(),
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(
            out,
            "CONFIG_INVALID {}{line}: {}\n  fix: {}",
            self.file, self.cause, self.fix
        )
    }
}

/// Every mistake that was found, in the order of the file.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Problems(pub Vec<Problem>);

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

/// Suggests the candidate nearest to a name that was not found, or else lists the candidates.
pub(crate) fn suggest<'a>(
    wrong: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<String> {
    let candidates: Vec<_> = candidates.into_iter().collect();
    let (distance, nearest) = candidates
        .iter()
        .map(|name| (strsim::damerau_levenshtein(wrong, name), *name))
        .min()?;
    Some(if distance <= (wrong.len() / 3).max(2) {
        format!("did you mean `{nearest}`?")
    } else {
        format!(
            "use one of `{}` (the nearest is `{nearest}`)",
            candidates.join("`, `")
        )
    })
}
