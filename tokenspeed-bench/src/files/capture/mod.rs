//! Reading shape captures of any size, a record at a time.

mod repeats;

use std::{borrow::Cow, io::Read};

use repeats::Repeats;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokenspeed_kernel::{CapturedShape, read_partial_capture};

use super::{Input, Kind};
use crate::{Result, terminal};

/// How the partial file of a capture of calls starts.
const BINARY_MARK: &[u8] = b"tokenspeed partial capture";
const READ_BYTES: u64 = 1 << 18;
const MAX_RECORD_BYTES: usize = 1 << 20;

/// One record. Its shape stays text, since most records repeat an earlier one.
#[derive(Deserialize)]
pub struct Record<'a> {
    #[serde(borrow)]
    pub family: Cow<'a, str>,
    #[serde(borrow)]
    pub mode: Cow<'a, str>,
    #[serde(borrow)]
    pub kernel_name: Cow<'a, str>,
    #[serde(borrow)]
    pub dtype: Cow<'a, str>,
    #[serde(borrow)]
    pub shape_params: &'a RawValue,
    pub count: Option<u64>,
    /// The op of the kernel that made the call.
    #[serde(borrow)]
    pub inside: Option<Cow<'a, str>>,
}

/// Passes on each record of a JSON array, of JSON Lines, or of a partial file. If the file ends in
/// the middle, the complete records count and a warning says so.
pub fn read(input: &Input, mut visit: impl FnMut(&Record<'_>) -> Result<(), String>) -> Result<()> {
    match Kind::of(input)? {
        Kind::Capture | Kind::EmptyList => {}
        other => {
            return Err(input.error(format_args!(
                "this is {}, not a shape capture or a profile",
                other.name()
            )));
        }
    }
    if !input.head()?.starts_with(BINARY_MARK) {
        return read_json(input, visit);
    }

    let mut outcome = Ok(());
    let visit_call = |call: &CapturedShape| {
        let shape = serde_json::value::to_raw_value(&call.shape_params);
        if let (Ok(()), Ok(shape)) = (&outcome, shape) {
            outcome = visit(&Record {
                family: Cow::from(&call.family),
                mode: Cow::from(&call.mode),
                kernel_name: Cow::from(&call.kernel_name),
                dtype: Cow::from(&call.dtype),
                shape_params: &shape,
                count: call.count,
                inside: call.inside.as_ref().map(Cow::from),
            });
        }
    };
    if !input.read_by_path(|path| read_partial_capture(path, visit_call))? {
        return Err(input.error("the first line of this partial capture is damaged"));
    }
    outcome.map_err(|cause| input.error(cause))
}

fn read_json(
    input: &Input,
    mut visit: impl FnMut(&Record<'_>) -> Result<(), String>,
) -> Result<()> {
    let lines = |bytes: &[u8]| memchr::memchr_iter(b'\n', bytes).count();
    let (mut reader, mut buffer, mut repeats) = (input.text()?, Vec::new(), Repeats::new());
    let (mut first_line, mut records, mut is_list_open) = (1, 0u64, false);
    loop {
        let is_last = reader
            .by_ref()
            .take(READ_BYTES)
            .read_to_end(&mut buffer)
            .map_err(|error| input.error(error))?
            == 0;
        let mut at = 0;
        let error_at = |at: usize, more_lines, cause: &str| {
            input.error(format_args!(
                "line {}: {cause}",
                first_line + lines(&buffer[..at]) + more_lines
            ))
        };
        while let Some(&byte) = buffer.get(at) {
            if byte.is_ascii_whitespace()
                || byte == b','
                || byte == if is_list_open { b']' } else { b'[' }
            {
                is_list_open ^= matches!(byte, b'[' | b']');
                at += 1;
                continue;
            }
            if byte != b'{' {
                return Err(error_at(at, 0, "expected a record, which starts with `{`"));
            }
            if let Some((record, len)) = repeats.find(&buffer[at..]) {
                visit(&record).map_err(|cause| error_at(at, 0, &cause))?;
                (at, records) = (at + len, records + 1);
                continue;
            }
            let mut values =
                serde_json::Deserializer::from_slice(&buffer[at..]).into_iter::<Record<'_>>();
            match values.next() {
                Some(Ok(record)) => {
                    visit(&record).map_err(|cause| error_at(at, 0, &cause))?;
                    repeats.remember(&buffer[at..][..values.byte_offset()], &record);
                }
                Some(Err(error)) if !error.is_eof() && !ends_at(&buffer[at..], &error) => {
                    return Err(error_at(
                        at,
                        error.line().saturating_sub(1),
                        &super::shapes::without_position(&error),
                    ));
                }
                _ if buffer.len() - at > MAX_RECORD_BYTES => {
                    return Err(error_at(at, 0, "a record may take at most 1 MiB"));
                }
                _ => break,
            }
            at += values.byte_offset();
            records += 1;
        }
        if is_last {
            if is_list_open || at < buffer.len() {
                terminal::remark(
                    "warning",
                    format_args!(
                        "{} is cut short; using its {records} complete records",
                        input.name().display()
                    ),
                );
            }
            return Ok(());
        }
        first_line += lines(&buffer[..at]);
        buffer.drain(..at);
    }
}

/// A number that the buffer cuts after its `-` or `.` reads as invalid rather than as unfinished.
fn ends_at(bytes: &[u8], error: &serde_json::Error) -> bool {
    let (line_count, last_line) = bytes
        .split(|&byte| byte == b'\n')
        .fold((0, 0), |(count, _), line| (count + 1, line.len()));
    error.is_syntax() && (error.line(), error.column()) >= (line_count, last_line)
}
