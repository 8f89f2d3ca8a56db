//! Writing to the terminal, or to whatever stands in for it.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use crate::{Error, Result, stdio};

const ERASE_LINE: &str = "\r\x1b[K";

/// The columns that stdout has: `COLUMNS`, or else the terminal's. `None` for a file or a pipe.
pub fn width() -> Option<usize> {
    let stated = std::env::var("COLUMNS").ok();
    let stated = stated.and_then(|columns| columns.trim().parse().ok());
    stated
        .filter(|&columns| columns > 0)
        .or_else(stdio::stdout_width)
}

/// Escapes what would move the cursor, reorder the text or start an escape sequence.
pub fn plain(text: &str) -> String {
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| {
            if is_active(c) {
                c.escape_default().to_string()
            } else {
                c.into()
            }
        })
        .collect()
}

fn plain_lines(text: impl Display) -> String {
    text.to_string()
        .lines()
        .map(|line| plain(line) + "\n")
        .collect()
}

/// Prints whole lines of text that may hold names from a file.
pub fn print(text: impl Display) -> Result<()> {
    print_exactly(&plain_lines(text))
}

/// A reader that has gone away is no error: the run's files are still wanted.
pub fn print_exactly(text: &str) -> Result<()> {
    progress("");
    match stdio::write_stdout(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failure(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints `label: message` on stderr.
pub fn remark(label: &str, message: impl Display) {
    progress("");
    let _ = io::stderr().write_all(plain_lines(format_args!("{label}: {message}")).as_bytes());
}

/// Replaces the line of progress, if stderr is a terminal.
pub fn progress(text: &str) {
    if io::stderr().is_terminal() {
        // A line that wraps could not be erased.
        let _ = write!(io::stderr(), "{ERASE_LINE}{:.78}", plain(text));
    }
}
