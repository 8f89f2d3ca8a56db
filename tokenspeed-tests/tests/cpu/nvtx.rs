//! What a tool sees of NVTX ranges.

use crate::{build_stand_in, support::Sandbox};

#[test]
fn ranges_stay_paired_through_a_flipped_switch_and_a_panic() {
    let sandbox = Sandbox::new();
    let tool = format!("NVTX_INJECTION64_PATH={}", build_stand_in(&sandbox, "nvtx"));
    assert_eq!(sandbox.run(&format!("{tool} workload")).expect(0).out, "");

    let (forward, pop) = ("push tokenspeed forward ff008000 1\n", "pop tokenspeed\n");
    let calls = format!("push tokenspeed norm.rms[rms] ff0000ff 0\n{pop}").repeat(3);
    let expected = format!(
        "category 1 model\n{forward}{calls}{pop}push tokenspeed odd ff0000ff 0\n{pop}{forward}{pop}{forward}{pop}"
    );
    assert_eq!(
        sandbox
            .run(&format!("{tool} TOKENSPEED_NVTX=Y workload ranges"))
            .expect(0)
            .out,
        expected
    );
}

#[test]
fn without_a_tool_ranges_do_nothing() {
    assert_eq!(
        Sandbox::new()
            .run("TOKENSPEED_NVTX=1 workload")
            .expect(0)
            .err,
        ""
    );
}
