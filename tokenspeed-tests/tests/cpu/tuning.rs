//! `tune`, and selection by its table.

use serde_json::{Value, json};

use crate::support::{Sandbox, list};

const QUICKLY: &str = "--device cpu --cache warm --bench-iters 3 --warmup-iters 0";
const LLAMA: &str = "llama --random-weights tiny --device cpu --prompt a --max-tokens 1";

#[test]
fn only_a_right_kernel_enters_the_table_and_other_entries_stay() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!("fixture-bench tune --op gemm.mm --shapes M=17,N=33,K=257 {QUICKLY}"))
        .expect(1)
        .says("TOKENSPEED_KERNEL_TUNING=tuning.json");
    sandbox.run(&format!("@CAPTURE_SHAPES=1 {LLAMA}")).expect(0);
    for _ in 0..2 {
        sandbox
            .run(&format!("plain-bench tune shapes.json --op norm.rmsnorm --top 1 {QUICKLY}"))
            .expect(0)
            .says("cpu_rmsnorm@portable");
    }
    let table = sandbox.json("tuning.json");
    let [first, second] = list(&table["entries"]) else { panic!("{table}") };
    assert!(
        !first["kernel"].as_str().unwrap().starts_with("wrong")
            && first["shape"] == json!({"M": 17, "N": 33, "K": 257})
    );
    assert_eq!(
        (&second["op"], &second["shape"]),
        (&json!("norm.rmsnorm"), &json!({"M": 1, "N": 256, "residual": true}))
    );

    sandbox.write("notes.json", "{}");
    sandbox
        .run(&format!("plain-bench tune --op norm.rmsnorm -o notes.json {QUICKLY}"))
        .expect(2)
        .says("not a tuning table");
    sandbox.run("plain-bench tune shapes.json -o shapes.json").expect(2).says("would overwrite");
    assert_eq!(sandbox.json("notes.json"), json!({}));
}

#[test]
fn selection_follows_a_table_and_ignores_a_bad_one_with_a_warning() {
    let (sandbox, cpu) = (Sandbox::new(), tokenspeed_kernel::Device::cpu());
    let write = |device: &str, config: &str, version: u32| {
        let shape = json!({"M": 1, "N": 500, "K": 256});
        let entry = json!({"device": device, "op": "gemm.mm", "dtype": "bf16", "shape": shape, "kernel": "cpu_packed_mm", "config": config});
        sandbox.write(
            "t.json",
            json!({"format": "tokenspeed-tuning", "version": version, "entries": [entry]}).to_string(),
        );
    };
    let run = |variables: &str| {
        let run = sandbox.run(&format!("{variables} @TUNING=t.json @CAPTURE_SHAPES=1 {LLAMA}")).expect(0);
        let is_packed = |record: &&Value| record["kernel_name"] == "cpu_packed_mm";
        (list(&sandbox.json("shapes.json")).iter().filter(is_packed).count(), run)
    };
    write(&cpu.info().name, "portable", 1);
    assert_eq!([run(""), run("@OVERRIDE_GEMM_MM=cpu")].map(|(tuned, run)| (tuned, run.warnings())), [(1, 0), (0, 0)]);
    sandbox
        .run("@TUNING=t.json plain-bench explain --device cpu --op gemm.mm --shapes M=1,N=500,K=256")
        .expect(0)
        .says("cpu_packed_mm@portable (tuned)");

    for (device, config, version, cause) in [
        ("Another card", "portable", 1, "it is for \"Another card\""),
        (&cpu.info().name, "gone", 1, "cpu_packed_mm@gone"),
        (&cpu.info().name, "portable", 2, "its version is 2"),
    ] {
        write(device, config, version);
        let (tuned, run) = run("");
        assert_eq!((tuned, run.says(cause).warnings()), (0, 1));
    }
    for (edit, expected) in
        [(json!({"K": "n/a"}), (0, 1)), (json!({"k2": 1}), (0, 1)), (json!({"bias": false}), (1, 0))]
    {
        write(&cpu.info().name, "portable", 1);
        let mut table = sandbox.json("t.json");
        table["entries"][0]["shape"].as_object_mut().unwrap().extend(edit.as_object().unwrap().clone());
        sandbox.write("t.json", table.to_string());
        let (tuned, run) = run("");
        assert_eq!((tuned, run.warnings()), expected, "{edit}");
    }
    sandbox.write("t.json", r#"{"format": "tokenspeed-tu"#);
    assert_eq!(run("").1.says("t.json: not a tuning table").warnings(), 1);
}
