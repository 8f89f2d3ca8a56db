//! `compare`, on saves whose times are made up, so that its verdicts are certain.

use serde_json::{Value, json};

use crate::support::{Sandbox, list};

fn case(kernel: &str, outcome: &str, median: f64, spread: f64) -> Value {
    let samples: Vec<_> = (0..101)
        .map(|index| median * (1.0 + spread * f64::from(index - 50) / 50.0))
        .collect();
    json!({
        "kernel": kernel, "solution": "s", "family": "gemm", "mode": "mm", "dtype": "torch.bfloat16", "shape": {"M": 1},
        "outcome": outcome, "is_baseline": false, "timestamp": "",
        "environment": {"device": "H100", "platform": "nvidia:9.0"},
        "latency": {"p50": median, "p90": samples[90], "p99": samples[99], "min": samples[0], "max": samples[100], "count": 101},
        "timing": {"timer": "cupti", "cache": "cold", "notes": [], "samples_us": samples},
    })
}

fn save(sandbox: &Sandbox, name: &str, results: &[Value]) {
    sandbox.write(
        name,
        json!({"format": "tokenspeed-bench", "version": 1, "results": results}).to_string(),
    );
}

#[test]
fn each_case_gets_its_verdict() {
    let sandbox = Sandbox::new();
    let steady = |kernel, median| case(kernel, "passed", median, 0.005);
    let old = [
        "same",
        "slower",
        "faster",
        "unclear",
        "now wrong",
        "only in old",
    ]
    .map(|kernel| steady(kernel, 100.0));
    let new = [
        steady("same", 100.5),
        steady("slower", 105.0),
        steady("faster", 90.0),
        case("unclear", "passed", 105.0, 0.3),
        case("now wrong", "wrong", 1.0, 0.0),
        steady("only in new", 1.0),
    ];
    save(&sandbox, "old.json", &old);
    save(&sandbox, "new.json", &new);
    let output = sandbox
        .run("plain-bench compare old.json new.json --format json")
        .expect(1)
        .says("2 of 7 cases")
        .json();
    assert!(
        list(&output["cases"])
            .iter()
            .all(|case| case["kernel"] == case["verdict"]),
        "{output:#}"
    );
    let [low, high] = [0, 1].map(|end| output["cases"][1]["interval_pct"][end].as_f64().unwrap());
    assert!(0.0 < low && low < 5.0 && 5.0 < high);

    save(&sandbox, "new.json", &new[..4]);
    sandbox
        .run("plain-bench compare old.json new.json --format csv")
        .expect(1)
        .says("slower,100.00,105.00,+5.0%");
    sandbox
        .run("plain-bench compare old.json new.json --threshold 10 --format markdown")
        .expect(0)
        .says("| only in old |");
}

#[test]
fn on_a_noisy_host_the_fastest_calls_settle_a_doubt() {
    let sandbox = Sandbox::new();
    for (name, median, spread) in [
        ("old.json", 100.0, 0.3),
        ("all_slower.json", 128.0, 0.3),
        ("noisier.json", 128.0, 0.45),
    ] {
        let mut result = case("k", "passed", median, spread);
        result["timing"]["timer"] = "wall".into();
        save(&sandbox, name, &[result]);
    }
    sandbox
        .run("plain-bench compare old.json all_slower.json")
        .expect(1)
        .says("| slower");
    sandbox
        .run("plain-bench compare old.json noisier.json")
        .expect(0)
        .says("| unclear");
}

#[test]
fn another_card_or_timer_is_a_warning() {
    let (sandbox, old) = (Sandbox::new(), case("k", "passed", 100.0, 0.0));
    let mut new = old.clone();
    (new["environment"]["device"], new["timing"]["timer"]) = ("H200".into(), "events".into());
    save(&sandbox, "old.json", &[old]);
    save(&sandbox, "new.json", &[new]);
    sandbox
        .run("plain-bench compare old.json new.json")
        .expect(0)
        .says("differs: H100 before, H200 now")
        .says("timer differs: cupti before, events now");
}

#[test]
fn exports_compare_with_saves_and_may_hold_pythons_nan() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!(
            "{} --shapes M=1,N=2,K=3 --save s.json --export e.json",
            crate::BENCH
        ))
        .expect(0);
    sandbox
        .run("plain-bench compare s.json e.json")
        .expect(0)
        .says("+0.0%");
    let mut export = sandbox.json("e.json");
    (export[0]["numerics_passed"], export[0]["max_abs_diff"]) = (false.into(), "bare".into());
    sandbox.write("python.json", export.to_string().replace("\"bare\"", "NaN"));
    sandbox
        .run("plain-bench compare e.json python.json")
        .expect(1)
        .says("now wrong");
}

#[test]
fn files_that_cannot_be_compared_are_refused() {
    let sandbox = Sandbox::new();
    save(&sandbox, "a.json", &[case("a", "passed", 1.0, 0.0)]);
    save(&sandbox, "b.json", &[case("b", "passed", 1.0, 0.0)]);
    save(&sandbox, "negative.json", &[case("a", "passed", -1.0, 0.0)]);
    sandbox.write(
        "newer.json",
        r#"{"format": "tokenspeed-bench", "version": 2, "results": [7]}"#,
    );
    for (file, status, message) in [
        ("b.json", 1, "no case in common"),
        ("negative.json", 2, "not a positive number"),
        ("newer.json", 2, "version 2"),
        ("absent.json", 2, "absent.json: No such file"),
    ] {
        sandbox
            .run(&format!("plain-bench compare a.json {file}"))
            .expect(status)
            .says(message);
    }
}
