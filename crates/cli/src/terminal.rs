//! Writing to a terminal that text from models and tools must not be able to drive.

use std::io::{self, IsTerminal, Write};

/// Text without the characters that move the cursor, change modes or reorder a line.
pub fn printable(text: &str) -> String {
    let harmful = |character: char| {
        (character.is_control() && character != '\n' && character != '\t')
            || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.replace("\r\n", "\n").replace(harmful, "\u{fffd}")
}

/// The start of a text on one line.
pub fn one_line(text: &str, width: usize) -> String {
    let start = printable(&text[..text.floor_char_boundary(8 * width)]);
    console::truncate_str(&start.split_whitespace().collect::<Vec<_>>().join(" "), width, "…").into_owned()
}

/// Writes a result to stdout: exactly as it is into a pipe, and made harmless on a terminal.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let shown = if stdout.is_terminal() { &printable(text) } else { text };
    match writeln!(stdout, "{shown}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Writes a line to stderr. Nobody may be reading it, and that is no reason to stop.
pub fn note(line: &str) {
    writeln!(io::stderr(), "{line}").ok();
}
