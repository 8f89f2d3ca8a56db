//! Running the test programs, and reading what they write.
#![allow(dead_code, reason = "the CPU and GPU tests each use a part")]

pub mod draws;
pub mod epilogues;
pub mod four_bits;
pub mod layouts;
pub mod ops;
pub mod server;
pub mod verdicts;

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

/// A folder to run programs in.
pub struct Sandbox(tempfile::TempDir);

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Finished {
    #[track_caller]
    pub fn expect(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.out.contains(text) || self.err.contains(text),
            "no {text:?} in:\n{}\n{}",
            self.out,
            self.err
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out)
            .unwrap_or_else(|error| panic!("{error}:\n{}\n{}", self.out, self.err))
    }

    pub fn warnings(&self) -> usize {
        self.err.matches("warning").count()
    }
}

/// Programs lie where cargo put them, or in `dist` one folder above the test.
pub fn program(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let folder = test.parent().unwrap();
    match folder.ends_with("tests") {
        true => folder.with_file_name(name),
        false => Path::new(env!("CARGO_BIN_EXE_workload")).with_file_name(name),
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is like a shell's: variables, a program and its arguments, split at spaces.
    /// `@` at the start of a variable stands for `TOKENSPEED_KERNEL_`.
    pub fn command(&self, line: &str) -> Command {
        let words: Vec<_> = line.split_whitespace().collect();
        let (variables, words) =
            words.split_at(words.iter().position(|word| !word.contains('=')).unwrap());
        let mut command = Command::new(program(words[0]));
        command
            .args(&words[1..])
            .current_dir(self.0.path())
            .env("TMPDIR", self.0.path())
            .stdin(Stdio::null());
        command.env_remove("RUST_BACKTRACE");
        for (name, value) in variables
            .iter()
            .filter_map(|variable| variable.split_once('='))
        {
            command.env(name.replace('@', "TOKENSPEED_KERNEL_"), value);
        }
        command
    }

    pub fn run(&self, line: &str) -> Finished {
        finish(&mut self.command(line))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    #[track_caller]
    pub fn json(&self, name: &str) -> Value {
        read_json(&self.path(name))
    }

    pub fn files(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .0
            .path()
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }
}

pub fn finish(command: &mut Command) -> Finished {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished {
        status: output.status.code(),
        out: text(&output.stdout),
        err: text(&output.stderr),
    }
}

#[track_caller]
pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(
        &std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display())),
    )
    .unwrap()
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value
        .as_array()
        .unwrap_or_else(|| panic!("not a list: {value}"))
}

/// The frame of a tree at this path of names below the root.
#[track_caller]
pub fn frame<'a>(tree: &'a Value, names: &[&str]) -> &'a Value {
    names.iter().fold(&tree[0], |frame, name| {
        list(&frame["children"])
            .iter()
            .find(|child| child["frame"]["name"] == *name)
            .unwrap_or_else(|| panic!("no {name} in {frame:#}"))
    })
}

/// A metric summed over a frame and all below it.
pub fn total(frame: &Value, metric: &str) -> u64 {
    frame["metrics"][metric].as_u64().unwrap_or(0)
        + list(&frame["children"])
            .iter()
            .map(|child| total(child, metric))
            .sum::<u64>()
}

#[track_caller]
pub fn result_of<'a>(save: &'a Value, kernel: &str) -> &'a Value {
    list(&save["results"])
        .iter()
        .find(|result| result["kernel"] == kernel)
        .unwrap_or_else(|| panic!("no {kernel} in {save:#}"))
}

/// Each flaw is caught for its own reason, and no wrong kernel is ranked.
pub fn check_wrong_kernels_are_caught(device: &str) {
    let sandbox = Sandbox::new();
    let line = format!(
        "fixture-bench --device {device} --op gemm.mm --shapes M=17,N=33,K=257 --bench-iters 3 --save s.json --export e.json"
    );
    let run = sandbox
        .run(&line)
        .expect(1)
        .says("8 gave a wrong result and 0 failed");
    for (kernel, finding) in [
        ("wrong_edge_unwritten", "out[16, 32] is unwritten"),
        ("wrong_last_tile_skipped", "of 561 elements are wrong"),
        (
            "wrong_past_the_end",
            "wrote past the end of out, 0 bytes beyond it",
        ),
        ("wrong_changes_input", "changed its input a[16, 256]"),
        ("wrong_cached_by_pointer", "a few values changed"),
        ("wrong_sums_in_16_bits", "of 561 elements are wrong"),
        ("wrong_one_nan", "out[8, 16] is NaN"),
        ("wrong_after_first_call", "a second call"),
    ] {
        let details = run
            .out
            .split_once(&format!("FAIL {kernel},"))
            .unwrap_or_else(|| panic!("{kernel} passed:\n{}", run.out))
            .1;
        assert!(
            details
                .split("reproduce with")
                .next()
                .unwrap()
                .contains(finding),
            "{kernel}: {details}"
        );
        let row = run
            .out
            .lines()
            .find(|line| line.starts_with(&format!("| {kernel} ")))
            .unwrap();
        assert!(
            !row.replace(kernel, "")
                .contains(|c: char| c.is_ascii_digit()),
            "{row}"
        );
        let exported = sandbox.json("e.json");
        assert_eq!(
            list(&exported)
                .iter()
                .find(|row| row["kernel_name"] == kernel)
                .unwrap()["numerics_passed"],
            false
        );
    }
    assert_eq!(
        result_of(&sandbox.json("s.json"), "right_naive")["outcome"],
        "passed"
    );

    let printed = run
        .out
        .lines()
        .filter_map(|line| line.split_once("reproduce with: "))
        .find(|(_, command)| command.contains("wrong_one_nan"));
    sandbox
        .run(printed.unwrap().1)
        .expect(1)
        .says("out[8, 16] is NaN");
}

