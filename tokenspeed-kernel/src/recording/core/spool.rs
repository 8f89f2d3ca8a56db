//! Records on disk, in a compact form, until a file is finished.
//!
//! A thread appends its own full buffer. That keeps memory flat with no queue, and a thread that
//! records faster than the disk takes it simply waits.

use std::{fs::File, io, os::unix::fs::FileExt, path::PathBuf, sync::Arc};

use super::{signature::Numbers, warning::warn};

/// A thread hands its records in at about this size.
pub const CHUNK_BYTES: usize = 32 << 10;
/// Each chunk starts with its stream and its length, as little-endian `u32`.
const HEADER_BYTES: usize = 8;

/// Numbers as LEB128, after room for a chunk's header.
pub struct Encoder(Vec<u8>);

impl Default for Encoder {
    fn default() -> Self {
        Self(vec![0; HEADER_BYTES])
    }
}

impl Encoder {
    #[inline(always)]
    pub fn put(&mut self, numbers: &[u64]) {
        self.put_both(numbers, &[]);
    }

    /// As two calls of `put`, with one check for room.
    #[inline(always)]
    pub fn put_both(&mut self, first: &[u64], second: &[u64]) {
        const MAX_NUMBER_BYTES: usize = u64::BITS.div_ceil(7) as usize;
        self.0
            .reserve(MAX_NUMBER_BYTES * (first.len() + second.len()));
        let spare = self.0.spare_capacity_mut();
        let mut written = 0;
        for numbers in [first, second] {
            for &(mut number) in numbers {
                while number >= 0x80 {
                    spare[written].write(number as u8 | 0x80);
                    number >>= 7;
                    written += 1;
                }
                spare[written].write(number as u8);
                written += 1;
            }
        }
        // SAFETY: that many bytes of the spare capacity were just written.
        unsafe { self.0.set_len(self.0.len() + written) };
    }

    pub fn put_text(&mut self, text: &str) {
        self.put(&[text.len() as u64]);
        self.put_bytes(text.as_bytes());
    }

    pub fn put_bytes(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.0.len() >= CHUNK_BYTES
    }
}

/// Reads the numbers of one chunk.
#[derive(Default)]
pub struct Decoder {
    bytes: Vec<u8>,
    position: usize,
}

impl Decoder {
    pub fn is_empty(&self) -> bool {
        self.position >= self.bytes.len()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn take(&mut self) -> io::Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.bytes.get(self.position).ok_or_else(damaged)?;
            self.position += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged())
    }

    pub fn take_array<const N: usize>(&mut self) -> io::Result<[u64; N]> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            *number = self.take()?;
        }
        Ok(numbers)
    }

    pub fn take_text(&mut self) -> io::Result<String> {
        let len = self.take()? as usize;
        let bytes = self.bytes[self.position..].get(..len).ok_or_else(damaged)?;
        self.position += len;
        Ok(String::from_utf8_lossy(bytes).into())
    }

    pub fn take_many(&mut self, count: usize) -> io::Result<Numbers> {
        (0..count).map(|_| self.take()).collect()
    }
}

pub fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a record is damaged")
}

/// The records of one stream, usually a thread, that were handed in together.
#[derive(Clone)]
pub struct Chunk {
    pub stream: u32,
    place: Place,
}

#[derive(Clone)]
enum Place {
    Disk {
        file: Arc<File>,
        offset: u64,
        len: u32,
    },
    Memory(Arc<[u8]>),
}

impl Chunk {
    pub fn read(&self) -> io::Result<Decoder> {
        let bytes = match &self.place {
            Place::Memory(bytes) => bytes.to_vec(),
            Place::Disk { file, offset, len } => {
                let mut bytes = vec![0; *len as usize];
                file.read_exact_at(&mut bytes, *offset)?;
                bytes
            }
        };
        Ok(Decoder { bytes, position: 0 })
    }

