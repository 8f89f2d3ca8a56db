//! Shape captures of an unchanged program.

use crate::{
    support::{Sandbox, list},
    wait_until,
};

#[test]
fn the_file_is_pythons_key_for_key() {
    let sandbox = Sandbox::new();
    sandbox
        .run("@CAPTURE_SHAPES=1 @CAPTURE_SHAPES_OUTPUT=new/env_shapes.json workload")
        .expect(0);
    let start = "[\n  {\n    \"dtype\": \"torch.float32\",\n    \"family\": \"norm\",\n    \"kernel_name\": \"rms\",\n    \"mode\": \"rms\",\n    \
                 \"shape_params\": {\n      \"rows\": 1,\n      \"step\": 0\n    },\n    \"timestamp_ns\": 1";
    assert!(
        std::fs::read_to_string(sandbox.path("new/env_shapes.json"))
            .unwrap()
            .starts_with(start)
    );
    let records = sandbox.json("new/env_shapes.json");
    assert_eq!(
        list(&records)
            .iter()
            .map(|record| &record["shape_params"]["rows"])
            .collect::<Vec<_>>(),
        [1, 2, 1]
    );
}

#[test]
fn counts_mode_has_one_record_per_distinct_call() {
    let sandbox = Sandbox::new();
    sandbox
        .run("@CAPTURE_SHAPES=1 @CAPTURE_SHAPES_MODE=counts workload threads")
        .expect(0);
    let records = sandbox.json("shapes.json");
    assert_eq!(
        list(&records)
            .iter()
            .map(|record| [&record["shape_params"]["rows"], &record["count"]])
            .collect::<Vec<_>>(),
        [[1, 8], [2, 4]]
    );
}

#[test]
fn a_killed_process_leaves_a_readable_capture_that_the_next_run_keeps() {
    for mode in ["calls", "counts"] {
        let (sandbox, capture) = (
            Sandbox::new(),
            format!("@CAPTURE_SHAPES=1 @CAPTURE_SHAPES_MODE={mode} workload hang"),
        );
        let has_all_calls = |file: &str| {
            sandbox
                .run(&format!("plain-bench replay {file} --device cpu"))
                .out
                .contains("0 of 3 calls")
        };
        for survivor in ["shapes.json.partial", "shapes.json.partial.1"] {
            let mut child = sandbox
                .command(&capture)
                .stderr(std::process::Stdio::null())
                .spawn()
                .unwrap();
            wait_until(survivor, || has_all_calls(survivor));
            child.kill().and(child.wait()).unwrap();
            assert!(has_all_calls(survivor) && !sandbox.path("shapes.json").exists());
        }
    }
}
