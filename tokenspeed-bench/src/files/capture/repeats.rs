//! Knowing a record without parsing it. Most are an earlier one's text with another timestamp.

use std::{borrow::Cow, collections::HashMap};

use memchr::memmem::Finder;
use serde_json::value::RawValue;

use super::Record;

/// The last key of a record, in our files and in Python's.
const TIMESTAMP_KEY: &str = "\"timestamp_ns\":";
/// Together they bound the memory, and the search in a file that has no timestamps.
const MAX_BYTES: usize = 1024;
const MAX_KNOWN: usize = 1 << 14;

struct Known {
    names: [String; 4],
    shape_params: Box<RawValue>,
    count: Option<u64>,
    inside: Option<String>,
}

/// Records by their text before the timestamp.
pub struct Repeats {
    key: Finder<'static>,
    known: HashMap<Box<[u8]>, Known>,
}

impl Repeats {
    pub fn new() -> Self {
        Self {
            key: Finder::new(TIMESTAMP_KEY),
            known: HashMap::new(),
        }
    }

    /// If `text` starts with an object that ends in a timestamp: what comes before that, and the object's length.
    fn split<'a>(&self, text: &'a [u8]) -> Option<(&'a [u8], usize)> {
        let (head, rest) = text.split_at(self.key.find(&text[..text.len().min(MAX_BYTES)])?);
        let number = rest[TIMESTAMP_KEY.len()..].trim_ascii_start();
        let digits = number
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        let after = number[digits..]
            .trim_ascii_start()
            .strip_prefix(b"}")
            .filter(|_| digits > 0)?;
        Some((head, text.len() - after.len()))
    }

    /// The record that `text` starts with, and its length, if one like it was remembered.
    pub fn find(&self, text: &[u8]) -> Option<(Record<'_>, usize)> {
        let (head, len) = self.split(text)?;
        let Known {
            names,
            shape_params,
            count,
            inside,
        } = self.known.get(head)?;
        let [family, mode, kernel_name, dtype] = names.each_ref().map(Cow::from);
        Some((
            Record {
                family,
                mode,
                kernel_name,
                dtype,
                shape_params,
                count: *count,
                inside: inside.as_ref().map(Cow::from),
            },
            len,
        ))
    }

    /// `text` is all of `record`.
    pub fn remember(&mut self, text: &[u8], record: &Record<'_>) {
        // A shorter object is one inside the record, and says nothing about the rest.
        let Some((head, _)) = self.split(text).filter(|&(_, len)| len == text.len()) else {
            return;
        };
        if self.known.len() == MAX_KNOWN {
            self.known.clear();
        }
        let names = [
            &record.family,
            &record.mode,
            &record.kernel_name,
            &record.dtype,
        ]
        .map(Cow::to_string);
        let known = Known {
            names,
            shape_params: record.shape_params.to_owned(),
            count: record.count,
            inside: record.inside.as_deref().map(String::from),
        };
        self.known.insert(head.into(), known);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The count and length that `later` is found with, after `earlier` was remembered.
    fn found(earlier: &str, later: &str) -> Option<(Option<u64>, usize)> {
        let whole =
            |end: &str| format!(r#"{{"family":"f","mode":"m","kernel_name":"k","dtype":"d",{end}"#);
        let (mut repeats, earlier, later) = (Repeats::new(), whole(earlier), whole(later));
        repeats.remember(earlier.as_bytes(), &serde_json::from_str(&earlier).unwrap());
        repeats
            .find(later.as_bytes())
            .map(|(record, len)| (record.count, later.len() - len))
    }

    #[test]
    fn only_the_same_text_with_another_timestamp_is_a_repeat() {
        let first = r#""count":7,"shape_params":{"M":1},"timestamp_ns":5}"#;
        assert_eq!(
            found(first, &(first.replace("5}", " 123\n}") + ",{")),
            Some((Some(7), 2))
        );
        for (old, new) in [
            ("7", "8"),
            ("1", "2"),
            ("5}", "5"),
            ("5}", "}"),
            ("5}", "5.5}"),
            ("5}", r#"5,"x":1}"#),
        ] {
            assert_eq!(found(first, &first.replace(old, new)), None, "{new}");
        }
        let inner = r#""shape_params":{"timestamp_ns":5},"count":7}"#;
        assert_eq!(found(inner, &inner.replace('7', "8")), None);
    }
}
