//! Reading other tools' profiles, and replaying profiles.

mod generations;
mod inputs;
mod merging;
mod operators;
mod python;
mod replaying;
mod timelines;

use serde_json::{Value, json};

use crate::support::{Finished, Sandbox, list};

const QUICK: &str = "--device cpu --bench-iters 3 --warmup-iters 1 --cache warm";

/// A kernel, its shape, its calls and its microseconds.
type Line = (String, String, u64, f64);

fn line(kernel: &str, shape: &str, calls: u64, time_us: f64) -> Line {
    (kernel.into(), shape.into(), calls, time_us)
}

fn lines_of(sandbox: &Sandbox, files: &str) -> Vec<Line> {
    let run = sandbox.run(&format!(
        "plain-bench summary {files} --format json --top 100"
    ));
    let summary = run.expect(0).json();
    let to_line = |entry: &Value| {
        line(
            entry["kernel"].as_str().unwrap(),
            entry["shape"].as_str().unwrap(),
            entry["calls"].as_u64().unwrap(),
            entry["time_ns"].as_f64().unwrap() / 1e3,
        )
    };
    list(&summary["shapes"]).iter().map(to_line).collect()
}

/// What `summary` says, the longest first. `report` and `merge` must open the file too, and the
/// merged file must hold it twice.
#[track_caller]
fn summary(content: impl AsRef<[u8]>) -> Vec<Line> {
    let sandbox = Sandbox::new();
    sandbox.write("p", content);
    let lines = lines_of(&sandbox, "p");
    sandbox.run("plain-bench report p").expect(0);
    sandbox.run("plain-bench merge p p -o twice").expect(0);
    let doubled = |(kernel, shape, calls, time): &Line| line(kernel, shape, 2 * calls, 2.0 * time);
    assert_eq!(
        lines_of(&sandbox, "twice"),
        Vec::from_iter(lines.iter().map(doubled))
    );
    lines
}

fn replay(content: impl AsRef<[u8]>) -> Finished {
    let sandbox = Sandbox::new();
    sandbox.write("p", content);
    sandbox.run(&format!("plain-bench replay p {QUICK} --format json"))
}

/// Each replayed problem as `op dtype shape xCALLS`, in the order of the alphabet.
fn replayed(run: &Finished) -> Vec<String> {
    let text = |entry: &Value| {
        let text = format!(
            "{} {} {} x{}",
            entry["op"], entry["dtype"], entry["shape"], entry["calls"]
        );
        text.replace('"', "")
    };
    let mut problems = Vec::from_iter(list(&run.json()["replay"]["shapes"]).iter().map(text));
    problems.sort();
    problems
}

fn frame(name: &str, metrics: Value, children: Value) -> Value {
    json!({"frame": {"name": name, "type": "function"}, "metrics": metrics, "children": children})
}

fn work(name: &str, count: u64, time_ns: u64) -> Value {
    let metrics =
        json!({"count": count, "time (ns)": time_ns, "device_id": "0", "device_type": "CUDA"});
    frame(name, metrics, json!([]))
}

fn tree(children: Value) -> String {
    json!([frame("ROOT", json!({}), children), {}]).to_string()
}

/// A trace as PyTorch 2.11 writes it, with one thread and one stream.
#[derive(Default)]
struct Kineto {
    events: Vec<Value>,
    now_us: u64,
}

impl Kineto {
    /// An event of the host, around those that `inside` adds.
    fn host(&mut self, category: &str, name: &str, args: Value, inside: impl FnOnce(&mut Self)) {
        let start = self.now_us;
        self.now_us += 1;
        inside(self);
        self.now_us += 1;
        let duration = self.now_us - start;
        self.events.push(json!({"ph": "X", "cat": category, "name": name, "pid": 9, "tid": 9, "ts": start, "dur": duration, "args": args}));
        self.now_us += 1;
    }

    /// A kernel that runs long after its operator has returned.
    fn launch(&mut self, name: &str, duration_us: u64) {
        let id = self.events.len() + 1;
        self.host(
            "cuda_runtime",
            "cudaLaunchKernel",
            json!({"correlation": id}),
            |_| {},
        );
        let args = json!({"correlation": id, "device": 0, "stream": 7});
        self.events.push(json!({"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": 1000 * id, "dur": duration_us, "args": args}));
    }

    /// Each input is `[dims, strides]` for a tensor of `dtype`, text for a scalar, or null.
    fn operator(&mut self, name: &str, dtype: &str, inputs: Value, inside: impl FnOnce(&mut Self)) {
        let each =
            |part: &dyn Fn(&Value) -> Value| Value::from_iter(list(&inputs).iter().map(part));
        let type_of = |input: &Value| match input {
            Value::Array(tensor) => tensor.get(2).cloned().unwrap_or(dtype.into()),
            Value::String(_) => "Scalar".into(),
            _ => "".into(),
        };
        let args = json!({
            "Input Dims": each(&|input| input.get(0).cloned().unwrap_or(json!([]))),
            "Input Strides": each(&|input| input.get(1).cloned().unwrap_or(json!([]))),
            "Input type": each(&type_of),
            "Concrete Inputs": each(&|input| input.as_str().unwrap_or("").into()),
        });
        self.host("cpu_op", name, args, inside);
    }

    /// A bf16 operator that launches one kernel, `k`, of 5 us.
    fn simple(&mut self, name: &str, inputs: Value) {
        self.operator(name, "c10::BFloat16", inputs, |trace| trace.launch("k", 5));
    }

    fn text(&self) -> String {
        let base_ns = 1_700_000_000_000_000_000u64;
        json!({"schemaVersion": 1, "baseTimeNanoseconds": base_ns, "traceEvents": self.events})
            .to_string()
    }
}
