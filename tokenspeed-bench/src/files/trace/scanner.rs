//! Cutting a stream of JSON into values, without parsing them.

use std::{borrow::Cow, io::BufRead};

/// What is wrong with the text.
pub type Result<T> = std::result::Result<T, String>;

pub struct Scanner<R> {
    reader: R,
    /// The line of the next byte.
    pub line: usize,
    value: Vec<u8>,
}

impl<R: BufRead> Scanner<R> {
    pub fn new(reader: R) -> Self {
        Self {
            reader,
            line: 1,
            value: Vec::new(),
        }
    }

    /// The next byte that is neither white space nor a comma. Profilers leave stray commas.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let buffer = self.reader.fill_buf().map_err(|error| error.to_string())?;
            match buffer.first() {
                Some(b'\n') => self.line += 1,
                Some(b' ' | b'\t' | b'\r' | b',') => {}
                other => return Ok(other.copied()),
            }
            self.reader.consume(1);
        }
    }

    /// Steps over `byte` if it comes next.
    pub fn skip(&mut self, byte: u8) -> Result<bool> {
        let is_next = self.peek()? == Some(byte);
        if is_next {
            self.reader.consume(1);
        }
        Ok(is_next)
    }

    /// The text of the next value, which may take `limit_mib`.
    pub fn value(&mut self, limit_mib: usize) -> Result<Cow<'_, str>> {
        self.peek()?;
        self.value.clear();
        let mut extent = Extent::default();
        loop {
            let buffer = self.reader.fill_buf().map_err(|error| error.to_string())?;
            if buffer.is_empty() {
                return Err("the file is cut short".into());
            }
            let end = extent.end_in(buffer);
            let piece = &buffer[..end.unwrap_or(buffer.len())];
            self.value.extend_from_slice(piece);
            self.line += memchr::memchr_iter(b'\n', piece).count();
            let length = piece.len();
            self.reader.consume(length);
            if self.value.len() > limit_mib << 20 {
                return Err(format!("a value may take at most {limit_mib} MiB"));
            }
            if end.is_some() {
                // The check alone is several times as fast as the conversion.
                let text = str::from_utf8(&self.value).map(Cow::from);
                return Ok(text.unwrap_or_else(|_| String::from_utf8_lossy(&self.value)));
            }
        }
    }
}

/// How far into a value the bytes so far have led.
#[derive(Default)]
struct Extent {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Extent {
    /// How many of these further bytes belong to the value, if it ends among them.
    fn end_in(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            if self.is_escaped {
                self.is_escaped = false;
            } else if self.in_string {
                // A name with an unescaped quote would otherwise turn the rest of the file inside out.
                at += memchr::memchr3(b'"', b'\\', b'\n', &bytes[at..])?;
                self.is_escaped = bytes[at] == b'\\';
                self.in_string = self.is_escaped;
                if !self.in_string && self.depth == 0 {
                    return Some(at + 1);
                }
            } else {
                match byte {
                    b'"' => self.in_string = true,
                    b'[' | b'{' => self.depth += 1,
                    b']' | b'}' | b',' if self.depth == 0 => return Some(at),
                    b']' | b'}' if self.depth == 1 => return Some(at + 1),
                    b']' | b'}' => self.depth -= 1,
                    _ => {}
                }
            }
            at += 1;
        }
        None
    }
}

/// The value as valid JSON, where its faults are those that torch.profiler is known for: quotes,
/// control characters and lone backslashes in names, and `N/A`, `inf` or nothing at all for a value.
pub fn repaired(json: &str) -> String {
    const NO_VALUES: [&str; 8] = [
        "N/A",
        "inf",
        "-inf",
        "nan",
        "-nan",
        "NaN",
        "Infinity",
        "-Infinity",
    ];
    let mut valid = String::with_capacity(json.len());
    let mut in_string = false;
    let json = with_name_escaped(json);
    let mut rest = &*json;
    while let Some(first) = rest.chars().next() {
        let after = &rest[first.len_utf8()..];
        let no_value = NO_VALUES.iter().find(|word| rest.starts_with(**word));
        let mut length = first.len_utf8();
        match (first, in_string, no_value) {
            ('\\', true, _) if starts_with_escape(after) => {
                length = 2;
                valid += &rest[..length];
            }
            ('\\', true, _) => valid += "\\\\",
            ('\0'..' ', true, _) => valid += &format!("\\u{:04x}", u32::from(first)),
            (':', false, _) if after.trim_start().starts_with([',', '}']) => valid += ":null",
            (',', false, _) if after.trim_start().starts_with([',', '}', ']']) => {}
            (_, false, Some(word)) => {
                length = word.len();
                valid += "null";
            }
            _ => {
                in_string ^= first == '"';
                valid.push(first);
            }
        }
        rest = &rest[length..];
    }
    valid
}

/// PyTorch writes an event's name as it is. Kineto has the process next, the older profiler the phase.
fn with_name_escaped(event: &str) -> Cow<'_, str> {
    const KEY: &str = r#""name": "#;
    let quoted = event.find(KEY).and_then(|key| {
        let start = key + KEY.len();
        let next_keys = [r#"", "pid": "#, r#"", "ph": "#];
        let length = next_keys
            .iter()
            .filter_map(|next| event[start..].find(next))
            .min()?;
        Some(start..start + length + 1)
    });
    let Some(quoted) = quoted else {
        return event.into();
    };
    let written = &event[quoted.clone()];
    let name = written
        .strip_prefix('"')
        .and_then(|name| name.strip_suffix('"'));
    // Where the name is valid, or another key follows it, the fault is elsewhere.
    let mut values = serde_json::Deserializer::from_str(written).into_iter::<String>();
    let is_valid = matches!(values.next(), Some(Ok(_)));
    let rest = &written[values.byte_offset()..];
    match name {
        Some(name) if !(is_valid && (rest.is_empty() || rest.starts_with(','))) => {
            let name = serde_json::Value::from(name);
            format!("{}{name}{}", &event[..quoted.start], &event[quoted.end..]).into()
        }
        _ => event.into(),
    }
}

fn starts_with_escape(text: &str) -> bool {
    match text.as_bytes() {
        [b'u', a, b, c, d, ..] => [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()),
        [first, ..] => b"\"\\/bfnrt".contains(first),
        [] => false,
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn values_are_found_wherever_the_buffer_ends() {
        let values = [r#"{"a":["}\"\\",{}]}"#, r#""x\\""#, "12", "[]"];
        let text = format!("[{}]", values.join(",\n"));
        for capacity in 1..text.len() {
            let mut scanner = Scanner::new(BufReader::with_capacity(capacity, text.as_bytes()));
            assert_eq!(scanner.skip(b'['), Ok(true));
            for value in values {
                assert_eq!(scanner.value(1).unwrap(), value);
            }
            assert_eq!(scanner.skip(b']'), Ok(true));
            assert_eq!(scanner.line, 4);
        }
    }
}