/// A panic, a fault and a hang each fail their own case, on both problems.
pub fn check_crashes_are_contained(device: &str, fault: &str) {
    let sandbox = Sandbox::new();
    let line = format!(
        "FIXTURE_CRASHES=1 fixture-bench --device {device} --op gemm.mm --shapes M=2,N=3,K=8;M=3,N=3,K=8 --bench-iters 3 --timeout 2"
    );
    sandbox.run(&format!("{line} --save s.json")).expect(1);
    let save = sandbox.json("s.json");
    for (kernel, outcome, reason) in [
        ("crash_panics", "error", "on purpose"),
        ("crash_faults", "error", fault),
        ("crash_hangs", "error", "timed out"),
        ("right_naive", "passed", ""),
    ] {
        let results: Vec<_> = list(&save["results"])
            .iter()
            .filter(|result| result["kernel"] == kernel)
            .collect();
        assert_eq!(results.len(), 2);
        for result in results {
            assert!(
                result["outcome"] == outcome
                    && result["reason"]
                        .as_str()
                        .unwrap_or_default()
                        .contains(reason),
                "{result:#}"
            );
        }
    }
}

/// Traces a megakernel from the command line, and merges that with the profile of the same run.
/// Returns the microseconds of the launch, and of the window inside it.
pub fn check_cycle_trace(device: &str, shape: &str, blocks: u64) -> (f64, f64) {
    let (sandbox, flags) = (
        Sandbox::new(),
        "--cycle-trace t.json --proton-output p --no-verify --bench-iters 3",
    );
    sandbox
        .run(&format!(
            "plain-bench --device {device} --op mlp.decode --shapes {shape},blocks={blocks} {flags}"
        ))
        .expect(0);
    let extent = |events: &[&Value]| {
        let times = events
            .iter()
            .map(|event| ["ts", "dur"].map(|key| event[key].as_f64().unwrap()));
        times.fold((f64::MAX, f64::MIN), |(first, last), [start, length]| {
            (first.min(start), last.max(start + length))
        })
    };
    let trace = sandbox.json("t.json");
    assert_eq!(
        (
            &trace["megaKernelCycleTrace"]["invocationCount"],
            list(&trace["megaKernelCycleTrace"]["warnings"])
        ),
        (&1.into(), &[][..])
    );
    let tasks = Vec::from_iter(
        list(&trace["traceEvents"])
            .iter()
            .filter(|event| event["cat"] == "task"),
    );
    let phase = |block: u64, types: [&str; 2]| {
        let is_in = |event: &&Value| {
            event["args"]["owner"] == block && types.iter().any(|name| event["name"] == *name)
        };
        extent(&Vec::from_iter(tasks.iter().copied().filter(is_in)))
    };
    let phases = Vec::from_iter((0..blocks).flat_map(|block| {
        [
            phase(block, ["rmsnorm", "gate_up"]),
            phase(block, ["gather", "down"]),
        ]
    }));
    assert!(
        phases
            .array_windows()
            .all(|[before, after]| before.0 < before.1 && after.0 >= before.1 - 0.1),
        "{phases:?}"
    );

    assert_eq!(
        sandbox
            .run("plain-bench merge t.json p.chrome_trace -o m.json")
            .expect(0)
            .err,
        ""
    );
    let merged = sandbox.json("m.json");
    let inside = Vec::from_iter(
        list(&merged["traceEvents"])
            .iter()
            .filter(|event| event["cat"] == "task" || event["cat"] == "wait"),
    );
    let is_launch = |event: &&Value| {
        event["name"]
            == if device == "cpu" {
                "mlp.decode[cpu_mega_mlp]"
            } else {
                "mega_mlp"
            }
    };
    let launches = list(&merged["traceEvents"]).iter().filter(is_launch);
    let launch = launches
        .max_by(|a, b| a["ts"].as_f64().partial_cmp(&b["ts"].as_f64()).unwrap())
        .unwrap();
    let (outer, inner) = (extent(&[launch]), extent(&inside));
    assert!(
        outer.0 <= inner.0 + 0.002
            && inner.1 <= outer.1 + 0.002
            && inside[0]["pid"] == launch["pid"],
        "{inner:?} in {outer:?}"
    );
    let moved_us = inner.0
        - (trace["megaKernelCycleTrace"]["anchorCycle"]
            .as_u64()
            .unwrap()
            - merged["baseTimeNanoseconds"].as_u64().unwrap()) as f64
            / 1e3;
    println!(
        "the window of {:.2} us moved {moved_us:.2} us into its launch of {:.2} us",
        inner.1 - inner.0,
        outer.1 - outer.0
    );
    sandbox
        .run("plain-bench summary t.json")
        .expect(0)
        .says("gate_up")
        .says("Stragglers");
    (outer.1 - outer.0, inner.1 - inner.0)
}
