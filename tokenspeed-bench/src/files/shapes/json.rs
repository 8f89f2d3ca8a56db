//! Shapes from JSON or JSON Lines, in each layout that pandas and PowerShell write.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize,
    de::{Deserializer, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{Cell, Problem, Rows};

/// An object's entries in order, repeated keys included.
struct Entries<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = Entries<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a shape such as {\"M\": 16}")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Entries)
            }
        }
        deserializer.deserialize_map(Collect)
    }
}

impl<'a> Entries<'a> {
    fn get(&self, key: &str) -> Option<&'a RawValue> {
        self.0
            .iter()
            .find(|(known, _)| known == key)
            .map(|(_, value)| *value)
    }
}

/// The error's message, for a caller that knows the position better.
pub fn without_position(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message
        .rsplit_once(" at line ")
        .map_or(message.clone(), |(cause, _)| cause.into())
}

fn cell(value: &RawValue) -> Cell {
    match (value.get(), serde_json::from_str::<String>(value.get())) {
        ("null", _) => Cell::Empty,
        (_, Ok(text)) if text.trim().is_empty() => Cell::Empty,
        (_, Ok(text)) => Cell::Text(text),
        (number, _) if number.starts_with(|c: char| c.is_ascii_digit()) => {
            Cell::Number(number.into())
        }
        (other, _) => Cell::Text(other.into()),
    }
}

pub fn cells_of_object(object: &RawValue) -> Result<Vec<(String, Cell)>, String> {
    let Entries(entries) =
        serde_json::from_str(object.get()).map_err(|error| without_position(&error))?;
    Ok(entries
        .into_iter()
        .map(|(key, value)| (key.trim().into(), cell(value)))
        .collect())
}

struct Document<'a> {
    text: &'a str,
    line_ends: Vec<usize>,
}

pub fn rows(text: &str) -> Result<Rows, Problem> {
    let (document, mut rows) = (
        Document {
            text,
            line_ends: text.match_indices('\n').map(|(at, _)| at).collect(),
        },
        Rows::new(),
    );
    for value in serde_json::Deserializer::from_str(text).into_iter() {
        rows.extend(document.rows(value.map_err(|error| {
            (
                error.line(),
                format!("invalid JSON: {}", without_position(&error)),
            )
        })?)?);
    }
    // A row of nulls is what an empty row of a table becomes.
    rows.retain(|(_, cells)| {
        cells.is_empty()
            || cells
                .iter()
                .any(|(name, cell)| *cell != Cell::Empty && !super::is_index(name))
    });
    Ok(rows)
}

impl<'a> Document<'a> {
    fn line(&self, value: &RawValue) -> usize {
        let offset = value.get().as_ptr() as usize - self.text.as_ptr() as usize;
        1 + self.line_ends.partition_point(|&end| end < offset)
    }

    fn parse<T: Deserialize<'a>>(&self, value: &'a RawValue) -> Result<T, Problem> {
        serde_json::from_str(value.get())
            .map_err(|error| (self.line(value), without_position(&error)))
    }

    fn records(&self, records: Vec<&RawValue>) -> Result<Rows, Problem> {
        records
            .into_iter()
            .map(|record| {
                Ok((
                    self.line(record),
                    cells_of_object(record).map_err(|cause| (self.line(record), cause))?,
                ))
            })
            .collect()
    }

    fn rows(&self, value: &'a RawValue) -> Result<Rows, Problem> {
        if value.get().starts_with('[') {
            return self.records(self.parse(value)?);
        }
        let object: Entries<'a> = self.parse(value)?;
        let beside = |list, companion| object.get(companion).and(object.get(list));
        if let Some(records) = beside("data", "schema")
            .or(beside("value", "Count"))
            .or(object.get("shapes").filter(|_| object.0.len() == 1))
        {
            return self.records(self.parse(records)?);
        }
        if let Some((columns, data)) = object.get("columns").zip(object.get("data")) {
            return self.split(self.parse(columns)?, self.parse(data)?);
        }
        if object.0.is_empty()
            || !object
                .0
                .iter()
                .all(|(_, value)| value.get().starts_with(['[', '{']))
        {
            return self.records(vec![value]);
        }
        if object.0.iter().all(|(key, _)| key.parse::<u64>().is_ok()) {
            return self.records(object.0.iter().map(|(_, record)| *record).collect());
        }
        self.columns(object)
    }

    /// `{"columns": ["M"], "data": [[16]]}`
    fn split(&self, columns: Vec<String>, data: Vec<&'a RawValue>) -> Result<Rows, Problem> {
        let row = |row: &'a RawValue| match self.parse::<Vec<&RawValue>>(row)? {
            values if values.len() == columns.len() => Ok((
                self.line(row),
                columns
                    .iter()
                    .cloned()
                    .zip(values.into_iter().map(cell))
                    .collect(),
            )),
            values => Err((
                self.line(row),
                format!("{} values for {} columns", values.len(), columns.len()),
            )),
        };
        data.into_iter().map(row).collect()
    }

    /// `{"M": {"0": 16}}` or `{"M": [16]}`
    fn columns(&self, object: Entries<'a>) -> Result<Rows, Problem> {
        let (mut rows, mut positions) = (Rows::new(), BTreeMap::new());
        for (name, column) in object.0 {
            let values = match column.get().starts_with('[') {
                true => (0..)
                    .map(|index: usize| index.to_string())
                    .zip(self.parse::<Vec<_>>(column)?)
                    .collect(),
                false => self.parse::<Entries<'a>>(column)?.0,
            };
            if !rows.is_empty() && values.len() != rows.len() {
                return Err((
                    self.line(column),
                    format!(
                        "{name} has {} values, but the column before has {}",
                        values.len(),
                        rows.len()
                    ),
                ));
            }
            for (index, value) in values {
                let position = *positions.entry(index).or_insert_with(|| {
                    rows.push((self.line(value), Vec::new()));
                    rows.len() - 1
                });
                rows[position].1.push((name.trim().into(), cell(value)));
            }
        }
        Ok(rows)
    }
}
