//! The compact form of a capture of calls, which is also its `.partial` file.
//!
//! After a first line come the chunks of a spool. Stream `u32::MAX` holds JSON arrays of templates,
//! numbered in order. Any other stream is a thread, whose records are a template's number, the
//! nanoseconds since the chunk's previous record (or since 1970), and the call's numbers.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
    fs::File,
    io::{self, Read},
    path::Path,
};

use super::record::{CapturedShape, Template, Visit};
use crate::{
    Error, Result,
    recording::core::{
        signature::Numbers,
        spool::{Chunk, Decoder, damaged},
    },
};

pub const FIRST_LINE: &[u8] = b"tokenspeed partial capture 1\n";
pub const TEMPLATES: u32 = u32::MAX;

/// Passes on, in order, the calls in the `<output>.partial` that a killed process left.
///
/// Returns `false`, having passed on nothing, if the file is not of that kind. The partial file of a
/// capture of counts is an ordinary capture.
pub fn read_partial_capture(
    path: impl AsRef<Path>,
    mut visit: impl FnMut(&CapturedShape),
) -> Result<bool> {
    let mut read = || {
        let (file, mut first_line) = (File::open(&path)?, Vec::new());
        (&file)
            .take(FIRST_LINE.len() as u64)
            .read_to_end(&mut first_line)?;
        if first_line != FIRST_LINE {
            let is_newer = first_line.starts_with(&FIRST_LINE[..FIRST_LINE.len() - 2]);
            return if is_newer {
                Err(io::Error::other(
                    "this partial capture is of a newer version",
                ))
            } else {
                Ok(false)
            };
        }
        in_order(
            &Chunk::scan(file, FIRST_LINE.len() as u64)?,
            &mut |record| {
                visit(record);
                Ok(())
            },
        )?;
        Ok(true)
    };
    read().map_err(|error| Error::io(&path, error))
}

/// One thread's records, read one chunk at a time.
#[derive(Default)]
struct Cursor<'a> {
    chunks: VecDeque<&'a Chunk>,
    decoder: Decoder,
    time_ns: u64,
    template: usize,
    numbers: Numbers,
}

impl Cursor<'_> {
    fn advance(&mut self, templates: &[Template]) -> io::Result<bool> {
        if self.decoder.is_empty() {
            (self.decoder, self.time_ns) = (Decoder::default(), 0);
            let Some(chunk) = self.chunks.pop_front() else {
                return Ok(false);
            };
            self.decoder = chunk.read()?;
        }
        self.template = self.decoder.take()? as usize;
        self.time_ns = self
            .time_ns
            .checked_add(self.decoder.take()?)
            .ok_or_else(damaged)?;
        self.numbers = self.decoder.take_many(
            templates
                .get(self.template)
                .ok_or_else(damaged)?
                .field_count(),
        )?;
        Ok(true)
    }
}

/// Merges the threads by time. A thread holds a chunk in memory only from its first record to its last.
pub fn in_order(chunks: &[Chunk], visit: Visit<'_>) -> io::Result<()> {
    let (mut templates, mut threads) = (Vec::<Template>::new(), BTreeMap::<u32, Cursor<'_>>::new());
    for chunk in chunks {
        match chunk.stream {
            TEMPLATES => templates.extend(serde_json::from_slice::<Vec<Template>>(
                chunk.read()?.bytes(),
            )?),
            thread => threads.entry(thread).or_default().chunks.push_back(chunk),
        }
    }
    let mut cursors: Vec<_> = threads.into_values().collect();
    let mut next = BinaryHeap::new();
    for (index, cursor) in cursors.iter().enumerate() {
        let mut peek = Cursor {
            chunks: cursor.chunks.front().copied().into_iter().collect(),
            ..Cursor::default()
        };
        peek.advance(&templates)?;
        next.push(Reverse((peek.time_ns, index, false)));
    }
    while let Some(Reverse((_, index, is_loaded))) = next.pop() {
        let cursor = &mut cursors[index];
        if is_loaded {
            visit(templates[cursor.template].fill(&cursor.numbers, cursor.time_ns, None))?;
        }
        if cursor.advance(&templates)? {
            next.push(Reverse((cursor.time_ns, index, true)));
        }
    }
    Ok(())
}
