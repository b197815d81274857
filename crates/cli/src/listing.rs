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
        note(&format!(
            "There are more than these {}; raise --limit to see them.",
            items.len()
        ));
    }
    if json {
        return items.iter().try_for_each(terminal::print_json);
    }
    if items.is_empty() {
        note("There are none.");
        return Ok(());
    }
    let rows = items
        .iter()
        .map(|item| cells(item).map(|cell| one_line(&cell, CELL_WIDTH)));
    let rows: Vec<_> = [headings.map(str::to_owned)]
        .into_iter()
        .chain(rows)
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| measure_text_width(&row[column]))
            .max()
            .unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let padded: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| pad_str(cell, width, Alignment::Left, None))
            .collect();
        terminal::print(padded.join("  ").trim_end())
    })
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
