//! A run keeps its results whatever its kernels, its terminal and its launcher do.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use libc::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

use crate::{
    BENCH,
    support::{Sandbox, finish, list, result_of},
    wait_until,
};

const PLACES: [&str; 2] = ["", "--in-process"];

/// Runs the kernel with this habit on two problems.
fn unruly(sandbox: &Sandbox, habit: &str, flags: &str) -> Command {
    sandbox.command(&format!(
        "FIXTURE_HABIT={habit} fixture-bench unruly_mm --device cpu --cache warm --bench-iters 3 \
         --shapes M=1,N=2,K=3;M=2,N=2,K=3 --save s.json {flags}"
    ))
}

#[track_caller]
fn assert_both_passed(sandbox: &Sandbox) {
    let save = sandbox.json("s.json");
    let outcomes = Vec::from_iter(
        list(&save["results"])
            .iter()
            .map(|result| &result["outcome"]),
    );
    assert_eq!(outcomes, ["passed"; 2], "{save:#}");
}

fn children(sandbox: &Sandbox) -> Vec<String> {
    let ids = std::fs::read_to_string(sandbox.path("children")).unwrap_or_default();
    ids.lines().map(Into::into).collect()
}

fn wait_for_children_to_end(sandbox: &Sandbox) {
    // An orphan stays a zombie where nothing reaps it.
    let is_running = |id: &String| {
        std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    let children = children(sandbox);
    assert!(!children.is_empty());
    wait_until("the children to end", || !children.iter().any(is_running));
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: the process is our own child.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

#[test]
fn a_kernels_child_that_reads_stdin_finds_it_empty() {
    let sandbox = Sandbox::new();
    finish(&mut unruly(&sandbox, "child_reads_stdin", "--timeout 20")).expect(0);
    assert_both_passed(&sandbox);
}

#[test]
fn children_end_with_their_worker() {
    for (habit, flags, status, text) in [
        ("leaves_child", "", 0, "PASS"),
        ("hangs_with_child", "--timeout 1", 1, "timed out"),
        ("crashes_with_child", "", 1, "SIGABRT"),
    ] {
        let sandbox = Sandbox::new();
        let mut command = unruly(&sandbox, habit, flags);
        // A child that lived on would hold a pipe open.
        finish(command.stderr(Stdio::null()))
            .expect(status)
            .says(text);
        wait_for_children_to_end(&sandbox);
    }
}

#[test]
fn children_end_with_a_run_that_is_interrupted_or_killed() {
    for cause in [SIGINT, SIGKILL] {
        let sandbox = Sandbox::new();
        let mut command = unruly(&sandbox, "hangs_with_child", "");
        let mut run = command.stderr(Stdio::null()).spawn().unwrap();
        wait_until("a child", || !children(&sandbox).is_empty());
        signal(&run, cause);
        run.wait().unwrap();
        wait_for_children_to_end(&sandbox);
    }
}

/// Starts a run whose second problem takes `ns` per call, and waits until the first is reported.
fn start_two_spins(sandbox: &Sandbox, ns: u64, on_hangup: libc::sighandler_t) -> Child {
    let mut command = sandbox.command(&format!(
        "fixture-bench spin --device cpu --shapes len=1,ns=1;len=1,ns={ns} --bench-iters 3 --save s.json"
    ));
    // SAFETY: `signal` is safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(SIGHUP, on_hangup);
            Ok(())
        })
    };
    let out = sandbox.path("out");
    command.stdout(File::create(&out).unwrap());
    let run = command.stderr(Stdio::null()).spawn().unwrap();
    wait_until("the first table", || {
        std::fs::read_to_string(&out).unwrap().contains("PASS")
    });
    run
}

#[test]
fn a_signal_keeps_the_finished_results() {
    // systemd sends the last two together.
    for signals in [&[SIGINT][..], &[SIGTERM], &[SIGHUP], &[SIGTERM, SIGHUP]] {
        let sandbox = Sandbox::new();
        let mut run = start_two_spins(&sandbox, 600_000_000_000, libc::SIG_DFL);
        for &each in signals {
            signal(&run, each);
        }
        assert_eq!(run.wait().unwrap().code(), Some(130), "{signals:?}");
        assert_eq!(list(&sandbox.json("s.json")["results"]).len(), 1);
    }
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let sandbox = Sandbox::new();
    let mut run = start_two_spins(&sandbox, 200_000_000, libc::SIG_IGN);
    signal(&run, SIGHUP);
    assert_eq!(run.wait().unwrap().code(), Some(0));
    assert_both_passed(&sandbox);
}

#[test]
fn repeated_ctrl_c_ends_a_hang_in_the_main_process() {
    let sandbox = Sandbox::new();
    let mut command = unruly(&sandbox, "prints_until_told", "--in-process");
    let err = sandbox.path("err");
    let mut run = command.stderr(File::create(&err).unwrap()).spawn().unwrap();
    wait_until("the kernel", || err.metadata().unwrap().len() > 0);
    wait_until("the end", || {
        signal(&run, SIGINT);
        run.try_wait().unwrap().is_some()
    });
    assert_eq!(run.wait().unwrap().code(), Some(130));
}

