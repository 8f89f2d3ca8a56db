//! Time by kernel and shape, from a profile in any of its formats: ours, or Proton's own.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tokenspeed_kernel::{DType, Shape};

use super::{Input, Kind, save::MAX_MIB, trace};
use crate::Result;

/// Far above the 260 levels that our deepest tree has, and far below what the stack can take.
const MAX_NESTING: usize = 400;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub calls: u64,
    pub time_ns: f64,
}

#[derive(Default)]
pub struct Profile {
    /// By kernel, then shape. A kernel's time leaves out the kernels that it calls. Device work
    /// outside any kernel's scope stands under its own name.
    pub usage: BTreeMap<(String, String), Usage>,
    pub dropped_records: u64,
}

impl Profile {
    /// Adds the file to what is there.
    pub fn read(&mut self, input: &Input) -> Result<()> {
        let (root, _devices): (Frame, serde::de::IgnoredAny) = match Kind::of(input)? {
            Kind::Trace => return self.read_trace(input),
            Kind::Tree => {
                let bytes = input.bytes(MAX_MIB)?;
                check_nesting(&bytes).map_err(|cause| input.error(cause))?;
                let mut deserializer = serde_json::Deserializer::from_slice(&bytes);
                deserializer.disable_recursion_limit();
                Deserialize::deserialize(&mut deserializer)
                    .and_then(|tree| deserializer.end().map(|()| tree))
                    .map_err(|error| input.error(error))?
            }
            Kind::MsgpackTree => {
                let bytes = input.bytes(MAX_MIB)?;
                let mut deserializer = rmp_serde::Deserializer::from_read_ref(&bytes);
                deserializer.set_max_depth(MAX_NESTING);
                Deserialize::deserialize(&mut deserializer)
                    .map_err(|error| input.error(format_args!("damaged MessagePack: {error}")))?
            }
            other => {
                return Err(input.error(format_args!("this is {}, not a profile", other.name())));
            }
        };
        self.dropped_records = self
            .dropped_records
            .saturating_add(root.number("dropped_records").unwrap_or(0.0) as u64);
        root.check().map_err(|cause| input.error(cause))?;
        root.children
            .iter()
            .for_each(|frame| self.add_frame(frame, None));
        Ok(())
    }

    pub fn total_ns(&self) -> f64 {
        self.usage.values().map(|usage| usage.time_ns).sum()
    }

    /// The longest first.
    pub fn by_kernel(&self) -> Vec<(&str, Usage)> {
        let mut kernels = BTreeMap::<&str, Usage>::new();
        self.usage
            .iter()
            .for_each(|((kernel, _), usage)| kernels.entry(kernel).or_default().add(*usage));
        let mut kernels = Vec::from_iter(kernels);
        kernels.sort_by(|a, b| b.1.time_ns.total_cmp(&a.1.time_ns));
        kernels
    }

    fn add(&mut self, (kernel, shape): (&str, &str), calls: u64, time_ns: f64) {
        if calls > 0 || time_ns != 0.0 {
            self.usage
                .entry((kernel.into(), shape.into()))
                .or_default()
                .add(Usage { calls, time_ns });
        }
    }

    fn add_frame(&mut self, frame: &Frame, owner: Option<(&str, &str)>) {
        let name = frame.frame.name.as_str();
        let shape = name
            .strip_prefix('<')
            .and_then(|name| name.strip_suffix('>'))
            .filter(|_| name != "<graph>");
        let is_host = frame
            .metrics
            .get("device_type")
            .is_some_and(|device| device == "CPU");
        let is_work = !is_host
            && shape.is_none()
            && frame.children.is_empty()
            && frame.metrics.contains_key("device_type");
        let (count, time_ns) = (
            frame.number("count").unwrap_or(0.0) as u64,
            frame.number("time (ns)").unwrap_or(0.0),
        );
        let has_shapes = frame
            .children
            .iter()
            .any(|child| child.frame.name.starts_with('<'));
        let (owner, calls) = match (owner, shape) {
            (Some((kernel, "")), Some(shape)) => (
                Some((kernel, shape)),
                frame.number("calls").map_or(count, |calls| calls as u64),
            ),
            (None, _) if is_work => (Some((name, "")), count),
            _ if is_work => (owner, 0),
            _ if has_shapes
                && name.contains('.')
                && !frame.metrics.contains_key("calls")
                && count == 0 =>
            {
                (Some((name, "")), 0)
            }
            // Proton does not count scopes: the kernel that ran most often inside stands for the calls.
            _ if is_kernel_scope(name) && !is_host => (
                Some((name, "")),
                frame
                    .children
                    .iter()
                    .filter_map(|child| child.number("count"))
                    .fold(0.0, f64::max) as u64,
            ),
            _ => (owner, 0),
        };
        owner
            .into_iter()
            .for_each(|owner| self.add(owner, calls, time_ns));
        frame
            .children
            .iter()
            .for_each(|child| self.add_frame(child, owner));
    }

