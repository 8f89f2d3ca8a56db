//! A sample of each file format, as its first release wrote it. The samples never change: every
//! later reader must open them, and must not panic when they are damaged.

use std::path::Path;

use serde_json::json;

use crate::support::{Sandbox, list};

const RESULTS: &[&str] = &[
    "plain-bench compare f f --format json",
    "plain-bench report f",
    "plain-bench merge f -o m",
];
/// An idle shard reads and plans, but runs nothing.
const CAPTURE: &[&str] = &["plain-bench replay f --device cpu --shard 99/100"];
const TREE: &[&str] = &[
    "plain-bench summary f --format json",
    "plain-bench report f",
    "plain-bench merge f f -o m",
    CAPTURE[0],
];
const TRACE: &[&str] = &[
    "plain-bench summary f --format json",
    "plain-bench report f",
    "plain-bench merge f f -o m",
];
const SHAPES: &[&str] = &["plain-bench explain --device cpu --shapes f"];

const SAMPLES: [(&str, &[&str]); 14] = [
    ("save-1.json", RESULTS),
    ("export.json", RESULTS),
    ("capture.json", CAPTURE),
    ("capture-counts.json", CAPTURE),
    ("capture-1.partial", CAPTURE),
    ("tree-1.hatchet", TREE),
    ("tree-1.hatchet_msgpack", TREE),
    ("tree-1-recorded.hatchet", TREE),
    ("trace-1.chrome_trace", TRACE),
    ("merged-1.chrome_trace", TRACE),
    ("cycles-1.json", TRACE),
    (
        "tuning-1.json",
        &["@TUNING=f plain-bench explain --device cpu --op gemm.mm"],
    ),
    ("shapes.csv", SHAPES),
    ("shapes.json", SHAPES),
];

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/samples")
            .join(name),
    )
    .unwrap()
}

#[test]
fn every_sample_opens_whole() {
    let sandbox = Sandbox::new();
    let run = |name: &str, line: &str| {
        sandbox.write("f", sample(name));
        sandbox.run(line).expect(0)
    };
    SAMPLES
        .iter()
        .for_each(|(name, lines)| lines.iter().for_each(|line| drop(run(name, line))));
    for name in ["save-1.json", "export.json"] {
        assert_eq!(
            list(&run(name, RESULTS[0]).json()["cases"]).len(),
            2,
            "{name}"
        );
    }
    for name in ["capture.json", "capture-counts.json", "capture-1.partial"] {
        assert_eq!(
            run(name, &format!("{} --format json", CAPTURE[0])).json()["replay"]["captured_calls"],
            if name.ends_with("partial") { 3 } else { 4 }
        );
    }
    for (name, calls) in [
        ("tree-1.hatchet", 2),
        ("tree-1.hatchet_msgpack", 2),
        ("trace-1.chrome_trace", 2),
        ("merged-1.chrome_trace", 4),
    ] {
        let summary = run(name, TREE[0]).json();
        let is_gemm = |shape: &&serde_json::Value| shape["shape"] == "bf16: K=64, M=8, N=64";
        assert_eq!(
            list(&summary["shapes"]).iter().find(is_gemm).unwrap()["calls"],
            calls,
            "{name}"
        );
    }
    let longest = &run("tree-1-recorded.hatchet", TREE[0]).json()["shapes"][0];
    assert_eq!(longest["shape"], "fp32: K=16, M=4, N=32, bias=true");
    assert_eq!(longest["calls"], 3);
    assert_eq!(
        run("cycles-1.json", TREE[0]).json()["cpu_mega_mlp"]["task_types"]["gate_up"]["count"],
        2
    );
    sandbox.write("f", sample("tuning-1.json"));
    let table = tokenspeed_kernel::selection::TuningTable::read(sandbox.path("f")).unwrap();
    assert_eq!(json!(table.entries()), sandbox.json("f")["entries"]);
}

/// One to three seeded changes: a cut, a wrong byte, a repeated or missing piece, or a hostile value.
fn damage(mut bytes: Vec<u8>, seed: u64) -> Vec<u8> {
    const VALUES: [&str; 10] = [
        "0",
        "-1",
        "1e308",
        "18446744073709551615",
        "0.5",
        "null",
        "[]",
        "{}",
        "\"é\"",
        "2147418112",
    ];
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut below = |limit: usize| {
        state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit.max(1)
    };
    for _ in 0..=below(3) {
        let start = below(bytes.len());
        let piece = start..bytes.len().min(start + 1 + below(40));
        let first_digit = (start..bytes.len())
            .find(|&at| bytes[at].is_ascii_digit())
            .unwrap_or(start);
        let digits = bytes[first_digit..]
            .iter()
            .take_while(|byte| b"0123456789.".contains(byte))
            .count();
        match below(10) {
            0 => bytes.truncate(start),
            1 | 2 => bytes[piece]
                .iter_mut()
                .take(1)
                .for_each(|byte| *byte = below(256) as u8),
            3 => drop(bytes.drain(piece)),
            4 => drop(bytes.splice(start..start, bytes[piece].to_vec())),
            _ => drop(bytes.splice(
                first_digit..first_digit + digits,
                VALUES[below(VALUES.len())].bytes(),
            )),
        }
    }
    bytes
}

/// `DAMAGE_SEEDS` asks for a longer search.
#[test]
fn no_damage_makes_a_reader_panic() {
    let (sandbox, seeds) = (
        Sandbox::new(),
        std::env::var("DAMAGE_SEEDS").map_or(60, |seeds| seeds.parse().unwrap()),
    );
    for (name, lines) in SAMPLES {
        let mut complaints = 0;
        for seed in 0..seeds {
            sandbox.write("f", damage(sample(name), seed));
            let run = sandbox.run(lines[seed as usize % lines.len()]);
            assert!(
                matches!(run.status, Some(0..=2)) && !run.err.contains("panicked"),
                "{name}, seed {seed}: {run:?}"
            );
            complaints += usize::from(!run.err.is_empty());
        }
        assert!(complaints > 0, "no damage to {name} was noticed");
    }
}
