//! Printing what the API holds: as tables and fields for people, or as a line of JSON for each
//! item.

use std::{io, time::Duration};

use console::{Alignment, measure_text_width, pad_str};
use retinue_mesh::Listed;
use retinue_proto::time;

use crate::terminal::{self, note, one_line, printable};

const CELL_WIDTH: usize = 140;

pub fn table<T: prost::Name, const N: usize>(
    Listed { items, more }: Listed<T>,
    json: bool,
    headings: [&str; N],
    cells: impl Fn(&T) -> [String; N],
) -> io::Result<()> {
    if more {
        note_more(items.len());
    }
    if json {
        return items.iter().try_for_each(terminal::print_json);
    }
    if items.is_empty() {
        note("There are none.");
        return Ok(());
    }
    let mut lines = vec![headings.map(str::to_owned).to_vec()];
    lines.extend(items.iter().map(|item| cells(item).to_vec()));
    columns(&lines)
}

pub fn note_more(shown: usize) {
    note(&format!(
        "There are more than these {shown}; raise --limit to see them."
    ));
}

/// Prints lines that have the same number of cells, with the cells lined up.
pub fn columns(lines: &[Vec<String>]) -> io::Result<()> {
    let shorten = |line: &Vec<String>| line.iter().map(|cell| one_line(cell, CELL_WIDTH)).collect();
    let lines: Vec<Vec<String>> = lines.iter().map(shorten).collect();
    let mut widths = vec![0; lines.first().map_or(0, Vec::len)];
    for line in &lines {
        for (width, cell) in widths.iter_mut().zip(line) {
            *width = measure_text_width(cell).max(*width);
        }
    }
    for line in &lines {
        let padded: Vec<_> = line
            .iter()
            .zip(&widths)
            .map(|(cell, width)| pad_str(cell, *width, Alignment::Left, None))
            .collect();
        terminal::print(padded.join("  ").trim_end())?;
    }
    Ok(())
}

/// Empty values are left out. A value's further lines are indented, so that none can pass for a
/// field.
pub fn fields<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> io::Result<()> {
    let mut shown = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    shown.try_for_each(|(name, value)| {
        terminal::print(&format!(
            "{name:<10}{}",
            printable(&value).replace('\n', "\n          ")
        ))
    })
}

/// `RUN_STATE_PAUSED` as `paused`.
pub fn word(constant: &str) -> String {
    constant
        .rsplit('_')
        .next()
        .unwrap_or_default()
        .to_lowercase()
}

/// How long ago, in its largest unit.
pub fn age(at: Option<time::Timestamp>) -> String {
    let seconds = at.map(|at| ((time::now() - time::millis(at)) / 1000).max(0) as u64);
    let span =
        seconds.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)).to_string());
    span.map(|span| format!("{} ago", span.split(' ').next().unwrap_or_default()))
        .unwrap_or_default()
}
