//! What a long or unlucky profile may cost its host.

use std::time::Duration;

use serde_json::Value;
use tokenspeed_kernel::{
    DType, Data, Mode, Shape, flush_profile, kernel_scope, profiling, scope, write_unsaved_profiles,
};

use crate::{Turn, call, list, read, total};

fn requests(count: usize) {
    for request in 0..count {
        let _request = scope(&format!("request {request}"));
        call(1);
    }
}

fn count_frames(frame: &Value) -> usize {
    1 + list(&frame["children"])
        .iter()
        .map(count_frames)
        .sum::<usize>()
}

#[test]
fn names_beyond_the_bound_are_pooled_in_a_tree_and_kept_in_a_trace() {
    let turn = Turn::take();
    let tree = turn.profile(Data::Tree, || requests(200_000));
    let [named @ .., pool] = list(&tree[0]["children"]) else {
        panic!("{tree}")
    };
    assert_eq!(named.len(), 4096);
    assert_eq!(pool["frame"]["name"], "<other scopes>");
    assert_eq!(total(&tree[0], "count"), 400_000);
    let shape = &pool["children"][0]["children"][0];
    assert_eq!(shape["frame"]["name"], "<fp16: n=1>");
    assert_eq!(shape["metrics"]["count"], 200_000 - 4096);

    let trace = turn.profile(Data::Trace, || requests(5000));
    let events = list(&trace["traceEvents"]).iter();
    let numbers = events.filter_map(|event| event["name"].as_str()?.strip_prefix("request "));
    assert!(numbers.eq((0..5000).map(|request| request.to_string())));
}

#[test]
fn names_spread_over_many_scopes_are_bounded_too() {
    let tree = Turn::take().profile(Data::Tree, || {
        for client in 0..500 {
            let _client = scope(&format!("client {client}"));
            requests(400);
        }
    });
    assert!(count_frames(&tree[0]) < 40_000);
    assert_eq!(total(&tree[0], "count"), 500 * (1 + 2 * 400));
}

#[test]
fn kernels_named_at_run_time_are_bounded_too() {
    let tree = Turn::take().profile(Data::Tree, || {
        for name in 0..10_000 {
            let name = name.to_string();
            drop(kernel_scope("a", "b", DType::F16, &name, &Shape::new()));
        }
    });
    let kernels = list(&tree[0]["children"]);
    assert!(kernels.len() <= 4097);
    assert_eq!(
        kernels.last().unwrap()["frame"]["name"],
        "a.b[<other kernels>]"
    );
    assert_eq!(total(&tree[0], "count"), 10_000);
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn calls_in(trace: &Value) -> usize {
    let events = list(&trace["traceEvents"]).iter();
    events.filter(|event| event["cat"] == "scope").count()
}

#[test]
fn parts_that_cannot_be_written_do_not_use_up_descriptors() {
    const PARTS: usize = 200;
    let turn = Turn::take();
    let mut config = turn.config().data(Data::Trace).mode(Mode::PeriodicFlushing);
    config.output = "/proc/nowhere/p".into();
    let before = open_descriptors();
    let profile = profiling(config.flush_interval(Duration::MAX)).unwrap();
    for _ in 0..PARTS {
        call(1);
        assert!(flush_profile().is_err());
    }
    assert!(profile.finish().is_err());
    // Tests that wait for their turn hold none.
    let held = open_descriptors() - before;

    let parts = write_unsaved_profiles(Some(&turn.path("retry"))).unwrap();
    let calls: usize = parts.iter().map(|part| calls_in(&read(part))).sum();
    assert_eq!(calls, PARTS);
    assert!(held < 10, "{held}");
}

#[test]
fn a_failed_part_is_retried_and_later_calls_wait_in_the_next() {
    let turn = Turn::take();
    let part = |number| turn.path(&format!("p.part_{number}.chrome_trace"));
    let config = turn.config().data(Data::Trace).mode(Mode::PeriodicFlushing);
    let profile = profiling(config.flush_interval(Duration::from_millis(1))).unwrap();
    std::fs::create_dir(part(0)).unwrap();
    for _ in 0..8 {
        call(1);
        std::thread::sleep(Duration::from_millis(120));
    }
    assert!(!part(1).exists());

    std::fs::remove_dir(part(0)).unwrap();
    for _ in 0..3000 {
        if part(0).exists() {
            break;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    profile.finish().unwrap();
    let parts = (0..).map(part).take_while(|path| path.exists());
    assert_eq!(parts.map(|path| calls_in(&read(&path))).sum::<usize>(), 8);
}
