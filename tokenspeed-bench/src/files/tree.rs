//! Proton's tree format, as we and every version of Proton write it.

use std::{collections::BTreeMap, ops::RangeInclusive};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::{Input, Kind, save::MAX_MIB};
use crate::Result;

/// Far above the 260 levels that our deepest tree has, and far below what the stack can take.
const MAX_NESTING: usize = 400;

/// What a count or a time may be, so that sums stay finite.
const FIGURES: RangeInclusive<f64> = 0.0..=u64::MAX as f64;

pub const TIME: &str = "time (ns)";
pub const HOST_TIME: &str = "cpu_time (ns)";
pub const IDLE: &str = "idle_before (ns)";
pub const START_UP: &str = "start_up (ns)";
pub const OVERLAP: &str = "overlap (ns)";

/// The root, and the devices, which Proton's first trees lack.
#[derive(Serialize, Deserialize)]
pub struct Tree(pub Frame, #[serde(default)] pub Value);

#[derive(Serialize, Deserialize)]
pub struct Frame {
    #[serde(default)]
    pub children: Vec<Frame>,
    pub frame: Name,
    /// Without the children's.
    #[serde(default, deserialize_with = "metrics")]
    pub metrics: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Name {
    pub name: String,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// The metrics under today's names.
fn metrics<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Value>, D::Error> {
    let mut metrics = BTreeMap::deserialize(from)?;
    // Proton's first trees have capitals.
    if metrics.contains_key("Time (ns)") && !metrics.contains_key(TIME) {
        for (old, new) in [
            ("Time (ns)", TIME),
            ("Count", "count"),
            ("DeviceType", "device_type"),
            ("DeviceId", "device_id"),
        ] {
            if let Some(value) = metrics.remove(old) {
                metrics.insert(new.to_owned(), value);
            }
        }
    }
    Ok(metrics)
}

impl Tree {
    pub fn read(input: &Input) -> Result<Self> {
        let bytes = input.bytes(MAX_MIB)?;
        let tree = match Kind::of(input)? {
            Kind::MsgpackTree => Self::from_msgpack(&bytes),
            _ => Self::from_json(&bytes),
        };
        let checked = tree.and_then(|tree| tree.0.check().map(|()| tree));
        checked.map_err(|cause| input.error(cause))
    }

    fn from_json(bytes: &[u8]) -> Result<Self, String> {
        check_nesting(bytes)?;
        let mut deserializer = serde_json::Deserializer::from_slice(bytes);
        deserializer.disable_recursion_limit();
        let tree = Self::deserialize(&mut deserializer).map_err(|error| error.to_string())?;
        deserializer.end().map_err(|error| error.to_string())?;
        Ok(tree)
    }

    fn from_msgpack(bytes: &[u8]) -> Result<Self, String> {
        let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes);
        deserializer.set_max_depth(MAX_NESTING);
        Self::deserialize(&mut deserializer)
            .map_err(|error| format!("damaged MessagePack: {error}"))
    }
}

impl Frame {
    fn check(&self) -> Result<(), String> {
        for metric in ["count", "calls", TIME, HOST_TIME, IDLE, START_UP, OVERLAP] {
            let value = self.metrics.get(metric).map(Value::as_f64);
            if value.is_some_and(|value| value.is_none_or(|value| !FIGURES.contains(&value))) {
                let name = &self.frame.name;
                return Err(format!(
                    "the {metric} of {name} is not a number from 0 up to 2^64"
                ));
            }
        }
        self.children.iter().try_for_each(Self::check)
    }

    /// Whether this frame or one below it passes the test.
    pub fn any(&self, test: impl Fn(&Self) -> bool + Copy) -> bool {
        test(self) || self.children.iter().any(|child| child.any(test))
    }

    /// Whether the tree has idle and overlapping time. It leaves out those that are 0.
    pub fn tells_gaps(&self) -> bool {
        self.any(|frame| frame.metrics.contains_key(IDLE) || frame.metrics.contains_key(OVERLAP))
    }

    /// 0 if it is missing.
    pub fn number(&self, metric: &str) -> f64 {
        let value = self.metrics.get(metric);
        value.and_then(Value::as_f64).unwrap_or(0.0)
    }
}

fn check_nesting(json: &[u8]) -> Result<(), String> {
    let mut depth = 0usize;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'\\', true) => drop(bytes.next()),
            (b'"', _) => in_string = !in_string,
            (b'[' | b'{', false) if depth == MAX_NESTING => {
                return Err(format!(
                    "nested deeper than the limit of {MAX_NESTING} levels"
                ));
            }
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}
