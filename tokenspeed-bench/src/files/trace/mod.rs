//! Reading Chrome traces of any size, an event at a time.

mod scanner;
mod time;

use std::io::BufRead;

use scanner::{Scanner, repaired};
use serde::de::Error as _;
use serde_json::{Map, Value};
pub use time::nanoseconds;

use super::{Input, shapes::without_position};
use crate::Result;

const MAX_EVENT_MIB: usize = 64;
/// A cycle trace lists its launches under one key.
const MAX_HEADER_MIB: usize = 1024;

pub type Object = Map<String, Value>;

/// An id or a size, from its JSON. A script that has filtered the trace may have left `7.0` or `"7"`.
pub fn whole_number(json: &str) -> Option<u64> {
    let text = json.trim_matches('"');
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

/// The top-level keys other than the events.
pub fn read_header(input: &Input) -> Result<Object> {
    read_texts(input, |_| Ok(()))
}

/// Passes on each event, and returns the other top-level keys.
pub fn read_events(
    input: &Input,
    mut visit: impl FnMut(Object) -> Result<(), String>,
) -> Result<Object> {
    read_texts(input, |text| {
        visit(serde_json::from_str(text)?).map_err(serde_json::Error::custom)
    })
}

/// Passes on the text of each event, and returns the other top-level keys. If `visit` finds a
/// syntax error, it gets that event once more, repaired.
pub fn read_texts(
    input: &Input,
    visit: impl FnMut(&str) -> serde_json::Result<()>,
) -> Result<Object> {
    let mut reader = Reader {
        scanner: Scanner::new(input.text()?),
        visit,
        header: Object::new(),
        has_events: false,
    };
    match reader.documents() {
        Err(cause) => Err(input.error(format_args!("line {}: {cause}", reader.scanner.line))),
        Ok(()) if !reader.has_events => Err(input.error("missing field `traceEvents`")),
        Ok(()) => Ok(reader.header),
    }
}

struct Reader<R, V> {
    scanner: Scanner<R>,
    visit: V,
    header: Object,
    has_events: bool,
}

impl<R: BufRead, V: FnMut(&str) -> serde_json::Result<()>> Reader<R, V> {
    /// A trace is an object with `traceEvents`, or a bare list of events, which need not be closed.
    /// Proton's first traces have one object for each stream.
    fn documents(&mut self) -> Result<(), String> {
        while self.scanner.peek()?.is_some() {
            if self.scanner.skip(b'[')? {
                self.events()?;
            } else if self.scanner.skip(b'{')? {
                self.entries()?;
            } else {
                return Err("expected a trace: an object with traceEvents, or a list".into());
            }
        }
        Ok(())
    }

    fn entries(&mut self) -> Result<(), String> {
        while !self.scanner.skip(b'}')? {
            let key = self.header_value()?;
            let (Value::String(key), true) = (key, self.scanner.skip(b':')?) else {
                return Err("expected a key and a colon".into());
            };
            if key != "traceEvents" {
                let value = self.header_value()?;
                self.header.insert(key, value);
            } else if self.scanner.skip(b'[')? {
                self.events()?;
            } else {
                return Err("traceEvents must be a list".into());
            }
        }
        Ok(())
    }

    fn header_value(&mut self) -> Result<Value, String> {
        let text = self.scanner.value(MAX_HEADER_MIB)?;
        serde_json::from_str(&text)
            .or_else(|_| serde_json::from_str(&repaired(&text)))
            .map_err(|error| without_position(&error))
    }

    fn events(&mut self) -> Result<(), String> {
        self.has_events = true;
        while let Some(first) = self.scanner.peek()? {
            if self.scanner.skip(b']')? {
                break;
            }
            if first != b'{' {
                return Err("expected an event, which starts with `{`".into());
            }
            let text = self.scanner.value(MAX_EVENT_MIB)?;
            let outcome = match (self.visit)(&text) {
                Err(error) if error.is_syntax() => (self.visit)(&repaired(&text)),
                outcome => outcome,
            };
            outcome.map_err(|error| without_position(&error))?;
        }
        Ok(())
    }
}
