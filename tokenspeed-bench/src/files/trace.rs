//! Reading Chrome traces of any size, an event at a time.

use std::fmt;

use serde::de::{
    DeserializeSeed, Deserializer, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::{Map, Value};

use super::Input;
use crate::Result;

pub type Object = Map<String, Value>;
type Visit<'a> = &'a mut dyn FnMut(Object) -> Result<(), String>;

/// The top-level keys other than the events.
pub fn read_header(input: &Input) -> Result<Object> {
    read(input, None)
}

/// Passes on each event, and returns the other top-level keys.
pub fn read_events(
    input: &Input,
    mut visit: impl FnMut(Object) -> Result<(), String>,
) -> Result<Object> {
    read(input, Some(&mut visit))
}

fn read(input: &Input, visit: Option<Visit<'_>>) -> Result<Object> {
    let mut deserializer = serde_json::Deserializer::from_reader(input.text()?);
    let header = deserializer.deserialize_map(Document(visit));
    header
        .and_then(|header| deserializer.end().map(|()| header))
        .map_err(|error| input.error(error))
}

struct Document<'a>(Option<Visit<'a>>);

impl<'de> Visitor<'de> for Document<'_> {
    type Value = Object;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a trace: an object with traceEvents")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Object, A::Error> {
        let (mut header, mut has_events) = (Object::new(), false);
        while let Some(key) = entries.next_key::<String>()? {
            has_events |= key == "traceEvents";
            match (key.as_str(), &mut self.0) {
                ("traceEvents", Some(visit)) => entries.next_value_seed(Events(visit))?,
                ("traceEvents", None) => drop(entries.next_value::<IgnoredAny>()?),
                _ => drop(header.insert(key, entries.next_value()?)),
            }
        }
        if has_events {
            Ok(header)
        } else {
            Err(A::Error::missing_field("traceEvents"))
        }
    }
}

struct Events<'a>(Visit<'a>);

impl<'de> DeserializeSeed<'de> for Events<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Events<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.0(event).map_err(A::Error::custom)?;
        }
        Ok(())
    }
}