    /// The chunks of a spool's file from `offset` on. A last one that was cut short is left out.
    pub fn scan(file: File, mut offset: u64) -> io::Result<Vec<Self>> {
        let (end, file, mut chunks) = (file.metadata()?.len(), Arc::new(file), Vec::new());
        let mut header = [[0; 4]; 2];
        while offset + HEADER_BYTES as u64 <= end {
            file.read_exact_at(header.as_flattened_mut(), offset)?;
            let [stream, len] = header.map(u32::from_le_bytes);
            offset += HEADER_BYTES as u64 + u64::from(len);
            if offset <= end && len > 0 {
                chunks.push(Self {
                    stream,
                    place: Place::Disk {
                        file: file.clone(),
                        offset: offset - u64::from(len),
                        len,
                    },
                });
            }
        }
        Ok(chunks)
    }
}

type OpenFile = Box<dyn FnOnce() -> io::Result<File> + Send>;

/// A growing list of chunks. If the disk fails, the rest stay in memory.
pub struct Spool {
    open: Option<OpenFile>,
    /// The file, and where the next chunk goes.
    file: Option<(Arc<File>, u64)>,
    chunks: Vec<Chunk>,
}

impl Spool {
    /// The file is opened for the first chunk, which goes after whatever it holds.
    pub fn new(open: impl FnOnce() -> io::Result<File> + Send + 'static) -> Self {
        Self {
            open: Some(Box::new(open)),
            file: None,
            chunks: Vec::new(),
        }
    }

    /// A spool in a file with no name. The temporary folder is the second choice, because it is often memory.
    pub fn unnamed_in(folder: PathBuf) -> Self {
        Self::new(move || tempfile::tempfile_in(folder).or_else(|_| tempfile::tempfile()))
    }

    pub fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }

    /// Takes the encoder's records, and leaves it empty.
    pub fn append(&mut self, stream: u32, Encoder(bytes): &mut Encoder) {
        let len = (bytes.len() - HEADER_BYTES) as u32;
        if len == 0 {
            return;
        }
        bytes[..HEADER_BYTES].copy_from_slice([stream, len].map(u32::to_le_bytes).as_flattened());
        let on_disk = self.write(bytes).unwrap_or_else(|error| {
            warn(format_args!(
                "cannot spool records to disk, so they stay in memory: {error}"
            ));
            self.file = None;
            None
        });
        let place = match on_disk {
            Some((file, offset)) => Place::Disk {
                file,
                offset: offset + HEADER_BYTES as u64,
                len,
            },
            None => Place::Memory(bytes[HEADER_BYTES..].into()),
        };
        self.chunks.push(Chunk { stream, place });
        bytes.truncate(HEADER_BYTES);
    }

    /// Moves the chunks of `other` into this spool's file, which lets `other` close its own.
    pub fn house(&mut self, other: &mut Spool) {
        for chunk in &mut other.chunks {
            // One that cannot be read stays where it is.
            if let Ok(records) = chunk.read() {
                let mut encoder = Encoder::default();
                encoder.put_bytes(records.bytes());
                self.append(chunk.stream, &mut encoder);
            }
            if let Some(copy) = self.chunks.pop() {
                *chunk = copy;
            }
        }
        other.file = None;
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<Option<(Arc<File>, u64)>> {
        if let Some(open) = self.open.take() {
            let file = open()?;
            let end = file.metadata()?.len();
            self.file = Some((Arc::new(file), end));
        }
        let Some((file, end)) = &mut self.file else {
            return Ok(None);
        };
        file.write_all_at(bytes, *end)?;
        Ok(Some((
            file.clone(),
            std::mem::replace(end, *end + bytes.len() as u64),
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_come_back_from_disk_and_from_a_full_one() {
        let full = || File::options().read(true).write(true).open("/dev/full");
        for mut spool in [Spool::new(tempfile::tempfile), Spool::new(full)] {
            let (numbers, mut encoder) = ([0, 127, 128, u64::MAX], Encoder::default());
            for stream in 0..2 {
                encoder.put(&numbers);
                spool.append(stream, &mut encoder);
            }
            assert_eq!(spool.chunks().len(), 2);
            for chunk in spool.chunks() {
                let mut decoder = chunk.read().unwrap();
                assert_eq!(decoder.take_many(4).unwrap()[..], numbers);
                assert!(decoder.is_empty());
            }
        }
    }
}
