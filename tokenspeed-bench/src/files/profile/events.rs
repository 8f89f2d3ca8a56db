//! The events of a trace, reduced to a few dozen bytes each. Whatever repeats is kept once.

use std::{borrow::Cow, collections::BTreeMap};

use rustc_hash::FxHashMap;
use serde::{Deserialize, de::Error as _};
use serde_json::value::RawValue;

pub use super::site::{Category, Site};
use super::{
    operators,
    site::{METRICS, SITE_KEYS, STRIDES_AND_VALUES},
};
use crate::files::trace::{self, nanoseconds};

/// Our traces and Proton's have their streams on lanes from here, in one block for each device.
const FIRST_STREAM_LANE: u64 = 200_000;
const LANES_PER_DEVICE: u64 = 1_000_000;

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    ph: Option<&'a RawValue>,
    cat: Option<&'a RawValue>,
    name: Option<&'a RawValue>,
    pid: Option<&'a RawValue>,
    tid: Option<&'a RawValue>,
    ts: Option<&'a RawValue>,
    dur: Option<&'a RawValue>,
    id: Option<&'a RawValue>,
    args: Option<&'a RawValue>,
}

/// A key may come twice, which a derived struct would refuse.
struct Args<'a>(BTreeMap<Key<'a>, &'a RawValue>);

/// A bare `Cow` would always be copied.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Args<'a> {
    fn of(event: &Event<'a>) -> Self {
        let text = event.args.map_or("{}", RawValue::get);
        Self(serde_json::from_str(text).unwrap_or_default())
    }

    /// The JSON under the first of these keys that is there; empty if none is.
    fn text(&self, keys: &[&'a str]) -> &'a str {
        let value = keys
            .iter()
            .find_map(|&key| self.0.get(&Key(Cow::Borrowed(key))));
        value.map_or("", |value| value.get())
    }

    /// 0 stands for none, as it does in PyTorch's traces.
    fn id(&self, keys: &[&'a str]) -> u64 {
        trace::whole_number(self.text(keys)).unwrap_or(0)
    }
}

/// A number or a plain string, without its quotes.
fn bare(value: Option<&RawValue>) -> &str {
    value.map_or("", |value| value.get().trim_matches('"'))
}

impl Category {
    fn of(event: &Event<'_>) -> Option<Self> {
        const NAMES: [(&str, Category); 14] = [
            ("kernel", Category::Work),
            ("scope", Category::Scope),
            ("cpu_op", Category::Operator),
            ("cuda_runtime", Category::Launch),
            ("cuda_driver", Category::Launch),
            ("xpu_runtime", Category::Launch),
            ("runtime", Category::Launch),
            ("memcpy", Category::Work),
            ("memset", Category::Work),
            ("gpu_memcpy", Category::Work),
            ("gpu_memset", Category::Work),
            ("metric", Category::Scope),
            ("operator", Category::Operator),
            ("user_annotation", Category::Annotation),
        ];
        let name = bare(event.cat);
        let known = NAMES
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name));
        match (known, bare(event.pid)) {
            (Some((_, category)), _) => Some(*category),
            // `merge` appends to the name of a process.
            (None, pid) if pid.starts_with("CPU functions") || pid.starts_with("CPU Functions") => {
                Some(Self::Operator)
            }
            (None, pid) if pid.starts_with("CUDA functions") => Some(Self::DeviceRange),
            (None, _) => None,
        }
    }
}

/// An instant on a thread or a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    pub lane: u32,
    pub time: i64,
}

/// Times are nanoseconds.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: i64,
    pub end: i64,
    pub lane: u32,
    pub site: u32,
}

impl Span {
    pub fn point(&self) -> Point {
        Point {
            lane: self.lane,
            time: self.start,
        }
    }
}

pub struct Work {
    pub span: Span,
    pub device: u32,
    pub correlation: u64,
    pub external_id: u64,
}

#[derive(Default)]
pub struct Events {
    pub sites: Vec<Site>,
    /// Scopes and operators.
    pub host: Vec<Span>,
    pub work: Vec<Work>,
    /// By correlation id.
    pub launches: Vec<(u64, Point)>,
    /// Where operators start, by external id.
    pub operators: Vec<(u64, Point)>,
    pub flow_starts: Vec<(u64, Point)>,
    pub flow_ends: Vec<(Point, u64)>,
    /// Device work with a negative duration, which some versions of ROCm report, or with no end.
    pub untimed_work: u64,
    /// That of the first event that is neither work, a launch, a scope nor an operator.
    pub other_category: Option<String>,
    /// Whether operators are numbered. A PyTorch that does so also marks its annotations.
    pub has_event_indices: bool,
    /// For each lane, the start and text of each `B` event whose `E` has not come yet.
    begun: FxHashMap<u32, Vec<(i64, String)>>,
    site_ids: Ids,
    lane_ids: Ids,
    device_ids: Ids,
}

/// Numbers lists of texts in the order in which they first come.
#[derive(Default)]
struct Ids {
    ids: FxHashMap<String, u32>,
    key: String,
}

impl Ids {
    fn of<'a>(&mut self, parts: impl IntoIterator<Item = &'a str>) -> u32 {
        self.key.clear();
        for part in parts {
            self.key.extend([part, "\0"]);
        }
        if let Some(&id) = self.ids.get(&self.key) {
            return id;
        }
        let id = self.ids.len() as u32;
        self.ids.insert(self.key.clone(), id);
        id
    }
}

