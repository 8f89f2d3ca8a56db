//! Tuning tables: the kernel that was measured fastest, by device, op, dtype and shape.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    path::Path,
    sync::{Mutex, Once},
};

use serde::{Deserialize, Serialize};

use crate::{
    DType, DeviceId, DeviceInfo, Error, Kernel, KeyKind, OpTable, Problem, Result, Shape, cuda,
    output, recording::warn, registry, sync::lock,
};

const FORMAT: &str = "tokenspeed-tuning";
const VERSION: u64 = 1;
const VARIABLE: &str = "TOKENSPEED_KERNEL_TUNING";
const MAX_MIB: u64 = 256;

/// The winner on one problem.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tuned {
    /// The card's or processor's name.
    pub device: String,
    /// `family.mode`.
    pub op: String,
    /// The problem's dtype.
    pub dtype: DType,
    /// Its shape, as a call describes it.
    pub shape: Shape,
    /// The kernel's name.
    pub kernel: String,
    /// Its configuration; `None` for its own choice.
    pub config: Option<String>,
    /// The lowest and highest M to which it also applies, in an otherwise equal shape.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub m_range: Option<[usize; 2]>,
}

impl Tuned {
    /// `kernel` in `config` for this problem.
    pub fn new(
        device: &DeviceInfo,
        op: &OpTable,
        problem: &Problem,
        kernel: &Kernel,
        config: Option<&str>,
    ) -> Self {
        Self {
            device: device.name.clone(),
            op: op.name(),
            dtype: problem.dtype,
            shape: described(op, problem),
            kernel: kernel.name().into(),
            config: config.map(Into::into),
            m_range: None,
        }
    }

    fn key(&self) -> Key {
        (
            self.device.clone(),
            self.op.clone(),
            Problem::new(self.dtype, self.shape.clone()),
        )
    }

    /// The entry as selection looks it up, or why no call of this program could ever use it.
    fn resolve(&self) -> Result<(Key, Choice)> {
        let op = registry()?.op(&self.op)?;
        let problem = op.problem(self.dtype, &self.shape)?;
        let label = self
            .config
            .iter()
            .fold(self.kernel.clone(), |kernel, config| {
                format!("{kernel}@{config}")
            });
        let lacking = || {
            Error::invalid(format!(
                "this program has no such kernel of {} as {label:?}",
                self.op
            ))
        };
        let kernel = registry()?
            .kernel(&self.kernel)
            .ok()
            .filter(|kernel| kernel.op().is_some_and(|own| own.name() == self.op));
        let kernel = kernel.ok_or_else(lacking)?;
        let known = |wanted: &String| {
            kernel
                .configs()
                .iter()
                .copied()
                .find(|known| known == wanted)
                .ok_or_else(lacking)
        };
        let config = self.config.as_ref().map(known).transpose()?;
        if let Some([low, high]) = self.m_range
            && !m_of(&problem).is_some_and(|m| (low..=high).contains(&m))
        {
            return Err(Error::invalid(format!(
                "the m_range from {low} to {high} does not hold the M of {}",
                self.shape
            )));
        }
        let shape = described(op, &problem);
        Ok((
            (
                self.device.clone(),
                op.name(),
                Problem::new(self.dtype, shape),
            ),
            (kernel, config),
        ))
    }
}

/// The shape without the keys that only shape generated inputs, which no call describes.
fn described(op: &OpTable, problem: &Problem) -> Shape {
    let keys = op
        .keys()
        .iter()
        .filter(|key| key.kind == KeyKind::Size || key.is_option());
    let values = keys.filter_map(|key| Some((key.name, problem.shape.get(key.name)?)));
    values.fold(Shape::new(), |shape, (key, value)| shape.with(key, value))
}

type Key = (String, String, Problem);
type Choice = (&'static Kernel, Option<&'static str>);

fn m_of(problem: &Problem) -> Option<usize> {
    problem.shape.size("M").ok()
}

/// What the keys of problems that differ only in M have in common.
fn without_m(mut key: Key) -> Key {
    key.2.shape.set("M", 0_usize);
    key
}

/// An entry that applies to a range of M.
struct Ranged {
    measured_m: usize,
    range: RangeInclusive<usize>,
    choice: Choice,
}

impl Ranged {
    /// As a factor.
    fn distance_to(&self, m: usize) -> f64 {
        self.measured_m.max(m) as f64 / self.measured_m.min(m) as f64
    }
}

/// What `tokenspeed-bench tune` writes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TuningTable(Vec<Tuned>);

#[derive(Serialize, Deserialize)]
struct Stored<Entries> {
    format: String,
    version: u64,
    entries: Entries,
}

impl TuningTable {
    /// Reads a table of this or an earlier release.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        use std::io::Read;
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let read = std::fs::File::open(path)
            .and_then(|file| file.take((MAX_MIB << 20) + 1).read_to_end(&mut bytes));
        let refuse = |cause: String| Error::invalid(format!("{}: {cause}", path.display()));
        if read.map_err(|error| Error::io(path, error))? as u64 > MAX_MIB << 20 {
            return Err(refuse(format!(
                "a tuning table may take at most {MAX_MIB} MiB"
            )));
        }
        let text = output::decode_text(&bytes);
        let damaged = |error: serde_json::Error| refuse(format!("not a tuning table: {error}"));
        match serde_json::from_str::<Stored<serde::de::IgnoredAny>>(&text).map_err(damaged)? {
            Stored { format, .. } if format != FORMAT => {
                Err(refuse(format!("not a tuning table, but {format:.40?}")))
            }
            Stored {
                version: VERSION, ..
            } => Ok(Self(
                serde_json::from_str::<Stored<_>>(&text)
                    .map_err(damaged)?
                    .entries,
            )),
            Stored { version, .. } => Err(refuse(format!(
                "its version is {version}, but this release reads {VERSION}"
            ))),
        }
    }

    /// Writes it whole or not at all.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        output::write_whole(path.as_ref(), |out| {
            serde_json::to_writer_pretty(
                &mut *out,
                &Stored {
                    format: FORMAT.into(),
                    version: VERSION,
                    entries: &self.0,
                },
            )?;
            out.write_all(b"\n")
        })
    }

    /// Its entries.
    pub fn entries(&self) -> &[Tuned] {
        &self.0
    }
}

