//! Servers that are stopped as servers are.

use std::{
    os::unix::process::CommandExt,
    thread::sleep,
    time::{Duration, Instant},
};

use libc::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

use crate::{
    support::{
        Sandbox, finish, frame, list,
        server::{Server, check_requests_keep_their_calls, with_default_signals},
        total,
    },
    wait_until,
};

const RECORDING: &str = "@PROFILE=1 @PROFILE_BACKEND=host @CAPTURE_SHAPES=1 CUDA_VISIBLE_DEVICES=";
/// The exit status of a server that has shut down by itself.
const SHUT_DOWN: i32 = 7;

fn start(sandbox: &Sandbox, line: &str) -> Server {
    Server::start(&mut sandbox.command(&format!("{RECORDING} {line}")))
}

#[track_caller]
fn assert_complete(sandbox: &Sandbox, calls: u64) {
    assert_eq!(sandbox.files(), ["profile.hatchet", "shapes.json"]);
    assert_eq!(total(&sandbox.json("profile.hatchet")[0], "count"), calls);
    assert_eq!(list(&sandbox.json("shapes.json")).len() as u64, calls);
}

#[test]
fn an_ending_signal_leaves_complete_files_and_ends_the_process() {
    for signal in [SIGTERM, SIGINT, SIGHUP] {
        let sandbox = Sandbox::new();
        let run = start(&sandbox, "server").stop(signal).expect(-signal);
        // The program does not see its wait interrupted.
        assert_eq!(run.out + &run.err, "");
        assert_complete(&sandbox, 3);
    }
}

#[test]
fn two_signals_for_one_event_are_one() {
    let sandbox = Sandbox::new();
    let server = start(&sandbox, "server");
    server.send(SIGTERM);
    server.stop(SIGTERM).expect(-SIGTERM);
    assert_complete(&sandbox, 3);
}

#[test]
fn a_signal_in_the_middle_of_a_call_leaves_complete_files() {
    for _ in 0..5 {
        let sandbox = Sandbox::new();
        let server = start(&sandbox, "@CAPTURE_SHAPES_MODE=counts server busy");
        assert_eq!(server.stop(SIGTERM).expect(-SIGTERM).err, "");
        assert_eq!(sandbox.files(), ["profile.hatchet", "shapes.json"]);
        let tree = sandbox.json("profile.hatchet");
        assert!(total(frame(&tree, &["request"]), "count") > 2000);
        assert!(sandbox.json("shapes.json")[0]["count"].as_u64() > Some(1000));
    }
}

#[test]
fn a_host_that_takes_the_signal_itself_shuts_down_as_if_we_were_absent() {
    for kind in ["handler-before", "handler-after", "signalfd"] {
        let sandbox = Sandbox::new();
        let run = start(&sandbox, &format!("server {kind}")).stop(SIGTERM);
        assert_eq!(run.expect(SHUT_DOWN).out, "shutdown\n", "{kind}");
        // The fourth call is part of the shutdown.
        assert_complete(&sandbox, 4);
    }
}

#[test]
fn a_handler_that_exits_in_the_middle_of_a_call_keeps_its_status() {
    for _ in 0..12 {
        let sandbox = Sandbox::new();
        let server = start(&sandbox, "@CAPTURE_SHAPES=0 server exit-in-handler");
        let run = server.stop(SIGTERM).expect(SHUT_DOWN);
        let calls = total(&sandbox.json("profile.hatchet")[0], "count");
        assert!(calls >= 3 || run.err.contains("a signal handler called exit"));
    }
}

#[test]
fn tokios_handler_may_call_the_one_that_it_replaced() {
    let sandbox = Sandbox::new();
    let server = start(&sandbox, "server tokio-with-handler");
    assert_eq!(server.stop(SIGTERM).expect(SHUT_DOWN).out, "shutdown\n");
    let tree = sandbox.json("profile.hatchet");
    assert_eq!(total(frame(&tree, &["server.step[step]"]), "count"), 1);
}

#[test]
fn a_tokio_server_has_every_call_under_its_own_request() {
    check_requests_keep_their_calls("@PROFILE_BACKEND=host CUDA_VISIBLE_DEVICES=", "count");
}

