//! The command line of a plain run, `list` and `verify`.

use serde_json::json;

use crate::{
    BENCH,
    support::{Sandbox, finish, list, result_of},
};

#[track_caller]
fn assert_only_notes_its_build(stderr: &str) {
    let note = "note: this is a debug build, in which host code is many times slower; time with --release\n";
    assert_eq!(stderr, if cfg!(debug_assertions) { note } else { "" });
}

#[test]
fn a_run_prints_a_table_per_shape_fastest_first() {
    let run = Sandbox::new()
        .run(&format!("{BENCH} --shapes M=8,N=64,K=32;M=17,N=8,K=8"))
        .expect(0);
    let run = run
        .says("Op: gemm.mm (torch.bfloat16) | Platform: cpu:")
        .says("\nShape: K=32, M=8, N=64\n+--")
        .says("skipped cpu_dot_mm: needs M <= 16");
    let rows: Vec<Vec<_>> = run
        .out
        .lines()
        .filter(|line| line.starts_with('|'))
        .map(|line| line.split('|').map(str::trim).collect())
        .collect();
    assert_eq!(
        rows[0][1..10],
        [
            "Kernel",
            "p50 (us)",
            "p90 (us)",
            "p99 (us)",
            "TFLOPs",
            "GB/s",
            "vs baseline",
            "Of limit",
            "Verdict"
        ]
    );
    assert!(
        rows[1][2].parse::<f64>().unwrap() <= rows[2][2].parse().unwrap() && rows[1][9] == "PASS"
    );
    assert_eq!(
        (rows[4][1], rows[4][7]),
        ("cpu_packed_mm (baseline)", "1.00x")
    );
    assert_only_notes_its_build(&run.err);
}

#[test]
fn an_export_has_exactly_pythons_fields_and_real_byte_counts() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!(
            "{BENCH} cpu_dot_mm --dtype fp8 --dtype-role a --shapes M=2,N=4,K=8 --export new/e.json"
        ))
        .expect(0);
    let export = sandbox.json("new/e.json");
    let [row] = list(&export) else {
        panic!("{export}")
    };
    let fields = "bandwidth_gb_s dtype kernel_name max_abs_diff max_latency_us max_rel_diff median_latency_us min_latency_us num_iters \
                  numerics_passed op_family op_mode p90_latency_us p99_latency_us platform_arch shape_params solution tflops timestamp";
    assert_eq!(
        row.as_object().unwrap().keys().collect::<Vec<_>>(),
        fields.split_whitespace().collect::<Vec<_>>()
    );
    assert_eq!(
        (&row["dtype"], &row["num_iters"], &row["numerics_passed"]),
        (&json!("torch.float8_e4m3fn"), &json!(3), &json!(true))
    );
    let work = |rate: &str, unit: f64| {
        (row[rate].as_f64().unwrap() * row["median_latency_us"].as_f64().unwrap() * unit).round()
    };
    assert_eq!(
        [work("tflops", 1e6), work("bandwidth_gb_s", 1e3)],
        [128.0, (16 + 32 + 2 * 8 + 2 * 4).into()]
    );
    assert!(
        row["timestamp"]
            .as_str()
            .is_some_and(|time| time.len() == 32 && time.ends_with("+00:00"))
    );

    sandbox
        .run(&format!(
            "{BENCH} cpu_dot_mm --no-verify --no-cuda-events --shapes M=2,N=4,K=8 --export e.json"
        ))
        .expect(0)
        .says("unverified");
    assert!(
        ["numerics_passed", "max_abs_diff", "max_rel_diff"]
            .iter()
            .all(|field| sandbox.json("e.json")[0][field].is_null())
    );
}

