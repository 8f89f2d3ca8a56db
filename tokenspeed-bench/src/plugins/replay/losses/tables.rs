//! An account as tables and as JSON.

use serde_json::{Value, json};

use super::{Account, Part, Row, parts::Parts, workload::NO_SCOPE};
use crate::{
    table::{Table, figure},
    words::{brief, share},
};

/// The first rows of a list, of which tables show some or all columns.
pub struct Top {
    /// Each with its heading.
    columns: Vec<(Column, String)>,
    rows: Vec<Vec<String>>,
    pub all: usize,
}

/// What a column holds, by which a narrow table picks its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Column {
    Rank,
    Kernel,
    Place,
    Finding,
    Reason,
    /// The calls, and the times of one.
    PerCall,
}

impl Top {
    fn of<T>(
        columns: &[(Column, &str)],
        items: &[T],
        most: usize,
        cells: impl Fn(usize, &T) -> Vec<String>,
    ) -> Self {
        let ranked = (1..).zip(items).take(most);
        Self {
            columns: Vec::from_iter(
                columns
                    .iter()
                    .map(|&(column, title)| (column, title.into())),
            ),
            rows: ranked.map(|(rank, item)| cells(rank, item)).collect(),
            all: items.len(),
        }
    }

    pub fn shown(&self) -> usize {
        self.rows.len()
    }

    /// The title, with the number of rows if some are left out.
    pub fn title(&self, title: &str) -> String {
        if self.shown() == self.all {
            return title.into();
        }
        format!("{title} (top {} of {})", self.shown(), self.all)
    }

    pub fn table_without(&self, left_out: &[Column]) -> Table {
        let columns = self.columns.iter().enumerate();
        let kept = Vec::from_iter(columns.filter(|(_, (column, _))| !left_out.contains(column)));
        let header = Vec::from_iter(kept.iter().map(|(_, (_, title))| title.as_str()));
        let name = kept
            .iter()
            .position(|(_, (column, _))| *column == Column::Kernel);
        let mut table = Table::new(&header).with_names(name.as_slice());
        for row in &self.rows {
            table.push(kept.iter().map(|&(index, _)| row[index].clone()));
        }
        table
    }
}

impl Account {
    /// The parts that hold any time.
    pub fn parts_table(&self) -> Table {
        let unit = self.unit();
        let total_ns = self.parts.total();
        let mut table = Table::new(&["Part", &unit.heading("Time"), "Share", "What it is"]);
        let parts = Part::ALL.into_iter().filter(|&part| self.parts[part] > 0.0);
        let rows = parts.map(|part| (part.full_label(), self.parts[part], part.meaning()));
        for (label, time_ns, meaning) in rows.chain([("total".into(), total_ns, "")]) {
            table.push([
                label,
                unit.figure(time_ns),
                share(time_ns, total_ns),
                meaning.into(),
            ]);
        }
        table
    }

    /// The replayed kernels and shapes, by the time to be won.
    pub fn shapes(&self, most: usize) -> Top {
        let unit = self.unit();
        let columns = [
            (Column::Rank, "#"),
            (Column::Kernel, "Kernel"),
            (Column::Place, "Shape"),
            (Column::Finding, &unit.heading("To win")),
            (Column::Finding, "Mostly"),
            (Column::PerCall, "Calls"),
            (Column::PerCall, "Workload"),
            (Column::PerCall, "Alone"),
            (Column::PerCall, "Best"),
            (Column::PerCall, "Floor"),
            (Column::PerCall, "Best kernel"),
        ];
        let rows = Vec::from_iter(self.replayed());
        Top::of(&columns, &rows, most, |rank, (row, alone)| {
            let best = alone.best.as_ref();
            vec![
                rank.to_string(),
                brief(&row.work.name),
                row.work.shape.clone(),
                unit.figure(row.parts.lost()),
                row.parts.largest_loss().map_or("-", Part::label).into(),
                row.work.usage.calls.to_string(),
                figure(row.work.mean_us(), 2),
                figure(alone.own_us, 2),
                figure(best.map(|(_, us)| *us), 2),
                figure(alone.floor_us, 2),
                best.map_or("-", |(kernel, _)| kernel).into(),
            ]
        })
    }

    /// The other kernels and shapes, by their time.
    pub fn not_replayed(&self, most: usize) -> Top {
        let unit = self.unit();
        let columns = [
            (Column::Kernel, "Kernel"),
            (Column::Place, "Shape"),
            (Column::PerCall, "Calls"),
            (Column::PerCall, "Mean (us)"),
            (Column::Finding, &unit.heading("Time")),
            (Column::Finding, "Share"),
            (Column::Reason, "Reason"),
        ];
        let rows = self.rows.iter();
        let rows = Vec::from_iter(rows.filter_map(|row| Some((row, row.alone.as_ref().err()?))));
        Top::of(&columns, &rows, most, |_, &(row, reason)| {
            vec![
                brief(&row.work.name),
                row.work.shape.clone(),
                row.work.usage.calls.to_string(),
                figure(row.work.mean_us(), 2),
                unit.figure(row.work.time_ns()),
                share(row.work.time_ns(), self.parts.total()),
                reason.clone(),
            ]
        })
    }

