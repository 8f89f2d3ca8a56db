//! Shapes from a table of separated values.

use std::collections::BTreeMap;

use csv_core::ReadFieldResult;

use super::{Cell, Problem, Rows};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header must be among this many first lines.
const MAX_TITLE_LINES: usize = 100;
/// As many as a spreadsheet has columns.
const MAX_FILLED_CELLS: usize = 1 << 14;

/// A row that is not blank.
struct Record {
    /// The line that it starts on.
    line: usize,
    /// By column. Empty cells take no memory, however many there are.
    cells: BTreeMap<usize, String>,
}

struct Records<'a> {
    reader: csv_core::Reader,
    rest: &'a [u8],
    first_line: usize,
}

impl<'a> Records<'a> {
    fn new(text: &'a str, first_line: usize, separator: u8) -> Self {
        Self {
            reader: csv_core::ReaderBuilder::new().delimiter(separator).build(),
            rest: text.as_bytes(),
            first_line,
        }
    }

    /// The next cell, and whether it ends its record.
    fn cell(&mut self) -> Option<(String, bool)> {
        let mut bytes = Vec::new();
        let mut piece = [0; 64];
        loop {
            let (result, read, written) = self.reader.read_field(self.rest, &mut piece);
            self.rest = &self.rest[read..];
            bytes.extend_from_slice(&piece[..written]);
            match result {
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                ReadFieldResult::End => return None,
                ReadFieldResult::Field { record_end } => {
                    let text = String::from_utf8_lossy(&bytes);
                    return Some((text.trim().trim_matches('"').trim().into(), record_end));
                }
            }
        }
    }
}

impl Iterator for Records<'_> {
    type Item = Result<Record, Problem>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let blank_lines = self.rest.iter().take_while(|&&byte| byte == b'\n').count();
            let line = self.first_line + self.reader.line() as usize - 1 + blank_lines;
            let mut cells = BTreeMap::new();
            for column in 0.. {
                let (cell, is_last) = self.cell()?;
                if !cell.is_empty() {
                    cells.insert(column, cell);
                }
                if cells.len() > MAX_FILLED_CELLS {
                    return Some(Err((
                        line,
                        format!("a row may have {MAX_FILLED_CELLS} values"),
                    )));
                } else if is_last {
                    break;
                }
            }
            if !cells.is_empty() {
                return Some(Ok(Record { line, cells }));
            }
        }
    }
}

impl Record {
    /// A spreadsheet's error, such as `#REF!`, is a bad value and no comment.
    fn is_comment(&self) -> bool {
        let rest = self.cells.get(&0).and_then(|first| first.strip_prefix('#'));
        rest.is_some_and(|rest| {
            rest.starts_with(|c: char| c == ' ' || c.is_ascii_digit()) || rest.starts_with("TYPE ")
        })
    }
}

struct Header {
    line: usize,
    /// Where in the text it starts.
    offset: usize,
    separator: u8,
    known_keys: usize,
}

/// The first line with the most known keys, under the separator that gives it the most.
fn find_header(text: &str, rows: &Rows<'_>) -> Option<Header> {
    let mut best = None::<Header>;
    let lines = (1..)
        .zip(text.split('\n'))
        .filter(|(_, line)| !line.trim().is_empty());
    for (number, line) in lines.take(MAX_TITLE_LINES) {
        for separator in SEPARATORS {
            let record = Records::new(line, number, separator)
                .next()
                .and_then(Result::ok);
            let names = record.iter().flat_map(|record| record.cells.values());
            let known_keys = names.filter(|name| rows.is_known(name)).count();
            if best
                .as_ref()
                .is_none_or(|best| known_keys > best.known_keys)
            {
                best = Some(Header {
                    line: number,
                    offset: line.as_ptr() as usize - text.as_ptr() as usize,
                    separator,
                    known_keys,
                });
            }
        }
    }
    best
}

pub fn read(text: &str, rows: &mut Rows<'_>) -> Result<(), Problem> {
    let Some(header) = find_header(text, rows) else {
        return Ok(());
    };
    if header.known_keys == 0 {
        return Err((
            header.line,
            "no line names the columns, as in `M,N,K`".into(),
        ));
    }
    let (title, table) = text.split_at(header.offset);
    for record in Records::new(title, 1, header.separator) {
        let Record { line, cells } = record?;
        let numbers = cells.values().filter(|cell| cell.parse::<f64>().is_ok());
        if numbers.count() >= header.known_keys.max(2) {
            let cause = format!(
                "these values come before the header, which is on line {}",
                header.line
            );
            return Err((line, cause));
        }
    }

    let mut records = Records::new(table, header.line, header.separator);
    let Some(Record { cells: names, .. }) = records.next().transpose()? else {
        return Ok(());
    };
    // Columns without a name before the first that has one hold the index.
    let first_named = names.keys().next().copied().unwrap_or(0);
    for record in records {
        let record = record?;
        if record.cells == names || record.is_comment() {
            continue;
        }
        let named = |(column, cell): (usize, String)| match names.get(&column) {
            None if column < first_named => Ok(("index", Cell::Text(cell))),
            Some(name) => Ok((name.as_str(), Cell::Text(cell))),
            None => Err(format!(
                "the value {cell:.40} in column {} has no name in the header",
                column + 1
            )),
        };
        rows.push(record.line, record.cells.into_iter().map(named))?;
    }
    Ok(())
}
