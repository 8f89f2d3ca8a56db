//! The records of one capture, from each thread's buffer to the finished file.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rustc_hash::FxHashMap;

use super::{
    calls,
    record::{self, Template},
};
use crate::{
    Error, Result, output,
    recording::core::{
        claim::Claim,
        clock::Clock,
        partial::PartialFile,
        settings::choice,
        signature::{self, Numbers, Signature},
        spool::{Encoder, Spool},
    },
    sync::lock,
};

const WHAT: &str = "the shape capture";

choice! {
    /// What a capture's records stand for.
    CaptureMode "capture mode" {
        /// One record per call, in order.
        Calls = "calls",
        /// One record per distinct call, with a `count`.
        Counts = "counts",
    }
}

/// By a call's numbers: the time of the first call, and the count.
type Counts = FxHashMap<Numbers, (u64, u64)>;

pub struct Store {
    /// The file that was asked for. Another writer may have it.
    output: PathBuf,
    /// Until the capture is written.
    file: Mutex<Option<Claim>>,
    partial: Arc<Mutex<PartialFile>>,
    mode: CaptureMode,
    clock: Clock,
    records: Mutex<Records>,
}

struct Records {
    spool: Spool,
    templates_spooled: usize,
    /// By the signature's id.
    counts: BTreeMap<usize, Counts>,
    has_unsaved_counts: bool,
}

impl Records {
    fn new(partial: Arc<Mutex<PartialFile>>) -> Self {
        Self {
            spool: Spool::new(move || open_spool(&mut lock(&partial))),
            templates_spooled: 0,
            counts: BTreeMap::new(),
            has_unsaved_counts: false,
        }
    }
}

/// The spool of calls is the partial file, where that can be made.
fn open_spool(partial: &mut PartialFile) -> io::Result<File> {
    let create = |path: &Path| {
        output::create_folder_of(path)?;
        let mut file = File::create_new(path)?;
        file.write_all(calls::FIRST_LINE).map(|()| file)
    };
    let Some(path) = partial.claim() else {
        return tempfile::tempfile();
    };
    let created = create(path).map_err(|error| Error::io(path, error));
    created.or_else(|error| {
        partial.warn_of_failure(WHAT, error);
        tempfile::tempfile()
    })
}

impl Store {
    pub fn new(output: PathBuf, mode: CaptureMode) -> Self {
        let file = Claim::take(&output);
        let partial = Arc::new(Mutex::new(PartialFile::beside(file.path())));
        Self {
            records: Mutex::new(Records::new(partial.clone())),
            output,
            file: Mutex::new(Some(file)),
            partial,
            mode,
            clock: Clock::get(),
        }
    }

    pub fn output(&self) -> &Path {
        &self.output
    }

    /// Writes the records so far to `path`, or beside it if another writer has that file.
    pub fn save(&self, path: &Path) -> Result<()> {
        match &*lock(&self.file) {
            Some(own) if path == self.output => self.write(own.path()),
            _ => self.write(Claim::take(path).path()),
        }
    }

    fn write(&self, path: &Path) -> Result<()> {
        let records = lock(&self.records);
        let chunks = records.spool.chunks().to_vec();
        let mut counted = Vec::new();
        for (&signature, counts) in &records.counts {
            for (numbers, &(first_ns, count)) in counts {
                counted.push((first_ns, signature, numbers.clone(), count));
            }
        }
        drop(records);

        counted.sort_unstable_by_key(|&(first_ns, ..)| first_ns);
        record::write_all(path, |visit| {
            let mut templates: Vec<_> = signature::all(0).into_iter().map(Template::new).collect();
            for (first_ns, signature, numbers, count) in counted {
                visit(templates[signature].fill(&numbers, first_ns, Some(count)))?;
            }
            calls::in_order(&chunks, visit)
        })
    }

    /// Calls reach the partial file as they are handed in. Counts replace it.
    pub fn save_partial(&self) {
        if !std::mem::take(&mut lock(&self.records).has_unsaved_counts) {
            return;
        }
        let path = lock(&self.partial).claim().map(PathBuf::from);
        if let Some(Err(error)) = path.map(|path| self.write(&path)) {
            lock(&self.partial).warn_of_failure(WHAT, error);
        }
    }

    /// Forgets the records, and removes the partial file.
    pub fn clear(&self) {
        let mut records = lock(&self.records);
        lock(&self.partial).remove();
        *records = Records::new(self.partial.clone());
    }

    /// Clears it, and frees its file for other writers. A guard may keep the store itself for longer.
    pub fn close(&self) {
        self.clear();
        *lock(&self.file) = None;
    }
}

/// One thread's part of a capture. Dropping it hands its records in.
pub struct ThreadCapture {
    store: Arc<Store>,
    thread: u32,
    clock: Clock,
    /// By the signature's id. `None` in a capture of calls.
    counts: Option<Vec<Counts>>,
    encoder: Encoder,
    previous_ns: u64,
}

impl ThreadCapture {
    pub fn new(store: Arc<Store>, thread: u32) -> Self {
        let counts = (store.mode == CaptureMode::Counts).then(Vec::new);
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

    #[inline(always)]
    pub fn record(&mut self, signature: &Signature, numbers: &[u64]) {
        if let Some(by_signature) = &mut self.counts {
            let id = signature.id as usize;
            if by_signature.len() <= id {
                by_signature.resize_with(id + 1, Counts::default);
            }
            match by_signature[id].get_mut(numbers) {
                Some((_, count)) => *count += 1,
                None => _ = by_signature[id].insert(numbers.into(), (self.clock.now_ns(), 1)),
            }
            return;
        }
        let now = self.clock.now_ns().max(self.previous_ns);
        let later = now - std::mem::replace(&mut self.previous_ns, now);
        self.encoder
            .put_both(&[signature.id.into(), later], numbers);
        if self.encoder.is_full() {
            self.hand_in();
        }
    }

    #[cold]
    pub fn hand_in(&mut self) {
        let records = &mut *lock(&self.store.records);
        for (signature, counts) in self.counts.iter_mut().flatten().enumerate() {
            for (numbers, (first_ns, count)) in counts.drain() {
                let totals = records.counts.entry(signature).or_default();
                let total = totals.entry(numbers).or_insert((first_ns, 0));
                *total = (total.0.min(first_ns), total.1 + count);
                records.has_unsaved_counts = true;
            }
        }
        if std::mem::take(&mut self.previous_ns) == 0 {
            return;
        }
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