/// A new entry replaces an earlier one for its device and problem.
impl Extend<Tuned> for TuningTable {
    fn extend<I: IntoIterator<Item = Tuned>>(&mut self, entries: I) {
        let mut seen = std::collections::HashSet::new();
        self.0.extend(entries);
        self.0.reverse();
        self.0.retain(|entry| seen.insert(entry.key()));
        self.0.reverse();
    }
}

/// The table that selection follows.
struct Active {
    /// Those for this machine's devices.
    entries: Vec<Tuned>,
    choices: HashMap<Key, Choice>,
    ranges: HashMap<Key, Vec<Ranged>>,
    /// The state of the registry that those two reflect.
    generation: u64,
}

impl Active {
    /// Finds each entry's kernel. Returns why any has none.
    fn resolve(&mut self) -> Vec<Error> {
        self.generation = registry::generation();
        let mut causes = Vec::new();
        self.ranges.clear();
        for entry in &self.entries {
            let (key, choice) = match entry.resolve() {
                Ok(resolved) => resolved,
                Err(cause) => {
                    causes.push(cause);
                    continue;
                }
            };
            if let Some(([low, high], measured_m)) = entry.m_range.zip(m_of(&key.2)) {
                let ranges = self.ranges.entry(without_m(key.clone())).or_default();
                ranges.push(Ranged {
                    measured_m,
                    range: low..=high,
                    choice,
                });
            }
            self.choices.insert(key, choice);
        }
        causes
    }

    /// The problem's own entry, or else the nearest whose range holds its M.
    fn find(&self, key: Key) -> Option<Choice> {
        if let Some(choice) = self.choices.get(&key) {
            return Some(*choice);
        }
        let m = m_of(&key.2)?;
        let ranges = self.ranges.get(&without_m(key))?;
        let nearest = ranges
            .iter()
            .filter(|ranged| ranged.range.contains(&m))
            .min_by(|a, b| a.distance_to(m).total_cmp(&b.distance_to(m)))?;
        Some(nearest.choice)
    }
}

static ACTIVE: Mutex<Option<Active>> = Mutex::new(None);
static FROM_VARIABLE: Once = Once::new();

/// Makes selection follow `table` on every thread, or none, in place of `TOKENSPEED_KERNEL_TUNING`.
///
/// A table for devices that this machine lacks is ignored with a warning, and so are entries whose
/// kernel or configuration this program lacks, or whose shape their op refuses. An entry
/// takes effect if its kernel is registered later.
///
/// ```no_run
/// use tokenspeed_kernel::selection::{TuningTable, set_tuning};
/// set_tuning(Some(&TuningTable::read("tuning.json")?));
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
pub fn set_tuning(table: Option<&TuningTable>) {
    FROM_VARIABLE.call_once(|| ());
    *lock(&ACTIVE) = table.map(|table| usable(table, "the tuning table"));
    super::ranking::outdate_choices();
}

fn usable(TuningTable(entries): &TuningTable, name: &str) -> Active {
    let ids = (0..cuda::device_count().unwrap_or(0))
        .map(DeviceId::Cuda)
        .chain([DeviceId::Cpu]);
    let present: Vec<_> = ids
        .filter_map(|id| Some(DeviceInfo::query(id).ok()?.name))
        .collect();
    let own: Vec<_> = entries
        .iter()
        .filter(|entry| present.contains(&entry.device))
        .cloned()
        .collect();
    if let (Some(first), []) = (entries.first(), &own[..]) {
        warn(format_args!(
            "{name} is ignored: it is for {:?}, and this machine has {present:?}",
            first.device
        ));
    }
    let mut active = Active {
        entries: own,
        choices: HashMap::new(),
        ranges: HashMap::new(),
        generation: 0,
    };
    let causes = active.resolve();
    if let Some(first) = causes.first() {
        warn(format_args!(
            "{name} has entries that are ignored ({} in all): {first}",
            causes.len()
        ));
    }
    active
}

pub(super) fn lookup(op: &OpTable, device: &DeviceInfo, problem: &Problem) -> Option<Choice> {
    FROM_VARIABLE.call_once(|| {
        match std::env::var_os(VARIABLE)
            .filter(|path| !path.is_empty())
            .map(TuningTable::read)
        {
            Some(Ok(table)) => *lock(&ACTIVE) = Some(usable(&table, VARIABLE)),
            Some(Err(error)) => warn(format_args!("{VARIABLE} is ignored: {error}")),
            None => {}
        }
    });
    let mut active = lock(&ACTIVE);
    let active = active.as_mut()?;
    if active.generation != registry::generation() {
        // What is still unresolved has been warned of.
        active.resolve();
    }
    active.find((device.name.clone(), op.name(), problem.clone()))
}