#[test]
fn a_trace_of_a_tokio_server_counts_each_call_once() {
    let sandbox = Sandbox::new();
    let server = start(&sandbox, "@PROFILE_DATA=trace server tokio");
    server.stop(SIGTERM).expect(-SIGTERM);
    let summary = sandbox.run("plain-bench summary profile.chrome_trace --format json");
    let summary = summary.expect(0).json();
    let calls_of = |kernel: &str| {
        let mut rows = list(&summary["kernels"]).iter();
        rows.find(|row| row["kernel"] == kernel).unwrap()["calls"].clone()
    };
    assert_eq!(calls_of("server.sample[sample]"), 24 * 5);
    assert_eq!(calls_of("server.step[step]"), 24 * 5 * 4);
}

#[test]
fn an_ignored_signal_stays_ignored() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(&format!("{RECORDING} server"));
    // SAFETY: `signal` is safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::signal(SIGHUP, libc::SIG_IGN);
            Ok(())
        })
    };
    let server = Server::start_as_it_is(&mut command);
    server.send(SIGHUP);
    sleep(Duration::from_millis(200));
    assert!(!sandbox.path("profile.hatchet").exists());
    server.stop(SIGTERM).expect(-SIGTERM);
}

#[test]
fn a_forked_child_dies_of_a_signal_and_its_parent_records_on() {
    let sandbox = Sandbox::new();
    let run = sandbox.run(&format!("{RECORDING} server child"));
    assert_eq!(run.expect(0).out, format!("{SIGTERM}\n"));
    assert_complete(&sandbox, 3);
}

#[test]
fn signals_are_handled_only_while_recording_and_unless_refused() {
    for (variable, handled) in [
        ("", "true\nfalse\n"),
        ("@HANDLE_SIGNALS=0", "false\nfalse\n"),
    ] {
        let sandbox = Sandbox::new();
        let line = format!("@PROFILE=1 @PROFILE_BACKEND=host {variable} server stop");
        let run = finish(with_default_signals(&mut sandbox.command(&line)));
        assert_eq!(run.expect(0).out, handled);
    }
}

/// The profile goes to a pipe that nobody opens.
fn start_with_stuck_output(sandbox: &Sandbox) -> Server {
    let mut mkfifo = std::process::Command::new("mkfifo");
    finish(mkfifo.arg(sandbox.path("profile.hatchet"))).expect(0);
    start(sandbox, "server sleep")
}

#[test]
fn a_write_that_hangs_does_not_keep_the_process_alive() {
    let sandbox = Sandbox::new();
    let run = start_with_stuck_output(&sandbox).stop(SIGTERM);
    run.expect(-SIGTERM).says("has stalled");
    assert_eq!(list(&sandbox.json("shapes.json")).len(), 3);
}

#[test]
fn a_later_signal_ends_the_process_at_once() {
    let sandbox = Sandbox::new();
    let server = start_with_stuck_output(&sandbox);
    server.send(SIGTERM);
    sleep(Duration::from_millis(1500));
    assert_eq!(server.stop(SIGINT).expect(-SIGINT).err, "");
}

#[test]
fn a_kill_leaves_a_partial_tree_that_the_next_run_keeps() {
    for (settings, file) in [
        ("", "profile.hatchet"),
        ("@PROFILE_DATA=trace", "profile.chrome_trace"),
        (
            "@PROFILE_MODE=periodic_flushing @PROFILE_FLUSH_INTERVAL=3600",
            "profile.hatchet",
        ),
    ] {
        let sandbox = Sandbox::new();
        let partial = format!("{file}.partial");
        for survivor in [partial.clone(), format!("{partial}.1")] {
            let server = start(&sandbox, &format!("{settings} server"));
            wait_until(&survivor, || {
                sandbox.path(&survivor).exists() && total(&sandbox.json(&survivor)[0], "count") == 3
            });
            server.stop(SIGKILL).expect(-SIGKILL);
        }
    }
}

#[test]
fn a_partial_tree_keeps_up_with_a_busy_server() {
    let sandbox = Sandbox::new();
    let _server = start(&sandbox, "@CAPTURE_SHAPES=0 server busy");
    let partial = "profile.hatchet.partial";
    wait_until(partial, || sandbox.path(partial).exists());
    let calls = || total(&sandbox.json(partial)[0], "count");
    let first = calls();
    let since = Instant::now();
    wait_until("newer calls", || calls() > first);
    assert!(since.elapsed() < Duration::from_secs(5));
}