impl Events {
    pub fn add(&mut self, text: &str) -> serde_json::Result<()> {
        let event: Event<'_> = serde_json::from_str(text)?;
        match bare(event.ph) {
            "X" => self.add_span(&event, nanoseconds(bare(event.dur)))?,
            "B" => self.begin(&event, text),
            "E" => self.end(&event)?,
            phase @ ("s" | "f") => self.add_flow(&event, phase == "s"),
            _ => {}
        }
        Ok(())
    }

    /// Counts the device work that has begun and never ended.
    pub fn finish(&mut self) {
        for (_, text) in std::mem::take(&mut self.begun).into_values().flatten() {
            let event = serde_json::from_str(&text).ok();
            let category = event.as_ref().and_then(Category::of);
            self.untimed_work += u64::from(category == Some(Category::Work));
        }
    }

    fn begin(&mut self, event: &Event<'_>, text: &str) {
        if let Some(Point { lane, time }) = self.point(event) {
            let begun = self.begun.entry(lane).or_default();
            begun.push((time, text.into()));
        }
    }

    /// An `E` event ends the latest `B` event of its lane.
    fn end(&mut self, event: &Event<'_>) -> serde_json::Result<()> {
        let Some(end) = self.point(event) else {
            return Ok(());
        };
        let Some((start, text)) = self.begun.get_mut(&end.lane).and_then(Vec::pop) else {
            return Ok(());
        };
        self.add_span(&serde_json::from_str(&text)?, Some(end.time - start))
    }

    fn point(&mut self, event: &Event<'_>) -> Option<Point> {
        Some(Point {
            time: nanoseconds(bare(event.ts))?,
            lane: self.lane_ids.of([bare(event.pid), bare(event.tid)]),
        })
    }

    fn add_flow(&mut self, event: &Event<'_>, is_start: bool) {
        // These join two host events, and number themselves apart from launches.
        if matches!(
            bare(event.cat),
            "fwdbwd" | "forward_backward" | "tokenspeed.proton"
        ) {
            return;
        }
        let (Some(id), Some(point)) = (trace::whole_number(bare(event.id)), self.point(event))
        else {
            return;
        };
        if is_start {
            self.flow_starts.push((id, point));
        } else {
            self.flow_ends.push((point, id));
        }
    }

    fn add_span(&mut self, event: &Event<'_>, duration: Option<i64>) -> serde_json::Result<()> {
        let invalid = |cause| Err(serde_json::Error::custom(cause));
        let Some(category) = Category::of(event) else {
            self.other_category
                .get_or_insert_with(|| bare(event.cat).into());
            return Ok(());
        };
        let is_work = matches!(category, Category::Work | Category::DeviceRange);
        let (point, duration) = match (self.point(event), duration) {
            (Some(point), Some(duration @ 0..)) => (point, duration),
            // A host event that was still open when the profile stopped has no duration, or -1.
            _ if !is_work => return Ok(()),
            (Some(_), Some(_)) => {
                self.untimed_work += 1;
                return Ok(());
            }
            (None, _) => return invalid("an event's ts must be a number"),
            (_, None) => return invalid("an event's dur must be a number from 0 up"),
        };
        let args = Args::of(event);
        let correlation = args.id(&["correlation"]);
        if category == Category::Launch {
            self.launches.push((correlation, point));
            return Ok(());
        }

        let span = Span {
            start: point.time,
            end: point.time + duration,
            lane: point.lane,
            site: self.site(category, event, &args),
        };
        let external_id = args.id(&["External id", "external id"]);
        if is_work {
            let device = self.device(event, &args, span.site);
            self.work.push(Work {
                span,
                device,
                correlation,
                external_id,
            });
        } else {
            self.host.push(span);
            self.has_event_indices |= !args.text(&["Ev Idx"]).is_empty();
            if external_id != 0 {
                self.operators.push((external_id, point));
            }
        }
        Ok(())
    }

    fn site(&mut self, category: Category, event: &Event<'_>, args: &Args<'_>) -> u32 {
        let name = event.name.map_or("", RawValue::get);
        let mut parts = SITE_KEYS.map(|keys| args.text(keys));
        // Our own metrics may differ at every call, and hold no sizes.
        if bare(event.cat) != "metric" {
            parts[METRICS] = "";
        }
        // So may the scalars of an operator such as `aten::slice`.
        if !operators::may_be_op(name) {
            parts[STRIDES_AND_VALUES].fill("");
        }
        let kind = [bare(event.cat), bare(event.pid), name];
        let id = self.site_ids.of(kind.into_iter().chain(parts));
        if id as usize == self.sites.len() {
            self.sites.push(Site::new(category, name, parts));
        }
        id
    }

    fn device(&mut self, event: &Event<'_>, args: &Args<'_>, site: u32) -> u32 {
        let site = &self.sites[site as usize];
        let lane = bare(event.tid);
        let block = lane.parse::<u64>().ok().filter(|_| site.stack.is_some());
        // A copy between two GPUs names the one that does it `inDevice`.
        let ordinal = match (block, args.text(&["device", "inDevice"])) {
            _ if site.category == Category::DeviceRange => Cow::from(lane),
            (Some(lane), "") => {
                let ordinal = lane.saturating_sub(FIRST_STREAM_LANE) / LANES_PER_DEVICE;
                ordinal.to_string().into()
            }
            (_, stated) => stated.into(),
        };
        self.device_ids.of([bare(event.pid), &ordinal])
    }
}
