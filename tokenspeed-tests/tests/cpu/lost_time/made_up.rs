//! Profiles and saves with made-up times, so that every figure is certain, and reading a report.

use serde_json::{Value, json};

use crate::support::Sandbox;

pub const CARD: &str = "NVIDIA H100";
/// With `PEAK_GB_S`, each problem's floor is 10 µs.
const BYTES: f64 = 30e6;
const PEAK_GB_S: f64 = 3000.0;

pub fn node(name: &str, metrics: Value, children: Vec<Value>) -> Value {
    json!({"frame": {"name": name}, "metrics": metrics, "children": children})
}

pub fn scope(name: &str, calls: u64, children: Vec<Value>) -> Value {
    node(name, json!({"calls": calls, "cpu_time (ns)": 1}), children)
}

/// A GPU kernel. Each time is of one launch.
pub fn work(name: &str, count: u64, us: f64, idle_us: f64, overlap_us: f64) -> Value {
    let all_ns = |us: f64| (us * 1e3 * count as f64).round();
    let metrics = json!({
        "count": count, "device_type": "CUDA", "time (ns)": all_ns(us),
        "idle_before (ns)": all_ns(idle_us), "overlap (ns)": all_ns(overlap_us),
    });
    node(name, metrics, vec![])
}

pub fn shape_name(m: u64) -> String {
    format!("<bf16: K=64, M={m}, N=64>")
}

/// The calls of the product `kernel` on M rows.
pub fn mm_of(kernel: &str, m: u64, work: Value) -> Value {
    let calls = work["metrics"]["count"].as_u64().unwrap();
    let shape = scope(&shape_name(m), calls, vec![work]);
    node(&format!("gemm.mm[{kernel}]"), json!({}), vec![shape])
}

/// 1000 calls with no gaps, so that µs a call are ms in all.
pub fn mm(kernel: &str, m: u64, us: f64) -> Value {
    mm_of(kernel, m, work("launch", 1000, us, 0.0, 0.0))
}

/// Calls that the host timed.
pub fn on_host(name: &str, count: u64, us: f64, children: Vec<Value>) -> Value {
    let time_ns = us * 1e3 * count as f64;
    let metrics = json!({"count": count, "device_type": "CPU", "time (ns)": time_ns});
    node(name, metrics, children)
}

pub fn tree_on(devices: Value, children: Vec<Value>) -> String {
    json!([node("ROOT", json!({}), children), devices]).to_string()
}

pub fn tree(children: Vec<Value>) -> String {
    tree_on(json!({}), children)
}

/// A steady product on M rows that passed.
pub fn case(kernel: &str, m: u64, us: f64) -> Value {
    json!({
        "kernel": kernel, "solution": "s", "family": "gemm", "mode": "mm", "dtype": "torch.bfloat16",
        "shape": {"K": 64, "M": m, "N": 64}, "outcome": "passed", "is_baseline": false,
        "timestamp": "2026-01-01T00:00:00",
        "environment": {"device": CARD, "platform": "nvidia:9.0"},
        "cost": {"flops": 1e6, "bytes": BYTES},
        "roofline": {"peak_tflops": 900.0, "peak_gb_s": PEAK_GB_S, "impossible_below_us": 8.0},
        "latency": {"p50": us, "p90": us, "p99": us, "min": us, "max": us, "count": 3},
        "timing": {"timer": "cupti", "cache": "cold", "notes": [], "samples_us": [us, us, us]},
    })
}

/// The case with another value at a JSON pointer.
pub fn with(mut case: Value, pointer: &str, value: impl Into<Value>) -> Value {
    *case.pointer_mut(pointer).unwrap() = value.into();
    case
}

pub fn save(results: &[Value]) -> String {
    json!({"format": "tokenspeed-bench", "version": 1, "results": results}).to_string()
}

pub struct Report(pub String);

impl Report {
    /// Takes the files' names and contents.
    pub fn of(files: &[(&str, &str)]) -> Self {
        let sandbox = Sandbox::new();
        let mut line = "plain-bench report".to_owned();
        for (name, content) in files {
            std::fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
            sandbox.write(name, content);
            line += &format!(" {name}");
        }
        sandbox.run(&line).expect(0);
        Self::read(&sandbox)
    }

    pub fn read(sandbox: &Sandbox) -> Self {
        Self(std::fs::read_to_string(sandbox.path("report.html")).unwrap())
    }

    pub fn of_run(profile: &str, results: &[Value]) -> Self {
        Self::of(&[("profile", profile), ("run.json", &save(results))])
    }

    /// The text before the table of contents.
    pub fn conclusion(&self) -> String {
        let (_, body) = self.0.split_once("</h1>").unwrap();
        text_of(body.split_once("<nav").unwrap().0)
    }

    #[track_caller]
    pub fn concludes(self, text: &str) -> Self {
        let conclusion = self.conclusion();
        assert!(conclusion.contains(text), "no {text:?} in:\n{conclusion}");
        self
    }

    /// Anywhere on the page. A table's cells are one space apart.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let all = text_of(self.0.split_once("</h1>").unwrap().1);
        assert!(all.contains(text), "no {text:?} in:\n{all}");
        self
    }

    #[track_caller]
    pub fn omits(self, text: &str) -> Self {
        assert!(!self.0.contains(text), "{text:?} in:\n{}", text_of(&self.0));
        self
    }
}

fn text_of(html: &str) -> String {
    let html = html.replace("<wbr>", "");
    let pieces = html
        .split('<')
        .map(|piece| piece.split_once('>').map_or(piece, |(_, text)| text));
    let words = Vec::from_iter(pieces.flat_map(str::split_whitespace));
    words.join(" ").replace("&#39;", "'")
}
