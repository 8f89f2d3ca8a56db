//! Shapes from a table of separated values.

use super::{Cell, Problem, Rows};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header must be among this many first lines.
const MAX_TITLE_LINES: usize = 100;

type Line = (usize, Vec<String>);

/// The records that are not blank, each with the line that it starts on.
fn records(text: &str, separator: u8) -> impl Iterator<Item = Line> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let line = move |record: csv::StringRecord| {
        // A record's position is where the previous one ended, before any blank lines.
        let (line, byte) = record.position().map_or((1, 0), |position| {
            (position.line() as usize, position.byte() as usize)
        });
        let blank_lines = text.as_bytes()[byte..]
            .iter()
            .take_while(|&&byte| byte == b'\n')
            .count();
        (
            line + blank_lines,
            record
                .iter()
                .map(|cell| cell.trim().trim_matches('"').trim().to_owned())
                .collect::<Vec<_>>(),
        )
    };
    reader
        .into_records()
        .flatten()
        .map(line)
        .filter(|(_, cells)| cells.iter().any(|cell| !cell.is_empty()))
}

/// A spreadsheet's error, such as `#REF!`, is a bad value and no comment.
fn is_comment(first_cell: &str) -> bool {
    first_cell.strip_prefix('#').is_some_and(|rest| {
        rest.starts_with(|c: char| c == ' ' || c.is_ascii_digit()) || rest.starts_with("TYPE ")
    })
}

/// The header is the first line with the most known keys, under the separator that gives it the most.
pub fn rows(text: &str, is_known: &dyn Fn(&str) -> bool) -> Result<Rows, Problem> {
    let starts = (1..).zip(text.split_inclusive('\n').scan(0, |at, line| {
        Some((std::mem::replace(at, *at + line.len()), line))
    }));
    let starts: Vec<_> = starts
        .filter(|(_, (_, line))| !line.trim().is_empty())
        .take(MAX_TITLE_LINES)
        .collect();
    let known_in = |line, separator| {
        records(line, separator).next().map_or(0, |(_, cells)| {
            cells.iter().filter(|cell| is_known(cell)).count()
        })
    };
    let candidates = starts.iter().flat_map(|&(number, (at, line))| {
        SEPARATORS.map(|separator| (known_in(line, separator), number, at, separator))
    });
    let Some((known, header_line, at, separator)) =
        candidates.min_by_key(|&(known, ..)| std::cmp::Reverse(known))
    else {
        return Ok(Rows::new());
    };
    if known == 0 {
        return Err((
            header_line,
            "no line names the columns, as in `M,N,K`".into(),
        ));
    }
    let is_data = |(_, cells): &Line| {
        cells
            .iter()
            .filter(|cell| cell.parse::<f64>().is_ok())
            .count()
            >= known.max(2)
    };
    if let Some((line, _)) = records(&text[..at], separator).find(is_data) {
        return Err((
            line,
            format!("these values come before the header, which is on line {header_line}"),
        ));
    }

    let mut lines =
        records(&text[at..], separator).map(|(line, cells)| (line + header_line - 1, cells));
    let header = lines.next().map(|(_, cells)| cells).unwrap_or_default();
    let index_columns = header.iter().take_while(|name| name.is_empty()).count();
    let row = |(line, cells): Line| {
        let mut row = Vec::new();
        for (column, cell) in cells
            .into_iter()
            .enumerate()
            .skip(index_columns)
            .filter(|(_, cell)| !cell.is_empty())
        {
            let name = header.get(column).filter(|name| !name.is_empty());
            let name = name.ok_or_else(|| {
                (
                    line,
                    format!(
                        "the value {cell:.40} in column {} has no name in the header",
                        column + 1
                    ),
                )
            })?;
            row.push((name.clone(), Cell::Text(cell)));
        }
        Ok((line, row))
    };
    let rows = lines
        .filter(|(_, cells)| *cells != header && !is_comment(&cells[0]))
        .map(row);
    rows.filter(|row| {
        !row.as_ref()
            .is_ok_and(|(_, cells)| cells.iter().all(|(name, _)| super::is_index(name)))
    })
    .collect()
}
