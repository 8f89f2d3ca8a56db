//! Shapes from JSON or JSON Lines, in each layout that pandas and PowerShell write.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize,
    de::{Deserializer, Error as _, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{Cell, MAX_SHAPES, Problem, Rows};

/// A list or an object has one item for each shape, or for each key of one.
fn too_long() -> String {
    format!("more than the limit of {MAX_SHAPES} shapes")
}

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
                let mut entries = Vec::new();
                while let Some(entry) = map.next_entry()? {
                    if entries.len() == MAX_SHAPES {
                        return Err(A::Error::custom(too_long()));
                    }
                    entries.push(entry);
                }
                Ok(Entries(entries))
            }
        }
        deserializer.deserialize_map(Collect)
    }
}

/// A list's items.
struct Items<'a>(Vec<&'a RawValue>);

impl<'de> Deserialize<'de> for Items<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collect;
        impl<'de> Visitor<'de> for Collect {
            type Value = Items<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
                let mut items = Vec::new();
                while let Some(item) = list.next_element()? {
                    if items.len() == MAX_SHAPES {
                        return Err(A::Error::custom(too_long()));
                    }
                    items.push(item);
                }
                Ok(Items(items))
            }
        }
        deserializer.deserialize_seq(Collect)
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
    line_ends: Vec<u32>,
}

pub fn read(text: &str, rows: &mut Rows<'_>) -> Result<(), Problem> {
    let line_ends = memchr::memchr_iter(b'\n', text.as_bytes()).map(|at| at as u32);
    let document = Document {
        text,
        line_ends: line_ends.collect(),
    };
    let invalid = |error: serde_json::Error| {
        (
            error.line(),
            format!("invalid JSON: {}", without_position(&error)),
        )
    };
    for value in serde_json::Deserializer::from_str(text).into_iter() {
        document.read(value.map_err(invalid)?, rows)?;
    }
    Ok(())
}

impl<'a> Document<'a> {
    fn line(&self, value: &RawValue) -> usize {
        let offset = value.get().as_ptr() as usize - self.text.as_ptr() as usize;
        1 + self
            .line_ends
            .partition_point(|&end| (end as usize) < offset)
    }

    fn parse<T: Deserialize<'a>>(&self, value: &'a RawValue) -> Result<T, Problem> {
        serde_json::from_str(value.get())
            .map_err(|error| (self.line(value), without_position(&error)))
    }

    fn items(&self, list: &'a RawValue) -> Result<Vec<&'a RawValue>, Problem> {
        self.parse(list).map(|Items(items)| items)
    }

    fn records(&self, records: Vec<&RawValue>, rows: &mut Rows<'_>) -> Result<(), Problem> {
        for record in records {
            let line = self.line(record);
            let cells = cells_of_object(record).map_err(|cause| (line, cause))?;
            rows.push(line, cells.into_iter().map(Ok))?;
        }
        Ok(())
    }

    fn read(&self, value: &'a RawValue, rows: &mut Rows<'_>) -> Result<(), Problem> {
        if value.get().starts_with('[') {
            return self.records(self.items(value)?, rows);
        }
        let object: Entries<'a> = self.parse(value)?;
        let beside = |list, companion| object.get(companion).and(object.get(list));
        let wrapped = beside("data", "schema")
            .or(beside("value", "Count"))
            .or(object.get("shapes").filter(|_| object.0.len() == 1));
        if let Some(records) = wrapped {
            return self.records(self.items(records)?, rows);
        }
        if let Some((columns, data)) = object.get("columns").zip(object.get("data")) {
            return self.split(self.items(columns)?, self.items(data)?, rows);
        }
        let values = Vec::from_iter(object.0.iter().map(|(_, value)| *value));
        let has_scalar = values
            .iter()
            .any(|value| !value.get().starts_with(['[', '{']));
        if values.is_empty() || has_scalar || self.is_sweep(&values) {
            return self.records(vec![value], rows);
        }
        if object.0.iter().all(|(key, _)| key.parse::<u64>().is_ok()) {
            return self.records(values, rows);
        }
        self.columns(object, rows)
    }

    /// Lists of one length are a table's columns. A single value among longer lists shows a sweep.
    fn is_sweep(&self, lists: &[&'a RawValue]) -> bool {
        let lengths = lists
            .iter()
            .map(|list| self.items(list).map(|items| items.len()));
        let lengths = lengths.collect::<Result<Vec<_>, _>>().unwrap_or_default();
        lengths.contains(&1) && lengths.iter().any(|&length| length > 1)
    }

    /// `{"columns": ["M"], "data": [[16]]}`
    fn split(
        &self,
        columns: Vec<&'a RawValue>,
        data: Vec<&'a RawValue>,
        rows: &mut Rows<'_>,
    ) -> Result<(), Problem> {
        let names = columns.into_iter().map(|name| self.parse::<String>(name));
        let names = names.collect::<Result<Vec<_>, _>>()?;
        for row in data {
            let line = self.line(row);
            let values = self.items(row)?;
            if values.len() != names.len() {
                return Err((
                    line,
                    format!("{} values for {} columns", values.len(), names.len()),
                ));
            }
            let cells = names.iter().zip(values);
            rows.push(
                line,
                cells.map(|(name, value)| Ok((name.trim(), cell(value)))),
            )?;
        }
        Ok(())
    }

    /// `{"M": {"0": 16}}` or `{"M": [16]}`
    fn columns(&self, object: Entries<'a>, rows: &mut Rows<'_>) -> Result<(), Problem> {
        // For each row, its values with the positions of their columns.
        let mut table = Vec::<Vec<(usize, &RawValue)>>::new();
        let mut positions = BTreeMap::new();
        for (column, (name, list)) in object.0.iter().enumerate() {
            let values = if list.get().starts_with('[') {
                let indices = (0..).map(|index: usize| index.to_string());
                indices.zip(self.items(list)?).collect()
            } else {
                self.parse::<Entries<'a>>(list)?.0
            };
            if !table.is_empty() && values.len() != table.len() {
                let cause = format!(
                    "{name} has {} values, but the column before has {}; for every combination, put the object in a list",
                    values.len(),
                    table.len()
                );
                return Err((self.line(list), cause));
            }
            for (index, value) in values {
                let position = *positions.entry(index).or_insert(table.len());
                table.resize(table.len().max(position + 1), Vec::new());
                table[position].push((column, value));
            }
        }
        for row in table {
            let cells = row
                .iter()
                .map(|&(column, value)| Ok((object.0[column].0.trim(), cell(value))));
            rows.push(self.line(row[0].1), cells)?;
        }
        Ok(())
    }
}
