//! One shape as it was written, and what it means to an op.

use std::fmt::Display;

use tokenspeed_kernel::{DType, KeyKind, OpTable, Shape};

use super::{
    Cell, find_key,
    names::{is_like_dtype, is_setting, keys_like},
};
use crate::{Error, Result};

#[derive(Clone)]
pub struct Row {
    /// `file:line`, or the flag.
    pub origin: String,
    pub(super) cells: Vec<(String, Cell)>,
    /// A file may have columns that are no keys. The command line may not.
    pub(super) is_from_file: bool,
    /// Whether columns were left out, as they mean nothing to any op.
    pub(super) has_other_columns: bool,
}

impl Row {
    fn error(&self, cause: impl Display) -> Error {
        Error::usage(format!("{}: {cause}", self.origin))
    }

    fn given(&self) -> impl Iterator<Item = &(String, Cell)> {
        self.cells.iter().filter(|(_, cell)| *cell != Cell::Empty)
    }

    fn setting(&self, setting: &str) -> Result<Option<String>> {
        let mut given = self
            .given()
            .filter(|(name, _)| name.eq_ignore_ascii_case(setting));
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

    /// How many of its names are sizes of `op`, and how many are keys of any kind.
    pub fn likeness(&self, op: &OpTable) -> (usize, usize) {
        let keys = || self.cells.iter().filter_map(|(name, _)| find_key(op, name));
        let sizes = keys().filter(|(key, _)| key.kind == KeyKind::Size);
        (sizes.count(), keys().count())
    }

    /// Whether it names options of `op` and nothing else, as `strided=true` does.
    pub fn has_only_options(&self, op: &OpTable) -> bool {
        let has_others = self.has_other_columns || self.unknown_to(op).next().is_some();
        matches!(self.likeness(op), (0, 1..)) && !has_others
    }

    /// The given cells that are no keys of `op`.
    pub fn unknown_to(&self, op: &OpTable) -> impl Iterator<Item = &(String, Cell)> {
        self.given()
            .filter(move |(name, _)| !is_setting(name) && find_key(op, name).is_none())
    }

    /// Refuses a column that looks like a key which the row lacks, and holds a value for it.
    pub fn check_spelling(&self, op: &OpTable) -> Result<()> {
        let lacks = |wanted: &str| {
            let is_wanted = |name| find_key(op, name).is_some_and(|(key, _)| key.name == wanted);
            !self
                .cells
                .iter()
                .any(|(name, _)| name.eq_ignore_ascii_case(wanted) || is_wanted(name))
        };
        for (name, cell) in self.unknown_to(op) {
            let is_sweep = super::sweep::values(cell).is_some();
            let fitting = keys_like(name, op).filter(|key| is_sweep || cell.value_of(key).is_ok());
            let dtype = is_like_dtype(name, cell).then_some("dtype");
            if let Some(meant) = fitting
                .map(|key| key.name)
                .chain(dtype)
                .find(|key| lacks(key))
            {
                return Err(self.error(format_args!("unknown key {name:?}; did you mean {meant}?")));
            }
        }
        Ok(())
    }

    /// The row under the op's own names. Whether a size is missing is left to the op.
    pub fn shape(&self, op: &OpTable) -> Result<Shape> {
        if let Some((name, _)) = self.unknown_to(op).next().filter(|_| !self.is_from_file) {
            let keys = Vec::from_iter(op.keys().iter().map(|key| key.name)).join(", ");
            return Err(self.error(format_args!(
                "unknown key {name:?}; {} has {keys}",
                op.name()
            )));
        }
        let mut shape = Shape::new();
        for (name, cell) in self.given().filter(|(name, _)| !is_setting(name)) {
            let Some((key, _)) = find_key(op, name) else {
                continue;
            };
            if shape.get(key.name).is_some() {
                return Err(self.error(format_args!("{} is given twice", key.name)));
            }
            shape.set(
                key.name,
                cell.value_of(key).map_err(|cause| self.error(cause))?,
            );
        }
        Ok(shape)
    }
}
