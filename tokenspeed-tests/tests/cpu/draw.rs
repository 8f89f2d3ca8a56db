//! `draw`.

use serde_json::Value;

use crate::support::{Sandbox, list};

fn drawn(arguments: &str) -> Value {
    let line = format!("plain-bench draw gemm {arguments}");
    Sandbox::new().run(&line).expect(0).json()
}

#[test]
fn a_seed_always_gives_the_same_shapes_which_the_bench_reads() {
    let shapes = drawn("--seed 1 --count 2");
    assert_eq!(
        shapes,
        serde_json::json!([{"M": 832, "N": 2048, "K": 3072}, {"M": 3998, "N": 14336, "K": 6144}])
    );
    assert_ne!(shapes, drawn("--seed 2 --count 2"));

    let sandbox = Sandbox::new();
    sandbox.write("drawn.json", shapes.to_string());
    sandbox
        .run("plain-bench explain --device cpu --op gemm.mm --shapes drawn.json")
        .expect(0)
        .says(&format!("N={}", shapes[1]["N"]));
}

#[test]
fn loads_go_from_decode_to_prefill_on_the_widths_of_models() {
    let shapes = drawn("--count 2000");
    let sizes: Vec<_> = list(&shapes)
        .iter()
        .map(|shape| ["M", "N", "K"].map(|key| shape[key].as_u64().unwrap()))
        .collect();
    assert_eq!(sizes.len(), 2000);

    // These are 4 of the 13 doublings up to 8,192.
    let decodes = sizes.iter().filter(|[m, ..]| *m < 16).count();
    assert!((550..680).contains(&decodes), "{decodes}");
    assert!(sizes.iter().all(|[m, ..]| (1..=8192).contains(m)));
    // Llama-3.1-8B's QKV projection on one GPU, and Llama-3.1-70B's down projection on eight.
    for widths in [[6144, 4096], [8192, 3584]] {
        assert!(sizes.iter().any(|size| size[1..] == widths), "{widths:?}");
    }
}
