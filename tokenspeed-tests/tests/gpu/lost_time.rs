//! From the Llama example's trace to its largest losses.

use crate::support::{Sandbox, list};

#[test]
#[ignore = "needs a GPU"]
fn the_models_report_names_three_losses_and_its_parts_add_up_to_the_trace() {
    let sandbox = Sandbox::new();
    sandbox
        .run("@PROFILE=1 @PROFILE_DATA=trace llama --random-weights tiny --device cuda --max-tokens 4")
        .expect(0);
    let replay = "plain-bench replay profile.chrome_trace --save run.json --format json";
    let output = sandbox.run(replay).expect(0).json();
    let losses = &output["losses"];

    let trace = sandbox.json("profile.chrome_trace");
    let mut first_us = f64::MAX;
    let mut last_us = f64::MIN;
    for event in list(&trace["traceEvents"]) {
        if matches!(event["cat"].as_str(), Some("kernel" | "memcpy" | "memset")) {
            let start_us = event["ts"].as_f64().unwrap();
            first_us = first_us.min(start_us);
            last_us = last_us.max(start_us + event["dur"].as_f64().unwrap());
        }
    }
    let parts = losses["parts_ns"].as_object().unwrap();
    let total_ns: u64 = parts.values().map(|part| part.as_u64().unwrap()).sum();
    assert_eq!(total_ns, ((last_us - first_us) * 1e3).round() as u64);
    assert!(parts["floor"].as_u64() > Some(0), "{losses:#}");

    sandbox
        .run("plain-bench report profile.chrome_trace run.json")
        .expect(0);
    let page = std::fs::read_to_string(sandbox.path("report.html")).unwrap();
    let (conclusion, _) = page.split_once("<nav").unwrap();
    for loss in &list(&losses["ranked"])[..3] {
        let title = loss["title"].as_str().unwrap();
        assert!(conclusion.contains(title), "no {title} in {conclusion}");
    }
}
