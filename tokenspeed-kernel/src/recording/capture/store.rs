//! The records of one capture, from each thread's buffer to the finished file.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rustc_hash::FxHashMap;

use super::{
    CaptureMode, calls,
    record::{self, Template},
};
use crate::{
    Result,
    output::with_suffix,
    recording::{
        clock::Clock,
        signature::{self, Numbers, Signature},
        spool::{Encoder, Spool},
        warn,
    },
    sync::lock,
};

/// By a call's numbers followed by its signature: the time of the first call, and the count.
type Counts = FxHashMap<Numbers, (u64, u64)>;

pub struct Store {
    output: PathBuf,
    mode: CaptureMode,
    clock: Clock,
    records: Mutex<Records>,
}

struct Records {
    spool: Spool,
    templates_spooled: usize,
    counts: Counts,
    has_unsaved_counts: bool,
    /// Whether the partial file is this capture's, and whether writing it has failed.
    owns_partial: bool,
    partial_failed: bool,
}

impl Records {
    fn new(output: &Path) -> Self {
        let partial = with_suffix(output, ".partial");
        let is_stream = fs::metadata(output).is_ok_and(|metadata| !metadata.is_file());
        let open = move || {
            if is_stream {
                return tempfile::tempfile();
            }
            let create = || {
                partial.parent().map_or(Ok(()), fs::create_dir_all)?;
                let mut file = File::options()
                    .read(true)
                    .write(true)
                    .create_new(true)
                    .open(&partial)?;
                file.write_all(calls::FIRST_LINE).map(|()| file)
            };
            create().or_else(|error: io::Error| {
                warn(format_args!(
                    "a kill would lose the shape capture: {}: {error}",
                    partial.display()
                ));
                tempfile::tempfile()
            })
        };
        Self {
            spool: Spool::new(open),
            templates_spooled: 0,
            counts: Counts::default(),
            has_unsaved_counts: false,
            owns_partial: false,
            partial_failed: is_stream,
        }
    }

    /// Moves aside what a killed run left, which may be the only copy of its capture.
    fn claim_partial(&mut self, partial: &Path) {
        if !std::mem::replace(&mut self.owns_partial, true)
            && partial.is_file()
            && let Some(free) = (1..)
                .map(|number| with_suffix(partial, &format!(".{number}")))
                .find(|path| !path.exists())
            && fs::rename(partial, &free).is_ok()
        {
            warn(format_args!(
                "an earlier run left {}; it is now {}",
                partial.display(),
                free.display()
            ));
        }
    }
}

impl Store {
    pub fn new(output: PathBuf, mode: CaptureMode) -> Self {
        Self {
            records: Mutex::new(Records::new(&output)),
            output,
            mode,
            clock: Clock::get(),
        }
    }

    pub fn output(&self) -> &Path {
        &self.output
    }

    fn partial(&self) -> PathBuf {
        with_suffix(&self.output, ".partial")
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let records = lock(&self.records);
        let (chunks, mut counts) = (
            records.spool.chunks().to_vec(),
            Vec::from_iter(records.counts.clone()),
        );
        drop(records);
        record::write_all(path, |visit| {
            counts.sort_unstable_by_key(|&(_, (first_ns, _))| first_ns);
            let mut templates: Vec<_> = signature::all(0).into_iter().map(Template::new).collect();
            for (mut numbers, (first_ns, count)) in counts {
                let signature = numbers.pop().unwrap_or(0);
                visit(templates[signature as usize].fill(&numbers, first_ns, Some(count)))?;
            }
            calls::in_order(&chunks, visit)
        })
    }

    /// Calls reach the partial file as they are handed in. Counts replace it.
    pub fn save_partial(&self) {
        let mut records = lock(&self.records);
        if !std::mem::take(&mut records.has_unsaved_counts) || records.partial_failed {
            return;
        }
        records.claim_partial(&self.partial());
        drop(records);
        if let Err(error) = self.write(&self.partial()) {
            lock(&self.records).partial_failed = true;
            warn(format_args!("a kill would lose the shape capture: {error}"));
        }
    }

    /// Forgets the records, and removes the partial file.
    pub fn clear(&self) {
        let mut records = lock(&self.records);
        if records.owns_partial {
            let _ = fs::remove_file(self.partial());
        }
        *records = Records::new(&self.output);
    }
}

/// One thread's part of a capture. Dropping it hands its records in.
pub struct ThreadCapture {
    store: Arc<Store>,
    thread: u32,
    clock: Clock,
    counts: Option<Counts>,
    encoder: Encoder,
    previous_ns: u64,
}

impl ThreadCapture {
    pub fn new(store: Arc<Store>, thread: u32) -> Self {
        let counts = (store.mode == CaptureMode::Counts).then(Counts::default);
        Self {
            clock: store.clock,
            store,
            thread,
            counts,
            encoder: Encoder::default(),
            previous_ns: 0,
        }
    }

    pub fn feeds(&self, store: &Arc<Store>) -> bool {
        Arc::ptr_eq(&self.store, store)
    }

    #[inline]
    pub fn record(&mut self, signature: &Signature, numbers: &mut Vec<u64>) {
        if let Some(counts) = &mut self.counts {
            numbers.push(signature.id.into());
            match counts.get_mut(&numbers[..]) {
                Some((_, count)) => *count += 1,
                None => _ = counts.insert(numbers[..].into(), (self.clock.now_ns(), 1)),
            }
            numbers.pop();
            return;
        }
        let now = self.clock.now_ns().max(self.previous_ns);
        self.encoder.put(&[
            signature.id.into(),
            now - std::mem::replace(&mut self.previous_ns, now),
        ]);
        self.encoder.put(numbers);
        if self.encoder.is_full() {
            self.hand_in();
        }
    }

    #[cold]
    pub fn hand_in(&mut self) {
        let records = &mut *lock(&self.store.records);
        for (call, (first_ns, count)) in self.counts.iter_mut().flat_map(Counts::drain) {
            let total = records.counts.entry(call).or_insert((first_ns, 0));
            *total = (total.0.min(first_ns), total.1 + count);
            records.has_unsaved_counts = true;
        }
        if std::mem::take(&mut self.previous_ns) == 0 {
            return;
        }
        records.claim_partial(&self.store.partial());
        let templates: Vec<_> = signature::all(records.templates_spooled)
            .into_iter()
            .map(Template::new)
            .collect();
        if !templates.is_empty() {
            let mut encoder = Encoder::default();
            encoder.put_bytes(&serde_json::to_vec(&templates).unwrap_or_default());
            records.spool.append(calls::TEMPLATES, &mut encoder);
            records.templates_spooled += templates.len();
        }
        records.spool.append(self.thread, &mut self.encoder);
    }
}

impl Drop for ThreadCapture {
    fn drop(&mut self) {
        self.hand_in();
    }
}
