//! Profiles of servers that use the GPU.

use std::time::Duration;

use serde_json::Value;

use crate::{
    Matrices, profiled,
    support::{
        Sandbox, frame, list,
        server::{Server, check_requests_keep_their_calls},
        total,
    },
};

#[test]
#[ignore = "needs a GPU"]
fn a_tokio_server_has_every_kernel_under_its_own_request() {
    let tree = check_requests_keep_their_calls("", "calls");
    for request in 1..=24 {
        let scope = frame(&tree, &[&format!("request {request}")]);
        let mut kernels = list(&scope["children"]).iter();
        let is_product = |kernel: &&Value| kernel["frame"]["name"].to_string().contains("gemm.mm");
        assert_eq!(total(kernels.find(is_product).unwrap(), "count"), 5);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_drivers_threads_leave_signals_to_the_host() {
    for kind in ["signalfd", "handler-after"] {
        let sandbox = Sandbox::new();
        let server = Server::start(&mut sandbox.command(&format!("@PROFILE=1 server {kind}")));
        assert_eq!(server.stop(libc::SIGTERM).expect(7).out, "shutdown\n");
        assert_eq!(total(&sandbox.json("profile.hatchet")[0], "calls"), 4);
    }
}

fn products(tree: &Value) -> &Value {
    let mut scopes = list(&tree[0]["children"]).iter();
    let product = scopes.find(|scope| scope["frame"]["name"].to_string().contains("gemm.mm"));
    product.unwrap_or_else(|| panic!("no product in {tree}"))
}

#[test]
#[ignore = "needs a GPU"]
fn a_signal_waits_for_the_kernels_in_flight() {
    let sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox.command("@PROFILE=1 server slow-kernels"));
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(server.stop(libc::SIGTERM).expect(-libc::SIGTERM).err, "");
    let tree = sandbox.json("profile.hatchet");
    let [calls, kernels] = ["calls", "count"].map(|metric| total(products(&tree), metric));
    // One call may have been cut short before its launch.
    assert!(calls >= 20 && calls - kernels <= 1, "{calls} {kernels}");
    let mut outside = list(&tree[0]["children"]).iter();
    assert!(outside.all(|work| work["frame"]["name"] == "memset" || work == products(&tree)));
}

#[test]
#[ignore = "needs a GPU"]
fn a_kill_loses_at_most_5_s_of_a_gpu_that_is_never_idle() {
    let sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox.command("@PROFILE=1 server slow-kernels"));
    std::thread::sleep(Duration::from_secs(9));
    let run = server.stop(libc::SIGKILL);

    let progress = run.out.lines().map(|line| {
        let (kernels, seconds) = line.split_once(' ').unwrap();
        (kernels.parse().unwrap(), seconds.parse().unwrap())
    });
    let progress: Vec<(u64, f64)> = progress.collect();
    let kept = total(products(&sandbox.json("profile.hatchet.partial")), "count");
    let first_lost = progress.iter().find(|(kernels, _)| *kernels > kept);
    let lost_seconds = first_lost.map_or(0.0, |(_, at)| progress.last().unwrap().1 - at);
    println!("{kept} kernels are kept, and {lost_seconds:.2} s are lost");
    assert!(lost_seconds < 5.0);
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_and_later_profiles_work_after_a_detach() {
    let mut matrices = Matrices::new(8, 256);
    let mut graphs = Vec::new();
    for round in 1..=3 {
        let work = || {
            graphs.push(matrices.graph(&["mma_mm"]));
            for graph in &graphs {
                graph.replay().unwrap();
            }
        };
        let tree = profiled(|config| config.detach(true), work);
        assert_eq!(total(&tree[0], "count"), round);
        graphs[0].replay().unwrap();
        matrices.0.synchronize().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_replay_is_profiled_with_its_current_shape() {
    let mut matrices = Matrices::new(8, 256);
    let tree = profiled(
        |config| config,
        || {
            let mut graph = matrices.graph(&["mma_mm"]);
            for rows in [1, 2, 2] {
                graph.set_shape_value("gemm.mm", "M", rows).unwrap();
                graph.replay().unwrap();
            }
        },
    );
    for rows in [1, 2] {
        let shape = format!("<bf16: K=256, M={rows}, N=256>");
        let call = frame(&tree, &["gemm.mm[mma_mm]", &shape]);
        assert_eq!(total(call, "count"), rows);
        assert_eq!(total(call, "flops16"), rows * 2 * rows * 256 * 256);
    }
}

/// Its kernels start before those before them have ended.
#[test]
#[ignore = "needs a GPU"]
fn no_two_kernels_of_llama_overlap_in_one_lane() {
    let sandbox = Sandbox::new();
    let line = "@PROFILE=1 @PROFILE_DATA=trace llama --random-weights tiny --max-tokens 16";
    sandbox.run(line).expect(0);
    let trace = sandbox.json("profile.chrome_trace");
    let mut kernels = Vec::new();
    for event in list(&trace["traceEvents"]) {
        if event["cat"] == "kernel" {
            let nanoseconds = |key| (1e3 * event[key].as_f64().unwrap()).round() as u64;
            let start = nanoseconds("ts");
            kernels.push((event["tid"].as_u64(), start, start + nanoseconds("dur")));
        }
    }
    kernels.sort();
    assert!(kernels.len() > 100);
    for [(lane, _, end), (next_lane, next_start, _)] in kernels.array_windows() {
        assert!(lane != next_lane || end <= next_start);
    }
}
