//! The user's scopes in `summary`.

use serde_json::json;

use super::made_up::{mm, mm_of, scope, tree, work};
use crate::support::Sandbox;

fn summary(flags: &str) -> crate::support::Finished {
    let mlp = scope("mlp", 32, vec![mm("k", 1, 20.0)]);
    let head = scope("head", 2, vec![mm("k", 2, 1.0)]);
    let starved = mm_of("k", 3, work("launch", 1000, 9.0, 4.0, 0.0));
    let scopes = vec![
        scope("prefill", 1, vec![mm("k", 4, 8.0)]),
        scope("decode", 2, vec![head, mlp, starved]),
        work("memcpy", 1000, 2.0, 0.0, 0.0),
    ];
    let sandbox = Sandbox::new();
    sandbox.write("p.hatchet", tree(scopes));
    sandbox
        .run(&format!("plain-bench summary p.hatchet {flags}"))
        .expect(0)
}

#[test]
fn scopes_stand_as_a_tree_with_their_kernels_time() {
    summary("--format markdown").says(
        "| Scope | Calls | Total (ms) | Own (ms) | Share | Idle GPU (ms) |\n\
         | --- | ---: | ---: | ---: | ---: | ---: |\n\
         | (whole profile) | - | 40.000 | 2.000 | 100.0% | 4.000 |\n\
         | . decode | 2 | 30.000 | 9.000 | 75.0% | 4.000 |\n\
         | . . mlp | 32 | 20.000 | 20.000 | 50.0% | 0.000 |\n\
         | . . head | 2 | 1.000 | 1.000 | 2.5% | 0.000 |\n\
         | . prefill | 1 | 8.000 | 8.000 | 20.0% | 0.000 |\n",
    );
}

#[test]
fn top_keeps_the_heaviest_scopes_with_those_around_them() {
    let text = summary("--top 3")
        .says("Top 3 of 4 scopes")
        .says("| . prefill");
    assert!(!text.out.contains("head"), "{}", text.out);
    let expected = json!([
        {"path": ["decode"], "calls": 2, "time_ns": 30e6, "own_ns": 9e6, "idle_ns": 4e6, "outside_ns": 0.0},
        {"path": ["decode", "mlp"], "calls": 32, "time_ns": 20e6, "own_ns": 20e6, "idle_ns": 0.0, "outside_ns": 0.0},
    ]);
    assert_eq!(summary("--top 2 --format json").json()["scopes"], expected);
}
