//! `--shapes`: rows of named values, from the command line or from a file as people save it.

mod csv;
mod json;
mod values;

use std::path::Path;

pub use json::{cells_of_object, without_position};
use tokenspeed_kernel::{DType, KeyKind, OpTable, Shape};
pub use values::{Cell, find_key};

use super::Input;
use crate::{Error, Result};

const MAX_MIB: u64 = 64;
const MAX_SHAPES: usize = 100_000;

/// A line number, and what is wrong there.
type Problem = (usize, String);

/// One shape as it was written.
pub struct Row {
    /// `file:line`, or the flag.
    pub origin: String,
    cells: Vec<(String, Cell)>,
}

/// `ops` tell a header from a title.
pub fn read(argument: &str, ops: &[&OpTable]) -> Result<Vec<Row>> {
    let is_inline = argument.trim_start().starts_with(['{', '['])
        || (argument.contains('=') && !argument.contains('/'));
    let (name, text) = if is_inline && !Path::new(argument).exists() {
        (None, argument.to_owned())
    } else {
        let bytes = Input::open(argument.as_ref())
            .map_err(|error| Error::usage(format!("--shapes: {error}")))?
            .bytes(MAX_MIB)?;
        if bytes.starts_with(b"PK\x03\x04") || bytes.contains(&0) {
            return Err(Error::in_file(
                argument.as_ref(),
                "this is not text; save a workbook as CSV",
            ));
        }
        // Keys and values are ASCII, so the code page of a title does not matter.
        (Some(argument), String::from_utf8_lossy(&bytes).into())
    };
    let origin = |line: usize| name.map_or("--shapes".into(), |name| format!("{name}:{line}"));
    let text = text
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{feff}', "");
    let is_known =
        |name: &str| is_setting(name) || ops.iter().any(|op| find_key(op, name).is_some());
    let first_key = text
        .trim_start()
        .split_once('=')
        .map(|(key, _)| key.trim())
        .filter(|key| !key.contains(['\n', ',']));
    let is_json = text
        .trim_start()
        .strip_prefix(['{', '['])
        .is_some_and(|rest| name.is_none() || !rest.starts_with(char::is_alphabetic));
    let rows = match first_key {
        _ if is_json => json::rows(&text),
        Some(key) if name.is_none() || is_known(key) => pairs(&text),
        _ => csv::rows(&text, &is_known),
    };
    match rows.map_err(|(line, cause)| Error::usage(format!("{}: {cause}", origin(line))))? {
        rows if rows.is_empty() => Err(Error::usage(format!(
            "{}: there are no shapes in it",
            name.unwrap_or("--shapes")
        ))),
        rows if rows.len() > MAX_SHAPES => Err(Error::usage(format!(
            "{}: more than the limit of {MAX_SHAPES} shapes",
            origin(rows[MAX_SHAPES].0)
        ))),
        rows => Ok(rows
            .into_iter()
            .map(|(line, cells)| Row {
                origin: origin(line),
                cells,
            })
            .collect()),
    }
}

type Rows = Vec<(usize, Vec<(String, Cell)>)>;

/// `M=16,N=4096`, with `;` or a new line between shapes.
fn pairs(text: &str) -> Result<Rows, Problem> {
    let shapes = (1..)
        .zip(text.lines())
        .flat_map(|(line, text)| text.split(';').map(move |shape| (line, shape)));
    let row = |(line, shape): (usize, &str)| {
        let pair = |pair: &str| match pair.split_once('=') {
            Some((key, value)) => Ok((key.trim().to_owned(), Cell::Text(value.trim().into()))),
            None => Err((line, format!("expected KEY=VALUE, not {:?}", pair.trim()))),
        };
        Ok((
            line,
            shape
                .split(',')
                .filter(|pair| !pair.trim().is_empty())
                .map(pair)
                .collect::<Result<_, _>>()?,
        ))
    };
    shapes
        .filter(|(_, shape)| !shape.trim().is_empty())
        .map(row)
        .collect()
}

/// Columns that are no part of the shape.
fn is_setting(name: &str) -> bool {
    ["dtype", "op"]
        .iter()
        .any(|setting| setting.eq_ignore_ascii_case(name))
}

/// The row numbers that pandas and spreadsheets add.
fn is_index(name: &str) -> bool {
    let name = name.to_lowercase();
    ["index", "level_0", "#"].contains(&name.as_str()) || name.starts_with("unnamed: ")
}

impl Row {
    fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::usage(format!("{}: {cause}", self.origin))
    }

    fn setting(&self, setting: &str) -> Result<Option<String>> {
        let mut given = self
            .cells
            .iter()
            .filter(|(name, cell)| name.eq_ignore_ascii_case(setting) && *cell != Cell::Empty);
        match (given.next(), given.next()) {
            (_, Some(_)) => Err(self.error(format_args!("{setting} is given twice"))),
            (first, _) => Ok(first.map(|(_, cell)| cell.to_string())),
        }
    }

    /// The row's own dtype, if it has one.
    pub fn dtype(&self) -> Result<Option<DType>> {
        self.setting("dtype")?
            .map(|dtype| dtype.parse().map_err(|error| self.error(error)))
            .transpose()
    }

    /// The row's own `family.mode`, if it has one.
    pub fn op(&self) -> Result<Option<String>> {
        self.setting("op")
    }

    /// How many of its names are keys of `op`.
    pub fn likeness(&self, op: &OpTable) -> usize {
        self.cells
            .iter()
            .filter(|(name, _)| find_key(op, name).is_some())
            .count()
    }

    /// Whether it names options of `op` and no size, as `strided=true` does.
    pub fn has_only_options(&self, op: &OpTable) -> bool {
        let keys = self.cells.iter().filter_map(|(name, _)| find_key(op, name));
        let kinds = Vec::from_iter(keys.map(|(key, _)| key.kind));
        !kinds.is_empty() && !kinds.contains(&KeyKind::Size)
    }

    /// The row under the op's own names. Whether a size is missing is left to the op.
    pub fn shape(&self, op: &OpTable) -> Result<Shape> {
        let mut shape = Shape::new();
        for (name, cell) in self
            .cells
            .iter()
            .filter(|(name, cell)| !is_setting(name) && *cell != Cell::Empty)
        {
            match find_key(op, name) {
                Some((key, _)) if shape.get(key.name).is_some() => {
                    return Err(self.error(format_args!("{} is given twice", key.name)));
                }
                Some((key, _)) => shape.set(
                    key.name,
                    cell.value_of(key).map_err(|cause| self.error(cause))?,
                ),
                None if is_index(name) => {}
                None => {
                    let keys: Vec<_> = op.keys().iter().map(|key| key.name).collect();
                    return Err(self.error(format_args!(
                        "unknown key {name:?}; {} has {}",
                        op.name(),
                        keys.join(", ")
                    )));
                }
            }
        }
        Ok(shape)
    }
}
