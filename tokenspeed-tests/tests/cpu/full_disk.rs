//! A disk that fills up, as a limit on the size of files imitates it.

use std::os::unix::process::CommandExt;

use crate::support::{Finished, Sandbox, finish};

fn run_with_room(sandbox: &Sandbox, bytes: u64, line: &str) -> Finished {
    let mut command = sandbox.command(line);
    // SAFETY: both calls are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(
                libc::RLIMIT_FSIZE,
                &libc::rlimit {
                    rlim_cur: bytes,
                    rlim_max: bytes,
                },
            );
            Ok(())
        })
    };
    finish(&mut command)
}

#[test]
fn a_profiled_program_ends_well_and_earlier_files_stay_whole() {
    for room in [0, 300] {
        let sandbox = Sandbox::new();
        let earlier =
            ["profile.chrome_trace", "shapes.json"].map(|name| (sandbox.write(name, "[]"), name).1);
        let line = "@PROFILE=1 @PROFILE_DATA=trace @CAPTURE_SHAPES=1 llama --random-weights tiny --device cpu --max-tokens 200";
        let run = run_with_room(&sandbox, room, line)
            .expect(0)
            .says("File too large");
        assert_eq!(run.out.split_whitespace().count(), 200);
        assert!(
            earlier
                .iter()
                .all(|name| sandbox.json(name) == serde_json::json!([]))
                && run.warnings() < 10,
            "{}",
            run.err
        );
    }
}

#[test]
fn the_bench_fails_by_name_and_earlier_files_stay_whole() {
    let (sandbox, mlp) = (
        Sandbox::new(),
        "--op mlp.decode --shapes M=1,hidden=64,intermediate=64,blocks=1 --cache warm --bench-iters 3",
    );
    let earlier = r#"{"format": "tokenspeed-tuning", "version": 1, "entries": []}"#;
    for (command, flag) in [
        ("", "--save"),
        ("", "--export"),
        ("", "--cycle-trace"),
        ("tune", "-o"),
    ] {
        sandbox.write("f", earlier);
        run_with_room(
            &sandbox,
            100,
            &format!("plain-bench {command} --device cpu {mlp} {flag} f"),
        )
        .expect(1)
        .says("f: File too large");
        assert_eq!(std::fs::read_to_string(sandbox.path("f")).unwrap(), earlier);
    }
}
