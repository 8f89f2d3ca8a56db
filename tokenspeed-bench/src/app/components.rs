//! What systems attach to a task or a case.

use std::{any::type_name, cell::Cell, collections::BTreeMap};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result};

thread_local! {
    /// What [`Components::get`] had no way to return.
    static UNREPORTED_ERROR: Cell<Option<Error>> = const { Cell::new(None) };
}

/// At most one value per type. Values are kept serialised, so that they pass between processes with
/// no registration.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Components(BTreeMap<String, Vec<u8>>);

impl Components {
    /// Stores a copy of `value`, in place of an earlier one of its type.
    pub fn insert<T: Serialize>(&mut self, value: &T) -> Result<()> {
        self.0.insert(type_name::<T>().into(), encode(value)?);
        Ok(())
    }

    /// A copy of the value of type `T`. An error if there is one that does not decode.
    pub fn try_get<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let bytes = self.0.get(type_name::<T>());
        bytes.map(|bytes| decode(bytes)).transpose()
    }

    /// A copy of the value of type `T`. One that does not decode gives `None`, and fails the system
    /// that asked for it when that returns.
    pub fn get<T: DeserializeOwned>(&self) -> Option<T> {
        self.try_get().unwrap_or_else(|error| {
            UNREPORTED_ERROR.set(Some(error));
            None
        })
    }

    /// Whether there is a value of type `T`.
    pub fn contains<T>(&self) -> bool {
        self.0.contains_key(type_name::<T>())
    }

    /// Drops the value of type `T`, if there is one.
    pub fn remove<T>(&mut self) {
        self.0.remove(type_name::<T>());
    }
}

/// Runs a system, and fails it if [`Components::get`] met a value that does not decode.
pub(super) fn checking_reads(system: impl FnOnce() -> Result<()>) -> Result<()> {
    UNREPORTED_ERROR.take();
    let outcome = system();
    UNREPORTED_ERROR.take().map_or(outcome, Err)
}

pub(super) fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value)
        .map_err(|error| Error::failure(format!("cannot store a {}: {error}", type_name::<T>())))
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| {
        let name = type_name::<T>();
        Error::failure(format!("cannot decode the component {name}: {error}"))
    })
}
