//! The Chrome trace format, with Proton's lanes and flows. Events are streamed from the spool.

use std::{
    collections::BTreeSet,
    fmt,
    io::{self, BufWriter, Write},
};

use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};

use super::{
    finished::{Finished, VERSION, number},
    lanes::StreamLanes,
};
use crate::{
    DType, DeviceInfo, Rank,
    cuda::cupti::ActivityKind,
    recording::{
        core::{
            owned_call::OwnedCall,
            signature::{self, Signature},
            spool::{Decoder, damaged},
        },
        profiling::{
            device_work::DEVICE_STREAM,
            tree::{Kind, NodeId, lineage},
        },
    },
};

const SCOPE: &str = "scope";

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
    stream_lanes: StreamLanes,
    /// By node and calls: an event up to the end of its `args`, where that is the same every time.
    openings: FxHashMap<(NodeId, Option<u64>), String>,
    /// Numbers scopes and flows alike.
    last_id: u64,
}

/// What an event says besides its lane and times.
struct Event {
    node: NodeId,
    category: &'static str,
    /// The kernel call or metrics, where the node does not have them.
    own_call: Option<OwnedCall>,
    own_name: Option<String>,
    /// The calls that it stands for, unless that is 1 for a scope, or 0 for device work.
    calls: Option<u64>,
}