    fn read_trace(&mut self, input: &Input) -> Result<()> {
        let (mut on_host, mut on_device, mut has_device_work) =
            (Self::default(), Self::default(), false);
        // By lane: start and duration of the kernel calls that no later one has been seen to enclose.
        let mut inner = BTreeMap::<String, Vec<(f64, f64)>>::new();
        let header = trace::read_events(input, |event| {
            let event = Value::Object(event);
            if event["ph"] != "X" {
                return Ok(());
            }
            let time_ns = event["dur"]
                .as_f64()
                .filter(|time| *time >= 0.0)
                .ok_or("an event's dur must be a number from 0 up")?
                * 1e3;
            let (args, name) = (&event["args"], event["name"].as_str().unwrap_or_default());
            let stack = args["call_stack"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str);
            let (kernel, shape) = (
                stack.rev().find(|name| is_kernel_scope(name)),
                shape_of(args),
            );
            if matches!(
                event["cat"].as_str(),
                Some("kernel" | "memcpy" | "memset" | "gpu_memcpy" | "gpu_memset")
            ) {
                has_device_work = true;
                on_device.add(
                    (kernel.unwrap_or(name), &shape),
                    kernel.is_none().into(),
                    time_ns,
                );
            } else if let Some(kernel) = if args["dtype"].is_string() {
                Some(name)
            } else {
                kernel.filter(|kernel| name.starts_with(kernel))
            } {
                // Our scopes are written as they close, so those inside come just before.
                let (start, lane) = (
                    event["ts"].as_f64().unwrap_or(0.0),
                    inner
                        .entry(format!("{} {}", event["pid"], event["tid"]))
                        .or_default(),
                );
                let enclosed = lane
                    .iter()
                    .rev()
                    .take_while(|(inner_start, _)| *inner_start >= start)
                    .count();
                let inner_ns: f64 = lane
                    .drain(lane.len() - enclosed..)
                    .map(|(_, time_ns)| time_ns)
                    .sum();
                lane.push((start, time_ns));
                on_host.add((kernel, &shape), 1, (time_ns - inner_ns).max(0.0));
                on_device.add((kernel, &shape), 1, 0.0);
            }
            Ok(())
        })?;
        let about = header.get("tokenspeed").unwrap_or(&Value::Null);
        self.dropped_records = self
            .dropped_records
            .saturating_add(about["dropped_records"].as_u64().unwrap_or(0));
        for (key, usage) in if has_device_work {
            on_device.usage
        } else {
            on_host.usage
        } {
            self.usage.entry(key).or_default().add(usage);
        }
        Ok(())
    }
}

impl Usage {
    fn add(&mut self, other: Self) {
        *self = Self {
            calls: self.calls.saturating_add(other.calls),
            time_ns: self.time_ns + other.time_ns,
        };
    }
}

#[derive(Deserialize)]
struct Frame {
    frame: Name,
    #[serde(default)]
    metrics: BTreeMap<String, Value>,
    #[serde(default)]
    children: Vec<Frame>,
}

#[derive(Deserialize)]
struct Name {
    name: String,
}

impl Frame {
    fn check(&self) -> Result<(), String> {
        let is_bad = |metric: &&str| {
            self.metrics.contains_key(*metric)
                && self.number(metric).is_none_or(|value| value < 0.0)
        };
        match ["count", "calls", "time (ns)"].into_iter().find(is_bad) {
            Some(metric) => Err(format!(
                "the {metric} of {} is not a number from 0 up",
                self.frame.name
            )),
            None => self.children.iter().try_for_each(Self::check),
        }
    }

    fn number(&self, metric: &str) -> Option<f64> {
        self.metrics.get(metric)?.as_f64()
    }
}

/// `family.mode[kernel]`.
fn is_kernel_scope(name: &str) -> bool {
    name.ends_with(']') && name.split_once('[').is_some_and(|(op, _)| op.contains('.'))
}

/// As a tree names it.
fn shape_of(args: &Value) -> String {
    let Ok(shape) = Shape::deserialize(&args["shape"]) else {
        return String::new();
    };
    match (
        args["dtype"]
            .as_str()
            .and_then(|dtype| dtype.parse::<DType>().ok()),
        shape.is_empty(),
    ) {
        (Some(dtype), false) => format!("{dtype}: {shape}"),
        (Some(dtype), true) => dtype.to_string(),
        (None, false) => shape.to_string(),
        (None, true) => "no shape".into(),
    }
}

fn check_nesting(json: &[u8]) -> Result<(), String> {
    let (mut depth, mut in_string, mut bytes) = (0usize, false, json.iter());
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
