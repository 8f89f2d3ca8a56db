//! The Chrome trace format, with Proton's lanes and flows. Events are streamed from the spool.

use std::{
    collections::BTreeSet,
    fmt,
    io::{self, BufWriter, Write},
};

use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};

use super::{Finished, VERSION, number};
use crate::{
    Rank,
    cuda::cupti::ActivityKind,
    recording::{
        profiling::{
            recording::DEVICE_STREAM,
            tree::{Kind, NodeId, ROOT},
        },
        signature::{self, Signature},
        spool::{Decoder, damaged},
    },
};

const FIRST_STREAM_LANE: u64 = 200_000;
const LANES_PER_DEVICE: u64 = 1_000_000;

struct Microseconds(u64);

impl fmt::Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

struct Writer<'a> {
    profile: &'a Finished,
    out: BufWriter<&'a mut dyn Write>,
    signatures: Vec<&'static Signature>,
    named_lanes: BTreeSet<u64>,
    /// By node: an event up to the end of its `args`, where that is the same every time.
    openings: FxHashMap<NodeId, String>,
    /// Numbers scopes and flows alike.
    last_id: u64,
}

pub fn write<'a>(profile: &'a Finished, out: &'a mut dyn Write) -> io::Result<()> {
    let out = BufWriter::with_capacity(1 << 16, out);
    let mut writer = Writer {
        profile,
        out,
        signatures: signature::all(0),
        named_lanes: BTreeSet::new(),
        openings: FxHashMap::default(),
        last_id: 0,
    };
    let about = json!({
        "version": VERSION,
        "backend": profile.backend.name(),
        "device_shifts_ns": profile.part.leads_ns,
        "dropped_records": profile.part.dropped,
        "rank": Rank::from_env().map(|rank| rank.index),
        "pc_samples": writer.samples(),
    });
    write!(
        writer.out,
        r#"{{"baseTimeNanoseconds":{},"displayTimeUnit":"ns","tokenspeed":{about},"traceEvents":["#,
        profile.start_ns
    )?;
    write!(
        writer.out,
        "\n{}",
        json!({"args": {"name": "Trace"}, "name": "process_name", "ph": "M", "pid": 0, "tid": 0})
    )?;
    for chunk in profile.part.spool.chunks() {
        let (mut records, mut end) = (chunk.read()?, 0);
        while !records.is_empty() {
            match chunk.stream {
                DEVICE_STREAM => writer.device_work(&mut records)?,
                thread => writer.scope(thread.into(), &mut records, &mut end)?,
            }
        }
    }
    writer.out.write_all(b"\n]}\n")?;
    writer.out.flush()
}

