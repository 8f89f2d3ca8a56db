//! The named sizes and options of one call.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

use crate::{Error, Result, intern::intern};

/// One value of a [`Shape`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Value {
    /// An integer below zero.
    Negative(i64),
    /// A size, or any other integer from zero up.
    Size(u64),
    /// An option that is on or off.
    Flag(bool),
    /// One of a few named choices.
    Text(&'static str),
    /// JSON text of anything else that a Python program captures, such as a list. It is written as
    /// that JSON, and no op reads it.
    #[doc(hidden)]
    Json(#[serde(serialize_with = "serialize_json")] &'static str),
}

fn serialize_json<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    match serde_json::from_str::<serde_json::Value>(text) {
        Ok(value) => value.serialize(serializer),
        // Python's NaN and Infinity are no JSON, and must not cost the file.
        Err(_) => serializer.serialize_str(text),
    }
}

macro_rules! value_from_integers {
    ($($type:ty),*) => {$(
        impl From<$type> for Value {
            #[inline]
            fn from(integer: $type) -> Self {
                u64::try_from(integer).map_or(Self::Negative(integer as i64), Self::Size)
            }
        }
    )*};
}

value_from_integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

impl From<bool> for Value {
    #[inline]
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<&'static str> for Value {
    #[inline]
    fn from(text: &'static str) -> Self {
        Self::Text(text)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Negative(value) => value.fmt(f),
            Self::Size(value) => value.fmt(f),
            Self::Flag(value) => value.fmt(f),
            Self::Text(value) | Self::Json(value) => value.fmt(f),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(
            untagged,
            expecting = "a shape value must be an integer, a boolean or text"
        )]
        enum Stored {
            Size(u64),
            Negative(i64),
            Float(f64),
            Flag(bool),
            Text(String),
        }
        Ok(match Stored::deserialize(deserializer)? {
            Stored::Size(value) => value.into(),
            Stored::Negative(value) => value.into(),
            // Tools that hold every number as a float write 4096.0.
            Stored::Float(value) if value.fract() == 0.0 && value.abs() <= 2f64.powi(53) => {
                (value as i64).into()
            }
            Stored::Float(value) => {
                return Err(serde::de::Error::custom(format!(
                    "the shape value {value} is not an integer"
                )));
            }
            Stored::Flag(value) => value.into(),
            Stored::Text(value) => intern(&value).into(),
        })
    }
}

/// Named values, in the order they were set. Order does not affect equality.
///
/// ```
/// let shape = tokenspeed_kernel::shape!(M = 16, N = 4096, bias = true);
/// assert_eq!(shape.size("M")?, 16);
/// assert_eq!(shape.to_string(), "M=16, N=4096, bias=true");
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Shape(SmallVec<[(&'static str, Value); 4]>);

/// Builds a [`Shape`]: `shape!(M = 16, N = 4096)`.
#[macro_export]
macro_rules! shape {
    () => {
        $crate::Shape::new()
    };
    // In place: a chain of `with` copies the whole shape for each key.
    ($($key:ident = $value:expr),+ $(,)?) => {{
        let mut shape = $crate::Shape::new();
        $(shape.set(stringify!($key), $value);)+
        shape
    }};
}

impl Shape {
    /// A shape with no values.
    #[inline]
    pub const fn new() -> Self {
        Self(SmallVec::new_const())
    }

    /// This shape with `key` set to `value`.
    #[inline]
    #[must_use]
    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.set(key, value);
        self
    }

    /// Sets `key`, replacing an earlier value.
    #[inline(always)]
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        match self.0.iter_mut().find(|(known, _)| *known == key) {
            Some(entry) => entry.1 = value.into(),
            None => self.0.push((key, value.into())),
        }
    }

    /// Adds a key that the shape does not have yet.
    #[inline(always)]
    pub(crate) fn push(&mut self, key: &'static str, value: impl Into<Value>) {
        self.0.push((key, value.into()));
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<Value> {
        self.iter()
            .find_map(|(known, value)| (known == key).then_some(value))
    }

    /// The value of `key`, which must be a positive integer.
    pub fn size(&self, key: &str) -> Result<usize> {
        match self.get(key) {
            Some(Value::Size(size @ 1..)) => Ok(size as usize),
            Some(other) => Err(Error::invalid(format!(
                "{key} must be a positive integer, not {other}"
            ))),
            None => Err(Error::invalid(format!("{key} is missing"))),
        }
    }

    /// Whether the option `key` is on.
    pub fn flag(&self, key: &str) -> bool {
        self.get(key) == Some(Value::Flag(true))
    }

    /// Each key and its value.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&'static str, Value)> + '_ {
        self.0.iter().copied()
    }

    #[inline]
    pub(crate) fn entries(&self) -> &[(&'static str, Value)] {
        &self.0
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn sorted(&self) -> SmallVec<[(&'static str, Value); 4]> {
        let mut entries = self.0.clone();
        entries.sort_unstable();
        entries
    }
}

impl PartialEq for Shape {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || self.sorted() == other.sorted()
    }
}

impl Eq for Shape {}

impl std::hash::Hash for Shape {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.sorted().hash(state);
    }
}

/// `K=8, M=8, N=8`: sorted by key, so that equal shapes read the same.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (key, value)) in self.sorted().into_iter().enumerate() {
            write!(f, "{}{key}={value}", if index == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}

impl Serialize for Shape {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.sorted())
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entries = BTreeMap::<String, Value>::deserialize(deserializer)?;
        Ok(Self(
            entries
                .into_iter()
                .map(|(key, value)| (intern(&key), value))
                .collect(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_does_not_matter_and_json_round_trips() {
        let shape = shape!(N = u64::MAX, M = -3, bias = true, scales = "channel");
        let json = serde_json::to_string(&shape).unwrap();
        assert_eq!(
            json,
            r#"{"M":-3,"N":18446744073709551615,"bias":true,"scales":"channel"}"#
        );
        assert_eq!(serde_json::from_str::<Shape>(&json).unwrap(), shape);
        assert_eq!(
            serde_json::from_str::<Shape>(r#"{"M":4096.0}"#).unwrap(),
            shape!(M = 4096)
        );
        assert!(serde_json::from_str::<Shape>(r#"{"M":0.5}"#).is_err());
    }

    #[test]
    fn a_bad_size_is_refused_by_name() {
        let shape = shape!(M = 0, N = -1);
        let refusal = |key| shape.size(key).unwrap_err().to_string();
        assert_eq!(refusal("M"), "M must be a positive integer, not 0");
        assert_eq!(refusal("N"), "N must be a positive integer, not -1");
        assert_eq!(refusal("K"), "K is missing");
    }
}
