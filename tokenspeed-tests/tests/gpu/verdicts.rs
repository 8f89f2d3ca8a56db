//! Wrong kernels fail however they hide it, and right ones pass.

use crate::support::{Sandbox, verdicts};

#[test]
#[ignore = "needs a GPU"]
fn each_bug_is_found_by_its_regime() {
    verdicts::check_bugs_are_found_by_their_regimes("cuda");
}

#[test]
#[ignore = "needs a GPU"]
fn each_cheat_is_caught() {
    verdicts::check_cheats_are_caught("cuda");
}

#[test]
#[ignore = "needs a GPU"]
fn one_more_rounding_is_a_near_miss_and_passes_by_the_common_tolerance() {
    verdicts::check_the_common_tolerance("cuda", 0..1);
}

#[test]
#[ignore = "needs a GPU"]
fn offsets_of_31_bits_fail_only_on_a_large_problem() {
    verdicts::check_offsets_past_31_bits("cuda");
}

#[test]
#[ignore = "needs a GPU"]
fn each_timed_call_has_new_values_in_every_layout() {
    const CALLS: usize = 5 + 20;
    for (dtype, options) in [
        ("fp32", ""),
        ("bf16", ",strided=true"),
        ("fp16", ",strided=true,b_transposed=true"),
        ("fp8", ""),
    ] {
        let run = Sandbox::new()
            .run(&format!(
                "bug-bench plain_watches_its_weights --dtype {dtype} --shapes M=8,N=200,K=272{options} \
                 --timer wall --warmup-iters 5 --bench-iters 20"
            ))
            .expect(0);
        let shares = run
            .err
            .lines()
            .filter_map(|line| line.strip_prefix("share of new weights: "));
        let renewed = shares.filter(|share| share.parse::<f64>().unwrap() > 0.95);
        // The last check has new values too.
        assert_eq!(renewed.count(), CALLS + 1, "{dtype}{options}: {}", run.err);
    }
}