pub fn write<'a>(profile: &'a Finished, out: &'a mut dyn Write) -> io::Result<()> {
    let out = BufWriter::with_capacity(1 << 16, out);
    let mut writer = Writer {
        profile,
        out,
        signatures: signature::all(0),
        named_lanes: BTreeSet::new(),
        stream_lanes: StreamLanes::default(),
        openings: FxHashMap::default(),
        last_id: 0,
    };
    let describe = |(id, info): (u32, DeviceInfo)| json!({"id": id, "name": info.name});
    let gpus = Value::from_iter(profile.gpus().into_iter().map(describe));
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
        r#"{{"baseTimeNanoseconds":{},"deviceProperties":{gpus},"displayTimeUnit":"ns","tokenspeed":{about},"traceEvents":["#,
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
    fn call_stack(&self, node: NodeId) -> Vec<&str> {
        let mut names: Vec<_> = lineage(&self.profile.nodes, node)
            .filter(|node| node.kind.is_scope() || node.kind.device().is_some())
            .map(|node| &*node.name)
            .collect();
        names.reverse();
        names
    }

    /// The innermost kernel call around the node, unless its shape was pooled.
    fn call_around(&self, node: NodeId) -> Option<&OwnedCall> {
        for outer in lineage(&self.profile.nodes, node) {
            match &outer.kind {
                Kind::Shape(call) => return Some(call),
                Kind::PooledShapes => break,
                _ => {}
            }
        }
        None
    }

    fn samples(&self) -> Vec<Value> {
        let mut samples = Vec::new();
        for (id, node) in (0..).zip(&self.profile.nodes) {
            if node.kind.device().is_some()
                && let Some(totals) = self.profile.part.totals.get(&id)
                && !totals.metrics.is_empty()
            {
                let counts = totals.metrics.iter();
                let metrics: Map<_, _> = counts
                    .map(|(name, &count)| (name.to_string(), number(count)))
                    .collect();
                samples.push(json!({"call_stack": self.call_stack(id), "metrics": metrics}));
            }
        }
        samples
    }

    /// The start of an event, with its `args` still open.
    fn opening(&self, event: &Event) -> String {
        let stack = self.call_stack(event.node);
        let mut args = json!({"call_stack": stack});
        if let Some(calls) = event.calls {
            args["calls"] = calls.into();
        }
        let call = event.own_call.as_ref();
        if let Some(OwnedCall { signature, numbers }) = call.or(self.call_around(event.node)) {
            if signature.site.is_some() {
                args["dtype"] = signature.dtype.map_or("unknown", DType::torch_name).into();
                args["shape"] = json!(signature.shape(numbers));
            }
            if event.category == SCOPE && event.calls.is_none() {
                self.add_metrics(&mut args, signature, numbers);
            }
        }

        let name = json!(event.own_name.as_deref().or(stack.last().copied()));
        let category = event.category;
        let mut text = format!(
            ",\n{{\"name\":{name},\"cat\":\"{category}\",\"ph\":\"X\",\"pid\":0,\"args\":{args}"
        );
        text.pop();
        text
    }

    fn add_metrics(&self, args: &mut Value, signature: &Signature, numbers: &[u64]) {
        let mut metrics = Vec::from_iter(signature.metrics(numbers));
        if self.profile.wants_costs
            && let Some((flops_name, cost)) = signature.cost(numbers)
        {
            metrics.extend([(flops_name, cost.flops), ("bytes", cost.bytes)]);
        }
        for (name, value) in metrics {
            let total = &mut args["metrics"][name];
            *total = number(total.as_f64().unwrap_or(0.0) + value);
        }
    }

    fn write_opening(&mut self, event: &Event) -> io::Result<()> {
        if event.own_call.is_some() {
            let opening = self.opening(event);
            return self.out.write_all(opening.as_bytes());
        }
        let key = (event.node, event.calls);
        if !self.openings.contains_key(&key) {
            self.openings.insert(key, self.opening(event));
        }
        self.out.write_all(self.openings[&key].as_bytes())
    }

    /// Closes the `args` and the event.
    fn write_times(&mut self, lane: u64, start: u64, duration: u64) -> io::Result<()> {
        let [start, duration] = [start, duration].map(Microseconds);
        write!(
            self.out,
            r#"}},"tid":{lane},"ts":{start},"dur":{duration}}}"#
        )
    }

    fn name_lane(
        &mut self,
        lane: u64,
        sort_index: u64,
        name: impl FnOnce() -> String,
    ) -> io::Result<()> {
        if !self.named_lanes.insert(lane) {
            return Ok(());
        }
        for (name, args) in [
            ("thread_name", json!({"name": name()})),
            ("thread_sort_index", json!({"sort_index": sort_index})),
        ] {
            let event = json!({"args": args, "name": name, "ph": "M", "pid": 0, "tid": lane});
            write!(self.out, ",\n{event}")?;
        }
        Ok(())
    }

    fn name_thread(&mut self, thread: u64) -> io::Result<()> {
        self.name_lane(thread, thread, || format!("CPU Thread {thread}"))
    }

    fn kind_of(&self, node: u64) -> io::Result<&Kind> {
        let node = self.profile.nodes.get(node as usize).ok_or_else(damaged)?;
        Ok(&node.kind)
    }

    fn take_call(&self, signature: u64, records: &mut Decoder) -> io::Result<OwnedCall> {
        let signature = *self
            .signatures
            .get(signature as usize)
            .ok_or_else(damaged)?;
        let numbers = records.take_many(signature.fields.len())?;
        Ok(OwnedCall { signature, numbers })
    }

    /// Reads a record as `ThreadProfile` writes it.
    fn scope(&mut self, thread: u64, records: &mut Decoder, end: &mut u64) -> io::Result<()> {
        let [node, signature_and_flag, later, duration] = records.take_array()?;
        let counts_as_call = signature_and_flag & 1 != 0;
        let mut event = Event {
            node: node as NodeId,
            category: SCOPE,
            own_call: None,
            own_name: None,
            calls: (!counts_as_call).then_some(0),
        };
        let kind = self.kind_of(node)?;
        if !matches!(kind, Kind::Shape(_)) {
            event.own_call = Some(self.take_call(signature_and_flag >> 1, records)?);
        }
        if let Kind::PooledScopes = kind {
            event.own_name = Some(records.take_text()?);
        }
        *end = end.checked_add(later).ok_or_else(damaged)?;

        self.name_thread(thread)?;
        self.write_opening(&event)?;
        self.last_id += 1;
        write!(self.out, r#","scope_id":{}"#, self.last_id)?;
        self.write_times(thread, end.saturating_sub(duration), duration)
    }

    /// Reads a record of [`DEVICE_STREAM`].
    fn device_work(&mut self, records: &mut Decoder) -> io::Result<()> {
        let [node, stream, start, duration] = records.take_array()?;
        let [launcher, launched, calls_begun, pooled_call] = records.take_array()?;
        let &Kind::Work(kind, device) = self.kind_of(node)? else {
            return Err(damaged());
        };
        let own_call =
            (pooled_call.checked_sub(1)).map(|signature| self.take_call(signature, records));
        let event = Event {
            node: node as NodeId,
            category: match kind {
                ActivityKind::Kernel => "kernel",
                ActivityKind::Memcpy => "memcpy",
                ActivityKind::Memset => "memset",
            },
            own_call: own_call.transpose()?,
            own_name: None,
            calls: (calls_begun > 0).then_some(calls_begun),
        };
        let lead = self.profile.part.leads_ns.get(&device);
        let start = start.saturating_add(lead.copied().unwrap_or(0));
        let end = start.saturating_add(duration);
        let lane = self.stream_lanes.place(device, stream, start..end);

        self.name_lane(lane.id, lane.sort_index, || lane.name())?;
        self.write_opening(&event)?;
        self.write_times(lane.id, start, duration)?;

        let Some(thread) = launcher.checked_sub(1) else {
            return Ok(());
        };
        self.name_thread(thread)?;
        self.last_id += 1;
        let id = self.last_id;
        for (phase, lane, time) in [("s", thread, launched), ("f", lane.id, start)] {
            let time = Microseconds(time);
            write!(
                self.out,
                ",\n{{\"name\":\"launch->kernel\",\"cat\":\"flow\",\"ph\":\"{phase}\",\"bp\":\"e\",\"id\":{id},\"pid\":0,\"tid\":{lane},\"ts\":{time}}}"
            )?;
        }
        Ok(())
    }
}
