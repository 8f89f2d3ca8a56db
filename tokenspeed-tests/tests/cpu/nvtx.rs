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

#[test]
fn an_async_fns_range_is_open_during_each_poll() {
    let sandbox = Sandbox::new();
    let tool = build_stand_in(&sandbox, "nvtx");
    let line = format!("NVTX_INJECTION64_PATH={tool} TOKENSPEED_NVTX=1 workload async-range");
    let poll = "push tokenspeed request ff0000ff 0\npush tokenspeed wait ffff0000 0\n\
                pop tokenspeed\npop tokenspeed\n";
    let run = sandbox.run(&line).expect(0);
    assert_eq!(run.out + &run.err, poll.repeat(2));
}

#[test]
fn ranges_that_close_out_of_order_give_one_warning() {
    let sandbox = Sandbox::new();
    let tool = build_stand_in(&sandbox, "nvtx");
    let line = format!("NVTX_INJECTION64_PATH={tool} TOKENSPEED_NVTX=1 workload crossed");
    let run = sandbox.run(&line).expect(0);
    assert_eq!(run.says("an NVTX range closed before").warnings(), 1);
}