#[test]
fn the_budget_cuts_default_counts_but_not_given_ones() {
    let samples = |flags: &str| {
        let save = Sandbox::new()
            .run(&format!(
                "fixture-bench spin --device cpu --cache warm --format json {flags}"
            ))
            .expect(0)
            .json();
        (
            list(&result_of(&save, "spin")["timing"]["samples_us"]).len(),
            result_of(&save, "spin")["timing"]["notes"].to_string(),
        )
    };
    assert_eq!(samples("--shapes len=1,ns=1000 --time-budget 60").0, 100);
    assert_eq!(
        samples("--shapes len=1,ns=20000000 --time-budget 0.01").0,
        3
    );
    assert_eq!(
        samples("--shapes len=1,ns=20000000 --time-budget 0.01 --bench-iters 12").0,
        12
    );
    assert_eq!(
        samples("--shapes len=1,ns=100000 --bench-iters 1 --max-noise 1000"),
        (21, "[]".into())
    );
    assert!(
        samples("--shapes len=1,ns=20000000 --max-noise 0 --time-budget 0.05")
            .1
            .contains("--max-noise was not reached")
    );
}

#[test]
fn a_cold_result_above_the_limit_is_flagged() {
    // The kernel reads one element of the 400 MB that its op claims.
    let line =
        "fixture-bench spin --device cpu --shapes len=100000000,ns=1 --no-verify --bench-iters 3";
    let run = Sandbox::new()
        .run(line)
        .expect(0)
        .says("faster than the hardware allows");
    let row = run
        .out
        .lines()
        .find(|row| row.contains("above limit"))
        .unwrap();
    assert!(
        !row.contains(|c: char| c.is_ascii_digit()),
        "it is ranked: {row}"
    );
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    let sandbox = Sandbox::new();
    for (flags, status, message) in [
        ("cpu_dot", 1, "did you mean cpu_dot_mm"),
        ("nothing_like_it", 1, "use my_crate as _;"),
        ("--op gemm.mmm", 1, "did you mean gemm.mm"),
        ("--op gemm", 2, "FAMILY.MODE"),
        ("wgmma_mm", 1, "needs a CUDA device"),
        (
            "cpu_dot_mm --shapes M=17,N=1,K=1",
            1,
            "nothing matches: every case was skipped (needs M <= 16)",
        ),
        (
            "cpu_dot_mm --shapes M=17,N=1,K=1;M=1,N=1,K=1,block_scales=true --dtype fp8",
            1,
            "(needs M <= 16; does not support block_scales=true)",
        ),
        ("--dtype int32", 1, "no kernel matches int32"),
        ("--dtype fp64", 2, "unknown dtype"),
        ("--dtype-role weights", 2, "the roles are a,"),
        ("--op gemm.mm --shapes M=1,N=1", 2, "K is missing"),
        (r#"--shapes {"M":1,"N":1,"K":null}"#, 2, "K is missing"),
        ("--shapes M=0,N=1,K=1", 2, "M=0 is not a positive integer"),
        ("--shapes M=1,N=-4,K=1", 2, "N=-4 is not a positive integer"),
        (
            "--shapes M=1,N=1,K=99999999999999999999",
            2,
            "K=99999999999999999999 is too large",
        ),
        (
            "--shapes M=4294967296,N=1,K=1",
            2,
            "M=4294967296 is above the limit",
        ),
        (
            "--shapes M=1000000,N=1000000,K=1000000",
            2,
            "K=1000000, M=1000000, N=1000000 is too big for memory",
        ),
        ("--shapes M=1,N=1,K=1,scales=channel", 2, "need fp8 inputs"),
        ("--bench-iters 0", 2, "positive integer"),
        ("--warmup-iters -1", 2, "--warmup-iters"),
        ("--verify --no-verify", 2, "cannot be used with"),
        ("--device tpu", 2, "unknown device"),
        ("--device cuda:99", 2, "cannot use cuda:99"),
        ("--timer events", 2, "needs a CUDA device"),
        ("--shard 2/2", 2, "I from 0 to N-1"),
        ("--shard auto", 2, "found no rank"),
        (
            "--export /proc/nowhere/e.json",
            2,
            "cannot write /proc/nowhere/e.json",
        ),
        ("--save .", 2, "cannot write"),
        ("--save same --export same", 2, "would overwrite"),
        ("--proton-mode pcsampling", 2, "needs the cupti backend"),
    ] {
        sandbox
            .run(&format!("{BENCH} {flags}"))
            .expect(status)
            .says(message);
    }
    assert_eq!(sandbox.files(), [""; 0]);
}

#[test]
fn list_says_why_a_kernel_cannot_run() {
    let kernels = Sandbox::new()
        .run("plain-bench list --json --device cpu")
        .expect(0)
        .json();
    let find = |name| {
        list(&kernels)
            .iter()
            .find(|kernel| kernel["name"] == name)
            .unwrap()
    };
    let cublas = find("cublas_mm");
    assert_eq!(
        ["family", "mode", "solution", "reason"].map(|key| &cublas[key]),
        ["gemm", "mm", "cublas", "needs a CUDA device"]
    );
    assert!(find("cpu_dot_mm")["reason"].is_null());
}

#[test]
fn explain_shows_the_winner_and_why_each_other_kernel_lost() {
    let explain = |variables, m| {
        Sandbox::new().run(&format!(
            "{variables} plain-bench explain --device cpu --op gemm.mm --shapes M={m},N=8,K=8"
        ))
    };
    let row = |run: &crate::support::Finished, kernel| {
        run.out
            .lines()
            .find(|line| line.contains(kernel))
            .unwrap()
            .to_owned()
    };
    let plain = explain("", 1).expect(0);
    assert!(
        row(&plain, "cpu_dot_mm").contains("SELECTED")
            && row(&plain, "cpu_packed_mm").contains("lower priority")
    );
    assert!(
        row(&plain, "wgmma_mm").contains("needs a CUDA device")
            && row(&explain("", 17), "cpu_dot_mm").contains("needs M <= 16")
    );
    assert!(
        row(
            &explain("@OVERRIDE_GEMM_MM=cpu_packed_mm", 1).expect(0),
            "| cpu_packed_mm"
        )
        .contains("SELECTED")
    );
    explain("@OVERRIDE_GEMM_MM=cpu_dot_mm", 17)
        .expect(1)
        .says("TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM=cpu_dot_mm cannot run");
}

#[test]
fn verify_covers_every_dtype_in_pythons_lines() {
    Sandbox::new()
        .run("plain-bench verify --device cpu --export e.json")
        .expect(2)
        .says("use --save");
    let run = Sandbox::new()
        .run("plain-bench verify cpu_packed_mm --device cpu --shapes M=1,N=1,K=1")
        .expect(0);
    assert_eq!(run.out.matches("[PASS] gemm.mm:").count(), 4);
    run.says("[PASS] gemm.mm:torch.bfloat16:cpu_packed_mm[0]")
        .says("e-0")
        .says("mismatches=0/1 (0.0000%)");
    Sandbox::new()
        .run("fixture-bench verify wrong_one_nan --device cpu --shapes M=2,N=2,K=2")
        .expect(1)
        .says("[FAIL]")
        .says("mismatches=1/4 (25.0000%)");
}

#[test]
fn runs_print_as_markdown_and_csv() {
    let run = |format| {
        Sandbox::new()
            .run(&format!(
                "{BENCH} cpu_dot_mm --shapes M=1,N=2,K=3 --format {format}"
            ))
            .expect(0)
    };
    run("markdown")
        .says("### Shape: K=3, M=1, N=2\n\n| Kernel |")
        .says("| cpu_dot_mm |");
    let csv = run("csv")
        .says("\ngemm.mm,bf16,\"K=3, M=1, N=2\",cpu_dot_mm,cpu,PASS,")
        .out;
    assert!(csv.starts_with("op,dtype,shape,kernel,") && csv.lines().count() == 2);
}

#[test]
fn a_closed_pipe_is_no_panic_and_the_files_are_written() {
    let (sandbox, (reader, writer)) = (Sandbox::new(), std::io::pipe().unwrap());
    drop(reader);
    let run = finish(
        sandbox
            .command(&format!("{BENCH} --shapes M=1,N=2,K=3 --save s.json"))
            .stdout(writer),
    );
    assert_only_notes_its_build(&run.expect(0).err);
    assert_eq!(list(&sandbox.json("s.json")["results"]).len(), 2);
}

#[test]
#[ignore = "needs Open MPI's mpirun, which .ci/run installs"]
fn shards_under_mpirun_cover_each_problem_once() {
    let sandbox = Sandbox::new();
    let mut mpirun = std::process::Command::new("mpirun");
    mpirun
        .args(["--allow-run-as-root", "--oversubscribe", "-n", "3"])
        .arg(crate::support::program("plain-bench"))
        .current_dir(sandbox.path(""));
    finish(
        mpirun.args(
            "cpu_dot_mm --device cpu --bench-iters 3 --shapes M=1,N=2,K=3;M=2,N=2,K=3 --shard auto --save s.json"
                .split(' '),
        ),
    )
    .expect(0);
    assert_eq!(
        sandbox.files(),
        ["s-rank0.json", "s-rank1.json", "s-rank2.json"]
    );
    sandbox
        .run("plain-bench merge s-rank0.json s-rank1.json s-rank2.json -o all.json")
        .expect(0);
    assert_eq!(
        list(&sandbox.json("all.json")["results"])
            .iter()
            .map(|result| &result["shape"]["M"])
            .collect::<Vec<_>>(),
        [1, 2]
    );
}

#[test]
fn proton_flags_profile_the_kernels_of_the_run() {
    let (sandbox, run) = (Sandbox::new(), format!("{BENCH} --shapes M=1,N=2,K=3"));
    for flags in [
        "--proton",
        "--proton cpu_dot_mm",
        "--op gemm.mm --proton --proton-data tree",
        "--proton-hook none --proton-output-format hatchet_msgpack",
    ] {
        sandbox
            .run(&format!("{run} {flags} --enable-nvtx"))
            .expect(0);
    }
    assert_eq!(
        sandbox.files(),
        [
            "bench_all.chrome_trace",
            "bench_cpu_dot_mm.chrome_trace",
            "bench_gemm_mm.hatchet",
            "profile.hatchet_msgpack"
        ]
    );
    for file in sandbox.files() {
        let summary = sandbox
            .run(&format!("plain-bench summary {file} --format json"))
            .expect(0)
            .json();
        let dot = list(&summary["shapes"])
            .iter()
            .find(|row| row["kernel"] == "gemm.mm[cpu_dot_mm]")
            .unwrap();
        // Four checks, one warm-up and three samples.
        assert_eq!(
            (&dot["shape"], &dot["calls"]),
            (&json!("bf16: K=3, M=1, N=2"), &json!(8)),
            "{file}"
        );
    }
}

#[test]
fn doctor_names_each_missing_part_and_its_remedy() {
    let run = Sandbox::new()
        .run("NO_COLOR=1 @CUPTI_PATH=absent.so plain-bench doctor")
        .expect(0)
        .says("TOKENSPEED_KERNEL_CUPTI_PATH");
    let line_of = |subject| {
        run.out
            .lines()
            .find(|line| line.split_whitespace().nth(1) == Some(subject))
            .unwrap()
    };
    assert!(line_of("CPU").starts_with("found") && line_of("CUPTI").starts_with("MISSING"));
    for library in ["NVRTC", "cuBLASLt"].map(line_of) {
        assert!(
            library.contains(if library.starts_with("found") {
                "/lib"
            } else {
                "install"
            }),
            "{library}"
        );
    }
    assert!(
        !Sandbox::new()
            .run("NO_COLOR=1 CLICOLOR_FORCE=1 plain-bench --help")
            .expect(0)
            .says("Examples")
            .out
            .contains('\x1b')
    );
}

#[test]
fn a_debug_build_says_once_that_its_times_mislead() {
    let notes = |command: &str| {
        Sandbox::new()
            .run(command)
            .expect(0)
            .err
            .matches("a debug build")
            .count()
    };
    assert_eq!(
        notes(&format!("{BENCH} --shapes M=1,N=2,K=3;M=2,N=2,K=3")),
        usize::from(cfg!(debug_assertions))
    );
    assert_eq!(
        notes("plain-bench verify --device cpu --shapes M=1,N=2,K=3"),
        0
    );
}

#[test]
fn a_message_of_several_lines_keeps_them() {
    for (command, flags, second_line) in [
        ("", "", "\n   in two lines\n"),
        ("verify", "", "\n   in two lines\n"),
        ("", "--format markdown", "\n-    in two lines\n"),
        ("", "--format json", "\nnote:    in two lines\n"),
    ] {
        let line = format!(
            "FIXTURE_CRASHES=1 fixture-bench {command} crash_panics --shapes M=2,N=3,K=8 {flags}"
        );
        Sandbox::new().run(&line).expect(1).says(second_line);
    }
}
