//! `--shapes`: rows of named values, from the command line or from a file as people save it.

mod csv;
mod json;
mod names;
mod row;
mod rows;
mod sweep;
mod values;

use std::path::Path;

pub use json::{cells_of_object, without_position};
pub use row::Row;
use rows::Rows;
use tokenspeed_kernel::OpTable;
pub use values::{Cell, find_key};

use super::Input;
use crate::{Error, Result, terminal};

const MAX_MIB: u64 = 64;
const MAX_SHAPES: usize = 100_000;
const MAX_NOTED_COLUMNS: usize = 40;

/// A line number, and what is wrong there.
type Problem = (usize, String);

/// What of one `--shapes` was not taken as it was written.
#[derive(Default)]
pub struct Notes {
    file: Option<String>,
    ignored_columns: Vec<String>,
    line_of_totals: Option<usize>,
    has_amd_fp8: bool,
}

impl Notes {
    pub fn ignore(&mut self, column: &str) {
        let is_new = !self.ignored_columns.iter().any(|known| known == column);
        if is_new && self.ignored_columns.len() < MAX_NOTED_COLUMNS {
            self.ignored_columns.push(column.into());
        }
    }

    pub fn print(&self) {
        let name = self.file.as_deref().unwrap_or("--shapes");
        if !self.ignored_columns.is_empty() {
            let columns = self
                .ignored_columns
                .iter()
                .map(|name| format!("{name:.40}"));
            let columns = Vec::from_iter(columns).join(", ");
            terminal::remark("note", format!("{name}: ignored the columns {columns}"));
        }
        if let Some(line) = self.line_of_totals {
            terminal::remark("note", format!("{name}:{line}: ignored a row of totals"));
        }
        if self.has_amd_fp8 {
            terminal::remark(
                "note",
                format!("{name}: float8_e4m3fnuz is taken as fp8, which is float8_e4m3fn"),
            );
        }
    }
}

/// `ops` tell a header from a title, and a key from any other column.
pub fn read(argument: &str, ops: &[&OpTable]) -> Result<(Vec<Row>, Notes)> {
    let looks_inline = argument.trim_start().starts_with(['{', '['])
        || (argument.contains('=') && !argument.contains('/'));
    let file = (!looks_inline || Path::new(argument).exists()).then_some(argument);
    let text = file.map_or(Ok(argument.to_owned()), read_file)?;
    let text = text
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{feff}', "");

    let mut rows = Rows::new(file, ops);
    let first_key = text.trim_start().split_once('=').map(|(key, _)| key.trim());
    let first_key = first_key.filter(|key| !key.contains(['\n', ',']));
    let after_bracket = text.trim_start().strip_prefix(['{', '[']);
    // A title may start with a bracket too.
    let is_json =
        after_bracket.is_some_and(|rest| file.is_none() || !rest.starts_with(char::is_alphabetic));
    let outcome = match first_key {
        _ if is_json => json::read(&text, &mut rows),
        Some(key) if file.is_none() || rows.is_known(key) => pairs(&text, &mut rows),
        _ => csv::read(&text, &mut rows),
    };
    outcome.map_err(|(line, cause)| Error::usage(format!("{}: {cause}", rows.origin(line))))?;
    match rows.finish() {
        (rows, _) if rows.is_empty() => Err(Error::usage(format!(
            "{}: there are no shapes in it",
            file.unwrap_or("--shapes")
        ))),
        list => Ok(list),
    }
}

fn read_file(path: &str) -> Result<String> {
    let input = Input::open_within(path.as_ref(), |_| Ok(MAX_MIB))
        .map_err(|error| Error::usage(format!("--shapes: {error}")))?;
    let bytes = input.bytes(MAX_MIB)?;
    if bytes.starts_with(b"PK\x03\x04") || bytes.contains(&0) {
        return Err(input.error("this is not text; save a workbook as CSV"));
    }
    // Keys and values are ASCII, so the code page of a title does not matter.
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// `M=16,N=4096`, with `;` or a new line between shapes.
fn pairs(text: &str, rows: &mut Rows<'_>) -> Result<(), Problem> {
    for (line, shapes) in (1..).zip(text.lines()) {
        for shape in shapes.split(';').filter(|shape| !shape.trim().is_empty()) {
            let mut is_in_list = false;
            let pairs = shape.split(|c| {
                is_in_list = c == '[' || (is_in_list && c != ']');
                c == ',' && !is_in_list
            });
            let pairs = pairs.map(str::trim).filter(|pair| !pair.is_empty());
            let cells = pairs.map(|pair| match pair.split_once('=') {
                Some((key, value)) => Ok((key.trim(), Cell::Text(value.trim().into()))),
                None => Err(format!(
                    "expected KEY=VALUE, not {:?}",
                    format!("{pair:.40}")
                )),
            });
            rows.push(line, cells)?;
        }
    }
    Ok(())
}
