//! Collecting the rows of any format: other columns are left out, and sweeps are spelled out.

use std::collections::HashMap;

use tokenspeed_kernel::OpTable;

use super::{
    Cell, MAX_SHAPES, Notes, Problem, Row, find_key,
    names::{is_index, is_near_miss, is_setting, is_total, keys_like},
    sweep,
};

/// Far more than any op has keys.
const MAX_VALUES_IN_A_ROW: usize = 256;
/// These take about 250 MiB.
const MAX_VALUES: usize = 20 * MAX_SHAPES;
const MAX_REMEMBERED_NAMES: usize = 1 << 14;

pub struct Rows<'a> {
    ops: &'a [&'a OpTable],
    rows: Vec<Row>,
    values: usize,
    notes: Notes,
    /// By column, whether it is a key or near one.
    is_kept: HashMap<String, bool>,
}

impl<'a> Rows<'a> {
    pub fn new(file: Option<&str>, ops: &'a [&'a OpTable]) -> Self {
        Self {
            ops,
            rows: Vec::new(),
            values: 0,
            notes: Notes {
                file: file.map(Into::into),
                ..Notes::default()
            },
            is_kept: HashMap::new(),
        }
    }

    pub fn finish(self) -> (Vec<Row>, Notes) {
        (self.rows, self.notes)
    }

    pub fn origin(&self, line: usize) -> String {
        let file = self.notes.file.as_ref();
        file.map_or("--shapes".into(), |file| format!("{file}:{line}"))
    }

    pub fn is_known(&self, name: &str) -> bool {
        is_setting(name) || self.ops.iter().any(|op| find_key(op, name).is_some())
    }

    /// What is typed on the command line is all meant as keys.
    fn keeps(&mut self, name: &str) -> bool {
        if let Some(&known) = self.is_kept.get(name) {
            return known;
        }
        let is_kept = self.notes.file.is_none()
            || self.is_known(name)
            || is_near_miss(name, "dtype")
            || self
                .ops
                .iter()
                .any(|op| keys_like(name, op).next().is_some());
        if self.is_kept.len() < MAX_REMEMBERED_NAMES {
            self.is_kept.insert(name.into(), is_kept);
        }
        is_kept
    }

    /// Adds the shapes of one row. A row that holds nothing but its number adds none, nor does one of sums.
    pub fn push<N: AsRef<str>>(
        &mut self,
        line: usize,
        cells: impl IntoIterator<Item = Result<(N, Cell), String>>,
    ) -> Result<(), Problem> {
        let at_line = |cause| (line, cause);
        let mut row = Row {
            origin: self.origin(line),
            cells: Vec::new(),
            is_from_file: self.notes.file.is_some(),
            has_other_columns: false,
        };
        let mut has_cells = false;
        let mut has_values = false;
        for cell in cells {
            let (name, mut cell) = cell.map_err(at_line)?;
            let name = name.as_ref();
            if !has_cells && is_total(&cell) {
                self.notes.line_of_totals = Some(line);
                return Ok(());
            }
            has_cells = true;
            if is_index(name) && !self.is_known(name) {
                continue;
            }
            has_values |= cell != Cell::Empty;
            if !self.keeps(name) {
                row.has_other_columns = true;
                self.notes.ignore(name);
                continue;
            } else if row.cells.len() == MAX_VALUES_IN_A_ROW {
                return Err(at_line(format!(
                    "a shape may have {MAX_VALUES_IN_A_ROW} keys"
                )));
            }
            if let Cell::Text(dtype) = &mut cell
                && dtype.ends_with("e4m3fnuz")
            {
                self.notes.has_amd_fp8 = true;
                *dtype = "fp8".into();
            }
            row.cells.push((name.into(), cell));
        }
        if has_cells && !has_values {
            return Ok(());
        }
        self.push_sweep(row).map_err(at_line)
    }

    /// Adds each combination of the row's values. The last key changes fastest.
    fn push_sweep(&mut self, row: Row) -> Result<(), String> {
        let mut axes = Vec::new();
        let mut shapes = 1usize;
        for (index, (name, cell)) in row.cells.iter().enumerate() {
            if let Some(values) = sweep::values(cell).filter(|_| self.is_known(name)) {
                let values =
                    values.map_err(|cause| format!("{name}={:.40} {cause}", cell.to_string()))?;
                shapes = shapes.saturating_mul(values.len());
                axes.push((index, values));
            }
        }
        if shapes > MAX_SHAPES - self.rows.len() {
            return Err(format!("more than the limit of {MAX_SHAPES} shapes"));
        }
        self.values += shapes * row.cells.len();
        if self.values > MAX_VALUES {
            return Err(format!("more than the limit of {MAX_VALUES} values"));
        }

        let mut template = row;
        for (index, _) in &axes {
            template.cells[*index].1 = Cell::Empty;
        }
        for mut position in 0..shapes {
            let mut row = template.clone();
            for (index, values) in axes.iter().rev() {
                row.cells[*index].1 = values[position % values.len()].clone();
                position /= values.len();
            }
            self.rows.push(row);
        }
        Ok(())
    }
}
