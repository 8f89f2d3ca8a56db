//! Reading trees: ours, and those of every Proton since Triton 3.0.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de::IgnoredAny};
use serde_json::Value;

use super::{
    About, Call, Clock,
    call::{is_kernel_scope, names_sizes, parse_shape_text},
    call_tree::{CallTree, Label, NodeId, ROOT},
};
use crate::{
    Result,
    files::{Input, save::MAX_MIB},
};

/// Far above the 260 levels that our deepest tree has, and far below what the stack can take.
const MAX_NESTING: usize = 400;

const TIME: &str = "time (ns)";
const HOST_TIME: &str = "cpu_time (ns)";
const IDLE: &str = "idle_before (ns)";
const OVERLAP: &str = "overlap (ns)";

/// The root, and the devices, which Proton's first trees lack.
#[derive(Deserialize)]
struct Document(Frame, #[serde(default)] IgnoredAny);

#[derive(Deserialize)]
struct Frame {
    frame: Name,
    #[serde(default, deserialize_with = "metrics")]
    metrics: BTreeMap<String, Value>,
    #[serde(default)]
    children: Vec<Frame>,
}

#[derive(Deserialize)]
struct Name {
    name: String,
}

/// The metrics under today's names.
fn metrics<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Value>, D::Error> {
    let mut metrics = BTreeMap::deserialize(from)?;
    // Triton 3.0 and 3.1 have capitals.
    if metrics.contains_key("Time (ns)") && !metrics.contains_key(TIME) {
        for (old, new) in [
            ("Time (ns)", TIME),
            ("Count", "count"),
            ("DeviceType", "device_type"),
        ] {
            if let Some(value) = metrics.remove(old) {
                metrics.insert(new.to_owned(), value);
            }
        }
    }
    Ok(metrics)
}

pub fn read_json(input: &Input, tree: &mut CallTree) -> Result<About> {
    let bytes = input.bytes(MAX_MIB)?;
    check_nesting(&bytes).map_err(|cause| input.error(cause))?;
    let mut deserializer = serde_json::Deserializer::from_slice(&bytes);
    deserializer.disable_recursion_limit();
    let document = Document::deserialize(&mut deserializer).map_err(|error| input.error(error))?;
    deserializer.end().map_err(|error| input.error(error))?;
    add(&document.0, tree).map_err(|cause| input.error(cause))
}

pub fn read_msgpack(input: &Input, tree: &mut CallTree) -> Result<About> {
    let bytes = input.bytes(MAX_MIB)?;
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(&bytes);
    deserializer.set_max_depth(MAX_NESTING);
    let document = Document::deserialize(&mut deserializer)
        .map_err(|error| input.error(format_args!("damaged MessagePack: {error}")))?;
    add(&document.0, tree).map_err(|cause| input.error(cause))
}

fn add(root: &Frame, tree: &mut CallTree) -> Result<About, String> {
    root.check()?;
    for frame in &root.children {
        frame.add_to(tree, ROOT, "");
    }
    let clock = if root.children.iter().any(|top| top.any(Frame::is_work)) {
        Some(Clock::Gpu)
    } else {
        root.any(Frame::is_host).then_some(Clock::Host)
    };
    Ok(About {
        tells_idle: root.any(|frame| frame.metrics.contains_key(IDLE)),
        tells_overlap: root.any(|frame| frame.metrics.contains_key(OVERLAP)),
        clock,
        dropped_records: root.number("dropped_records") as u64,
    })
}

impl Frame {
    fn check(&self) -> Result<(), String> {
        for metric in ["count", "calls", TIME, HOST_TIME, IDLE, OVERLAP] {
            let value = self.metrics.get(metric).map(Value::as_f64);
            if value.is_some_and(|value| value.is_none_or(|value| value < 0.0)) {
                let name = &self.frame.name;
                return Err(format!("the {metric} of {name} is not a number from 0 up"));
            }
        }
        self.children.iter().try_for_each(Self::check)
    }

    /// Whether this frame or one below it passes the test.
    fn any(&self, test: fn(&Self) -> bool) -> bool {
        test(self) || self.children.iter().any(|child| child.any(test))
    }

    fn number(&self, metric: &str) -> f64 {
        let value = self.metrics.get(metric);
        value.and_then(Value::as_f64).unwrap_or(0.0)
    }

    fn is_host(&self) -> bool {
        self.metrics
            .get("device_type")
            .is_some_and(|kind| kind == "CPU")
    }

    /// With PC sampling, a GPU kernel has its source lines as children.
    fn is_work(&self) -> bool {
        let is_timed = self.metrics.contains_key(TIME) && !self.is_host();
        is_timed && self.number(TIME) + self.number("count") > 0.0
    }

    /// Proton does not count scopes.
    fn calls(&self) -> Option<u64> {
        let metric = if self.is_host() || self.is_work() {
            "count"
        } else {
            "calls"
        };
        let is_counted = self.metrics.contains_key(metric);
        is_counted.then(|| self.number(metric) as u64)
    }

    /// The label of a child of the kernel's scope `scope`, if this is one of its shapes.
    fn shape_label(&self, scope: &str) -> Option<Label> {
        let text = self.frame.name.strip_prefix('<')?.strip_suffix('>')?;
        let mut call = Call::of_scope(scope);
        if text != "other shapes" {
            let (dtype, shape) = parse_shape_text(text)?;
            call.dtype = dtype;
            call.shape = Some(shape);
        }
        Some(Label {
            shape: text.into(),
            ..Label::kernel(scope, call)
        })
    }

    /// Whether this scope stands for one problem, so that its work is kept apart from other scopes'.
    fn is_problem(&self) -> bool {
        let is_cost = |name: &String| name == "bytes" || name.starts_with("flops");
        names_sizes(&self.frame.name) || self.metrics.keys().any(is_cost)
    }

    /// `problem` names the innermost scope around this frame that [is one](Self::is_problem).
    fn add_to(&self, tree: &mut CallTree, parent: NodeId, problem: &str) {
        let name = self.frame.name.as_str();
        let may_be_kernel = self.calls().is_none();
        let mut others = Vec::new();
        for child in &self.children {
            match child.shape_label(name).filter(|_| name.contains('.')) {
                Some(label) => {
                    let node = child.add_own(tree, parent, label);
                    for inner in &child.children {
                        inner.add_to(tree, node, problem);
                    }
                }
                None => others.push(child),
            }
        }

        let is_kernel = may_be_kernel && is_kernel_scope(name);
        let label = if self.is_work() {
            Label::work(name, problem)
        } else if is_kernel {
            Label::kernel(name, Call::of_scope(name))
        } else {
            Label::scope(name)
        };
        let node = self.add_own(tree, parent, label);
        if is_kernel {
            // The GPU kernel that ran most often inside stands for the calls.
            let counts = others.iter().filter_map(|child| child.calls());
            let calls = &mut tree.node_mut(node).usage.calls;
            *calls = calls.saturating_add(counts.max().unwrap_or(0));
        }
        let problem = if self.is_problem() { name } else { problem };
        for child in others {
            child.add_to(tree, node, problem);
        }
    }

    fn add_own(&self, tree: &mut CallTree, parent: NodeId, label: Label) -> NodeId {
        let id = tree.labelled_child(parent, label);
        let node = tree.node_mut(id);
        node.usage.add(super::Usage {
            calls: self.calls().unwrap_or(0),
            time_ns: self.number(TIME),
            idle_ns: self.number(IDLE),
            overlap_ns: self.number(OVERLAP),
        });
        // Proton's has the children's time in it, and comes without calls.
        if self.calls().is_some() {
            node.spare_host_ns += self.number(HOST_TIME);
        }
        id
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
