//! Writing to a terminal that text from models and tools must not be able to drive.

use std::io::{self, Write};

/// Whether a character can move the cursor, change a mode or reorder a line.
fn is_harmful(character: char) -> bool {
    (character.is_control() && character != '\n' && character != '\t')
        || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    text.replace("\r\n", "\n").replace(is_harmful, "\u{fffd}")
}

/// The start of a text on one line.
pub fn one_line(text: &str, width: usize) -> String {
    let start = printable(&text[..text.floor_char_boundary(8 * width)]);
    console::truncate_str(
        &start.split_whitespace().collect::<Vec<_>>().join(" "),
        width,
        "…",
    )
    .into_owned()
}

/// Writes a result to stdout. It is made harmless in a pipe too, which often ends at a terminal;
/// JSON keeps it exact.
pub fn print(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(text))
}

pub fn print_json(message: &impl prost::Name) -> io::Result<()> {
    print_value(&retinue_proto::json::to_value(message))
}

/// JSON leaves some harmful characters as they are. Escaped, they are harmless and still mean the
/// same.
pub fn print_value(value: &serde_json::Value) -> io::Result<()> {
    let mut line = String::new();
    for character in value.to_string().chars() {
        if is_harmful(character) {
            line += &format!("\\u{:04x}", u32::from(character))
        } else {
            line.push(character)
        }
    }
    print(&line)
}

/// Writes a line to stderr. Nobody may be reading it, and that is no reason to stop.
pub fn note(line: &str) {
    writeln!(io::stderr(), "{line}").ok();
}