#[test]
fn a_kernels_prints_stay_out_of_json_and_csv() {
    for place in ["", "--in-process", "--proton"] {
        let run = |format: &str| {
            let flags = format!("{place} --format {format}");
            finish(&mut unruly(&Sandbox::new(), "prints", &flags)).expect(0)
        };
        let json = run("json");
        assert_eq!(result_of(&json.json(), "unruly_mm")["outcome"], "passed");
        assert!(json.err.contains("a line\n") && json.err.contains("from C"));
        assert_eq!(run("csv").out.lines().count(), 3);
    }
}

#[test]
fn a_print_to_a_closed_stream_is_not_the_kernels_fault() {
    let broken_pipe = || Stdio::from(std::io::pipe().unwrap().1);
    let full = || Stdio::from(File::create("/dev/full").unwrap());
    for place in PLACES {
        for stderr in [broken_pipe(), full()] {
            let sandbox = Sandbox::new();
            let mut command = unruly(&sandbox, "prints", &format!("{place} --format json"));
            finish(command.stderr(stderr)).expect(0).json();
            assert_both_passed(&sandbox);
        }

        let sandbox = Sandbox::new();
        finish(unruly(&sandbox, "prints", place).stdout(broken_pipe())).expect(0);
        assert_both_passed(&sandbox);
    }
}

#[test]
fn nor_is_it_when_the_stream_closes_during_its_call() {
    for place in PLACES {
        let sandbox = Sandbox::new();
        let mut command = unruly(
            &sandbox,
            "prints_until_told",
            &format!("{place} --format json"),
        );
        command.stdout(File::create(sandbox.path("out")).unwrap());
        let mut run = command.stderr(Stdio::piped()).spawn().unwrap();

        let mut lines = BufReader::new(run.stderr.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "waiting");
        drop(lines);
        sandbox.write("stop", "");
        assert_eq!(run.wait().unwrap().code(), Some(0));
        assert_both_passed(&sandbox);
        assert_eq!(sandbox.json("out"), sandbox.json("s.json"));
    }
}

#[test]
fn a_kernels_change_of_folder_moves_no_output() {
    for place in PLACES {
        let sandbox = Sandbox::new();
        std::fs::create_dir(sandbox.path("elsewhere")).unwrap();
        let flags = format!("{place} --export e.json");
        finish(&mut unruly(&sandbox, "changes_folder", &flags)).expect(0);
        assert_eq!(sandbox.files(), ["e.json", "elsewhere", "s.json"]);
        assert_eq!(sandbox.path("elsewhere").read_dir().unwrap().count(), 0);
    }
}

#[test]
fn no_output_replaces_another_file_of_the_run() {
    let sandbox = Sandbox::new();
    sandbox.write("shapes.hatchet", "M,N,K\n1,2,3\n");
    std::os::unix::fs::symlink(".", sandbox.path("here")).unwrap();
    let tree = "--proton-output-format hatchet --proton-output";
    for (variables, flags) in [
        ("", format!("{tree} a --save a.hatchet")),
        ("", format!("{tree} ./ --export profile.hatchet")),
        ("", format!("{tree} shapes --shapes shapes.hatchet")),
        ("", "--proton-output a --cycle-trace a.chrome_trace".into()),
        ("", "--save a --export here/a".into()),
        ("@PROFILE=1", "--save profile.hatchet".into()),
        (
            "@PROFILE=1 @PROFILE_OUTPUT=shapes",
            "--shapes shapes.hatchet".into(),
        ),
    ] {
        sandbox
            .run(&format!("{variables} {BENCH} --shapes M=1,N=2,K=3 {flags}"))
            .expect(2)
            .says("would overwrite");
        assert_eq!(sandbox.files(), ["here", "shapes.hatchet"], "{flags}");
    }
    let shapes = std::fs::read_to_string(sandbox.path("shapes.hatchet"));
    assert_eq!(shapes.unwrap(), "M,N,K\n1,2,3\n");
}

#[test]
fn an_sbatch_script_is_one_process_until_it_calls_srun() {
    let script = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0";
    let bench = format!("{BENCH} cpu_dot_mm --shapes M=1,N=2,K=3;M=2,N=2,K=3 --save s.json");
    let sandbox = Sandbox::new();
    sandbox
        .run(&format!("{script} {bench} --shard auto"))
        .expect(2)
        .says("sbatch");
    sandbox.run(&format!("{script} {bench}")).expect(0);
    assert_both_passed(&sandbox);

    sandbox
        .run(&format!("{script} SLURM_STEP_ID=0 {bench} --shard auto"))
        .expect(0);
    assert_eq!(list(&sandbox.json("s-rank0.json")["results"]).len(), 1);
}
