//! `tune`, and selection by its table.

use serde_json::{Value, json};

use crate::support::{Sandbox, list};

const QUICKLY: &str = "--device cpu --cache warm --bench-iters 3 --warmup-iters 0";
const LLAMA: &str = "llama --random-weights tiny --device cpu --prompt a --max-tokens 1";

#[test]
fn only_a_right_kernel_enters_the_table_and_other_entries_stay() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!(
            "fixture-bench tune --op gemm.mm --shapes M=17,N=33,K=257 {QUICKLY}"
        ))
        .expect(1)
        .says("TOKENSPEED_KERNEL_TUNING=tuning.json");
    sandbox.run(&format!("@CAPTURE_SHAPES=1 {LLAMA}")).expect(0);
    for _ in 0..2 {
        sandbox
            .run(&format!(
                "plain-bench tune shapes.json --op norm.rmsnorm --top 1 {QUICKLY}"
            ))
            .expect(0)
            .says("cpu_rmsnorm@portable");
    }
    let table = sandbox.json("tuning.json");
    let [first, second] = list(&table["entries"]) else {
        panic!("{table}")
    };
    assert!(
        !first["kernel"].as_str().unwrap().starts_with("wrong")
            && first["shape"] == json!({"M": 17, "N": 33, "K": 257})
    );
    assert_eq!(
        (&second["op"], &second["shape"]),
        (
            &json!("norm.rmsnorm"),
            &json!({"M": 1, "N": 256, "residual": true})
        )
    );

    sandbox.write("notes.json", "{}");
    sandbox
        .run(&format!(
            "plain-bench tune --op norm.rmsnorm -o notes.json {QUICKLY}"
        ))
        .expect(2)
        .says("not a tuning table");
    sandbox
        .run("plain-bench tune shapes.json -o shapes.json")
        .expect(2)
        .says("would overwrite");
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
            json!({"format": "tokenspeed-tuning", "version": version, "entries": [entry]})
                .to_string(),
        );
    };
    let run = |variables: &str| {
        let run = sandbox
            .run(&format!(
                "{variables} @TUNING=t.json @CAPTURE_SHAPES=1 {LLAMA}"
            ))
            .expect(0);
        let is_packed = |record: &&Value| record["kernel_name"] == "cpu_packed_mm";
        (
            list(&sandbox.json("shapes.json"))
                .iter()
                .filter(is_packed)
                .count(),
            run,
        )
    };
    write(&cpu.info().name, "portable", 1);
    assert_eq!(
        [run(""), run("@OVERRIDE_GEMM_MM=cpu")].map(|(tuned, run)| (tuned, run.warnings())),
        [(1, 0), (0, 0)]
    );
    sandbox
        .run(
            "@TUNING=t.json plain-bench explain --device cpu --op gemm.mm --shapes M=1,N=500,K=256",
        )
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
    for (edit, expected) in [
        (json!({"K": "n/a"}), (0, 1)),
        (json!({"k2": 1}), (0, 1)),
        (json!({"bias": false}), (1, 0)),
    ] {
        write(&cpu.info().name, "portable", 1);
        let mut table = sandbox.json("t.json");
        table["entries"][0]["shape"]
            .as_object_mut()
            .unwrap()
            .extend(edit.as_object().unwrap().clone());
        sandbox.write("t.json", table.to_string());
        let (tuned, run) = run("");
        assert_eq!((tuned, run.warnings()), expected, "{edit}");
    }
    sandbox.write("t.json", r#"{"format": "tokenspeed-tu"#);
    assert_eq!(run("").1.says("t.json: not a tuning table").warnings(), 1);
}

#[test]
fn shards_write_files_of_their_own_even_if_idle_and_their_tables_merge() {
    let (sandbox, shapes) = (Sandbox::new(), "--op norm.rmsnorm --shapes M=1,N=8;M=2,N=8");
    for shard in 0..3 {
        sandbox
            .run(&format!(
                "plain-bench tune {shapes} {QUICKLY} --shard {shard}/3 -o t{{rank}}.json"
            ))
            .expect(0);
    }
    sandbox
        .run("plain-bench merge t0.json t1.json t2.json -o all.json")
        .expect(0);
    assert_eq!(
        Vec::from_iter(
            list(&sandbox.json("all.json")["entries"])
                .iter()
                .map(|entry| &entry["shape"]["M"])
        ),
        [1, 2]
    );

    let mlp = "--op mlp.decode --shapes M=1,hidden=32,intermediate=32,blocks=1";
    let outputs = "--cycle-trace c{rank}.json --save s{rank}.json --proton-output p{rank}";
    sandbox
        .run(&format!(
            "plain-bench {mlp} {QUICKLY} --shard 1/2 {outputs}"
        ))
        .expect(0);
    assert_eq!(
        sandbox.files(),
        [
            "all.json",
            "c1.json",
            "p1.chrome_trace",
            "s1.json",
            "t0.json",
            "t1.json",
            "t2.json"
        ]
    );
    sandbox
        .run("plain-bench merge t0.json s1.json -o mixed.json")
        .expect(2)
        .says("s1.json: this is a save");
}

#[test]
fn an_entry_applies_to_its_range_of_m_and_the_nearest_wins() {
    let sandbox = Sandbox::new();
    let entry = |m: usize, config: Option<&str>, m_range: Value| {
        json!({
            "device": tokenspeed_kernel::Device::cpu().info().name,
            "op": "gemm.mm",
            "dtype": "bf16",
            "shape": {"M": m, "N": 64, "K": 64},
            "kernel": "cpu_packed_mm",
            "config": config,
            "m_range": m_range,
        })
    };
    let entries = [
        entry(2, None, Value::Null),
        entry(8, Some("portable"), json!([5, 15])),
        entry(16, None, json!([9, 31])),
        entry(64, None, json!([32, 40])),
    ];
    let table = json!({"format": "tokenspeed-tuning", "version": 1, "entries": entries});
    sandbox.write("t.json", table.to_string());

    for (shape, expected) in [
        ("M=2,N=64", Some("cpu_packed_mm (tuned)")),
        ("M=3,N=64", None),
        ("M=9,N=64", Some("cpu_packed_mm@portable (tuned)")),
        ("M=9,N=72", None),
        ("M=12,N=64", Some("cpu_packed_mm (tuned)")),
        ("M=32,N=64", None),
    ] {
        let line = "@TUNING=t.json plain-bench explain --device cpu --op gemm.mm --shapes K=64,";
        let run = sandbox
            .run(&format!("{line}{shape}"))
            .expect(0)
            .says("the m_range from 32 to 40 does not hold");
        match expected {
            Some(choice) => drop(run.says(choice)),
            None => assert!(!run.out.contains("(tuned)"), "{shape}"),
        }
    }
}

#[test]
fn tune_finds_how_far_a_winner_holds() {
    let ranges = |arguments: &str| {
        let sandbox = Sandbox::new();
        let shapes = "M=8;M=100;M=200";
        let line =
            format!("fixture-bench tune --op test.copy --shapes {shapes} {QUICKLY} {arguments}");
        sandbox.run(&line).expect(0);
        let table = sandbox.json("tuning.json");
        Value::from_iter(
            list(&table["entries"])
                .iter()
                .map(|entry| entry["m_range"].clone()),
        )
    };
    assert_eq!(ranges(""), json!([[5, 15], [51, 200], [51, 200]]));
    assert_eq!(ranges("--shard 0/3"), json!([[5, 15]]));
    assert_eq!(ranges("--exact"), json!([null, null, null]));
}