impl Writer<'_> {
    /// The node, its parent, and so on up to the root.
    fn lineage(
        &self,
        node: NodeId,
    ) -> impl Iterator<Item = &crate::recording::profiling::tree::Node> {
        let parent =
            |&node: &NodeId| (node != ROOT).then(|| self.profile.nodes[node as usize].parent);
        std::iter::successors(Some(node), parent).map(|node| &self.profile.nodes[node as usize])
    }

    fn call_stack(&self, node: NodeId) -> Vec<&str> {
        let mut names: Vec<_> = self
            .lineage(node)
            .filter(|node| matches!(node.kind, Kind::Scope | Kind::Work(..)))
            .map(|node| &*node.name)
            .collect();
        names.reverse();
        names
    }

    fn samples(&self) -> Vec<Value> {
        let work = (0..)
            .zip(&self.profile.nodes)
            .filter(|(_, node)| matches!(node.kind, Kind::Work(..)));
        let sampled = work
            .filter_map(|(id, _)| Some((id, &self.profile.part.totals.get(&id)?.metrics)))
            .filter(|(_, metrics)| !metrics.is_empty());
        let entry = |(id, metrics): (
            NodeId,
            &std::collections::BTreeMap<std::borrow::Cow<'static, str>, f64>,
        )| {
            let metrics: Map<_, _> = metrics
                .iter()
                .map(|(name, &count)| (name.to_string(), number(count)))
                .collect();
            json!({"call_stack": self.call_stack(id), "metrics": metrics})
        };
        sampled.map(entry).collect()
    }

    /// The start of an event, with its `args` still open.
    fn opening(&self, node: NodeId, category: &str, call: Option<(&Signature, &[u64])>) -> String {
        let stack = self.call_stack(node);
        let mut args = json!({"call_stack": stack});
        if let Some((signature, numbers)) = call {
            if signature.site.is_some() {
                args["dtype"] = signature
                    .dtype
                    .map_or("unknown", crate::DType::torch_name)
                    .into();
                args["shape"] = json!(signature.shape(numbers));
            }
            let cost = signature
                .cost(numbers)
                .filter(|_| self.profile.wants_costs && category == "scope");
            let costs = cost
                .into_iter()
                .flat_map(|(name, cost)| [(name, cost.flops), ("bytes", cost.bytes)]);
            for (name, value) in signature.metrics(numbers).chain(costs) {
                let total = &mut args["metrics"][name];
                *total = number(total.as_f64().unwrap_or(0.0) + value);
            }
        }
        let mut text = format!(
            ",\n{{\"name\":{},\"cat\":\"{category}\",\"ph\":\"X\",\"pid\":0,\"args\":{args}",
            json!(stack.last())
        );
        text.pop();
        text
    }

    fn name_lane(&mut self, lane: u64, name: impl FnOnce() -> String) -> io::Result<()> {
        if self.named_lanes.insert(lane) {
            for (event, args) in [
                ("thread_name", json!({"name": name()})),
                ("thread_sort_index", json!({"sort_index": lane})),
            ] {
                write!(
                    self.out,
                    ",\n{}",
                    json!({"args": args, "name": event, "ph": "M", "pid": 0, "tid": lane})
                )?;
            }
        }
        Ok(())
    }

    fn scope(&mut self, thread: u64, records: &mut Decoder, end: &mut u64) -> io::Result<()> {
        let id = records.take()? as NodeId;
        let node = self.profile.nodes.get(id as usize).ok_or_else(damaged)?;
        let (signature, later, duration) = (
            *records.take_from(&self.signatures)?,
            records.take()?,
            records.take()?,
        );
        *end = end.checked_add(later).ok_or_else(damaged)?;
        let start = end.saturating_sub(duration);
        self.name_lane(thread, || format!("CPU Thread {thread}"))?;
        if let Kind::Shape(signature, numbers) = &node.kind {
            if !self.openings.contains_key(&id) {
                self.openings
                    .insert(id, self.opening(id, "scope", Some((signature, numbers))));
            }
            self.out.write_all(self.openings[&id].as_bytes())?;
        } else {
            let opening = self.opening(
                id,
                "scope",
                Some((signature, &records.take_many(signature.fields.len())?)),
            );
            self.out.write_all(opening.as_bytes())?;
        }
        self.last_id += 1;
        write!(
            self.out,
            r#","scope_id":{}}},"tid":{thread},"ts":{},"dur":{}}}"#,
            self.last_id,
            Microseconds(start),
            Microseconds(duration)
        )
    }

    fn device_work(&mut self, records: &mut Decoder) -> io::Result<()> {
        let [id, stream, start, duration, launcher, launched] = records.take_many(6)?[..] else {
            return Err(damaged());
        };
        let Some(&Kind::Work(kind, device)) =
            self.profile.nodes.get(id as usize).map(|node| &node.kind)
        else {
            return Err(damaged());
        };
        let start = start.saturating_add(
            self.profile
                .part
                .leads_ns
                .get(&device)
                .copied()
                .unwrap_or(0),
        );
        let (id, lane) = (
            id as NodeId,
            FIRST_STREAM_LANE + u64::from(device) * LANES_PER_DEVICE + stream % LANES_PER_DEVICE,
        );
        self.name_lane(lane, || {
            if device == 0 {
                format!("GPU Stream {stream}")
            } else {
                format!("GPU {device} Stream {stream}")
            }
        })?;
        if !self.openings.contains_key(&id) {
            let innermost = self
                .lineage(id)
                .find(|node| matches!(node.kind, Kind::Shape(..) | Kind::PooledShapes));
            let call = innermost.and_then(|node| {
                if let Kind::Shape(signature, numbers) = &node.kind {
                    Some((*signature, &numbers[..]))
                } else {
                    None
                }
            });
            let category = match kind {
                ActivityKind::Kernel => "kernel",
                ActivityKind::Memcpy => "memcpy",
                ActivityKind::Memset => "memset",
            };
            let opening = self.opening(id, category, call);
            self.openings.insert(id, opening);
        }
        write!(
            self.out,
            r#"{}}},"tid":{lane},"ts":{},"dur":{}}}"#,
            self.openings[&id],
            Microseconds(start),
            Microseconds(duration)
        )?;
        let Some(thread) = launcher.checked_sub(1) else {
            return Ok(());
        };
        self.name_lane(thread, || format!("CPU Thread {thread}"))?;
        self.last_id += 1;
        for (phase, lane, time) in [("s", thread, launched), ("f", lane, start)] {
            let (id, time) = (self.last_id, Microseconds(time));
            write!(
                self.out,
                ",\n{{\"name\":\"launch->kernel\",\"cat\":\"flow\",\"ph\":\"{phase}\",\"bp\":\"e\",\"id\":{id},\"pid\":0,\"tid\":{lane},\"ts\":{time}}}"
            )?;
        }
        Ok(())
    }
}
