//! Bad arguments are refused with their cause.

use std::process::Command;

#[test]
fn mistakes_are_refused_with_their_cause() {
    for (arguments, cause) in [
        (
            "--random-weights huge",
            "expected llama-3.2-1b, qwen3-30b-a3b, tiny or tiny-moe",
        ),
        (
            "--random-weights tiny --device cpu --step persistent",
            "needs a GPU from sm_90",
        ),
        ("--random-weights tiny --max-tokens 0", "--max-tokens 0"),
        (
            "--random-weights tiny --max-tokens 18446744073709551615",
            "the model's limit of 131072",
        ),
        ("--random-weights tiny --dtype fp8", "does not run in fp8"),
        ("--max-tokens 3", "--model"),
        ("--random-weights tiny --top-p 90", "at most 1"),
        ("--random-weights tiny --temperature=-1", "not negative"),
        (
            "--random-weights tiny --max-tokens 1 --logits /proc/nowhere/l.json",
            "l.json: No such file or directory (os error 2)\n",
        ),
    ] {
        let run = Command::new(env!("CARGO_BIN_EXE_llama"))
            .args(arguments.split(' '))
            .output()
            .unwrap();
        let error = String::from_utf8_lossy(&run.stderr);
        assert!(
            run.status.code() == Some(2) && run.stdout.is_empty() && error.contains(cause),
            "{arguments}: {error}"
        );
    }
}
