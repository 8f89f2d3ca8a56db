//! An event in which only what `merge` changes is parsed. The rest is copied as it was written.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::files::trace::nanoseconds;

/// An event, or its `args`.
#[derive(Default, Serialize)]
pub struct Fields<'a>(BTreeMap<String, Cow<'a, RawValue>>);

impl<'a> Fields<'a> {
    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        let fields = serde_json::from_str::<BTreeMap<String, &RawValue>>(text)?;
        let fields = fields
            .into_iter()
            .map(|(key, value)| (key, Cow::Borrowed(value)));
        Ok(Self(fields.collect()))
    }

    /// The value as JSON.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(|value| value.get())
    }

    pub fn get<'b, T: Deserialize<'b>>(&'b self, key: &str) -> Option<T> {
        serde_json::from_str(self.text(key)?).ok()
    }

    pub fn is(&self, key: &str, text: &str) -> bool {
        self.get::<&str>(key) == Some(text)
    }

    /// In nanoseconds.
    pub fn time(&self, key: &str) -> Option<i64> {
        nanoseconds(self.text(key)?)
    }

    pub fn args(&self) -> Fields<'_> {
        let args = self.text("args").and_then(|args| Fields::parse(args).ok());
        args.unwrap_or_default()
    }

    pub fn set(&mut self, key: &str, value: impl Serialize) -> serde_json::Result<()> {
        self.0.insert(key.into(), Cow::Owned(to_raw_value(&value)?));
        Ok(())
    }

    pub fn set_time(&mut self, key: &str, time_ns: i128) -> serde_json::Result<()> {
        let sign = if time_ns < 0 { "-" } else { "" };
        let length = time_ns.unsigned_abs();
        let microseconds = format!("{sign}{}.{:03}", length / 1000, length % 1000);
        self.set(key, RawValue::from_string(microseconds)?)
    }
}