    pub fn gaps_title(&self) -> &'static str {
        match self.is_on_gpu {
            true => "The idle GPU",
            false => "Time outside kernels",
        }
    }

    pub fn gaps(&self, most: usize) -> Top {
        let unit = self.unit();
        let mut parts = vec![
            (Part::Idle, unit.heading("Idle")),
            (Part::StartUp, unit.heading("Start-up")),
            (Part::OutsideKernels, unit.heading("Outside")),
        ];
        parts.retain(|(part, _)| self.parts[*part] > 0.0);
        let mut columns = vec![(Column::Place, "Scope")];
        columns.extend(self.is_on_gpu.then_some((Column::Kernel, "Before")));
        columns.push((Column::PerCall, "Calls"));
        columns.extend(
            parts
                .iter()
                .map(|(_, title)| (Column::Finding, title.as_str())),
        );

        Top::of(&columns, &self.gaps, most, |_, gap| {
            let mut cells = vec![match gap.scopes.is_empty() {
                true => NO_SCOPE.to_owned(),
                false => gap.path(),
            }];
            cells.extend(self.is_on_gpu.then(|| brief(&gap.before)));
            cells.push(gap.calls.to_string());
            cells.extend(parts.iter().map(|(part, _)| unit.figure(gap.parts[*part])));
            cells
        })
    }

    /// A row for each kernel and shape and for each gap, unrounded. `time_ns` is the sum of the
    /// row's parts, and its column adds up to the profile's total.
    pub fn flat_table(&self) -> Table {
        let part_names = Part::ALL.map(|part| format!("{}_ns", part.key()));
        let mut header = FLAT_COLUMNS.to_vec();
        header.extend(part_names.iter().map(String::as_str));
        let mut table = Table::new(&header);
        for record in self.rows.iter().map(row_record).chain(self.gap_records()) {
            let parts = Part::ALL.map(|part| &record["parts_ns"][part.key()]);
            let values = FLAT_COLUMNS.map(|column| &record[column]);
            table.push(values.into_iter().chain(parts).map(|value| match value {
                Value::Null => String::new(),
                Value::String(text) => text.clone(),
                number => number.to_string(),
            }));
        }
        table
    }

    pub fn json(&self) -> Value {
        json!({
            "total_ns": self.parts.total() as u64,
            "kernel_ns": self.kernel_ns() as u64,
            "overlap_ns": self.overlap_ns() as u64,
            "parts_ns": self.parts,
            "ranked": self.losses(),
            "shapes": Vec::from_iter(self.rows.iter().map(row_record)),
            "gaps": Vec::from_iter(self.gap_records()),
            "warnings": self.warnings,
            "notes": self.notes,
        })
    }

    fn gap_records(&self) -> impl Iterator<Item = Value> {
        self.gaps.iter().map(|gap| {
            let names = json!({"scope": gap.path(), "before": gap.before, "calls": gap.calls});
            with_parts(names, gap.parts)
        })
    }
}

const FLAT_COLUMNS: [&str; 14] = [
    "op",
    "kernel",
    "shape",
    "scope",
    "before",
    "calls",
    "workload_us",
    "alone_us",
    "best_us",
    "floor_us",
    "best",
    "reason",
    "time_ns",
    "to_win_ns",
];

fn row_record(row: &Row) -> Value {
    let alone = row.alone.as_ref().ok();
    let best = alone.and_then(|alone| alone.best.as_ref());
    let record = json!({
        "op": row.work.problem.as_ref().ok().map(|(op, ..)| op),
        "kernel": row.work.name,
        "shape": row.work.shape,
        "calls": row.work.usage.calls,
        "workload_us": row.work.mean_us(),
        "alone_us": alone.and_then(|alone| alone.own_us),
        "best_us": best.map(|(_, us)| us),
        "floor_us": alone.and_then(|alone| alone.floor_us),
        "best": best.map(|(kernel, _)| kernel),
        "reason": row.alone.as_ref().err(),
    });
    with_parts(record, row.parts)
}

fn with_parts(mut record: Value, parts: Parts) -> Value {
    record["time_ns"] = json!(parts.total() as u64);
    record["to_win_ns"] = json!(parts.lost() as u64);
    record["parts_ns"] = json!(parts);
    record
}
