//! Recording beside other writers, and inside hosts that load and close the library.

use std::process::Command;

use crate::{
    support::{Sandbox, finish, list, server::Server, total},
    wait_until,
};

const RECORDING: &str = "@PROFILE=1 @PROFILE_BACKEND=host @CAPTURE_SHAPES=1";

/// Starts a C program that loads, calls and closes `copies` copies of the library. They record to `out/`.
fn start_host(sandbox: &Sandbox, copies: usize) -> Server {
    let host = sandbox.path("host");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/host.c");
    let mut cc = Command::new("cc");
    finish(cc.arg(source).args(["-ldl", "-pthread", "-o"]).arg(&host)).expect(0);

    let test = std::env::current_exe().unwrap();
    let library = test.with_file_name("libtokenspeed_tests.so");
    let mut line = format!(
        "{RECORDING} @PROFILE_OUTPUT=out/ @CAPTURE_SHAPES_OUTPUT=out/ {}",
        host.display()
    );
    for copy in 0..copies {
        let name = format!("copy{copy}.so");
        std::fs::copy(&library, sandbox.path(&name)).unwrap();
        line += &format!(" ./{name}");
    }
    Server::start(&mut sandbox.command(&line))
}

/// The copy that wrote each capture, having checked that all files are complete.
fn writers(sandbox: &Sandbox) -> Vec<u64> {
    let mut trees = 0;
    let mut copies = Vec::new();
    for entry in sandbox.path("out").read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let content = sandbox.json(&format!("out/{name}"));
        if name.ends_with(".hatchet") {
            assert_eq!(total(&content[0], "count"), 3);
            trees += 1;
        } else {
            assert_eq!(list(&content).len(), 3);
            copies.push(content[0]["shape_params"]["copy"].as_u64().unwrap());
        }
    }
    assert_eq!(trees, copies.len());
    copies.sort();
    copies
}

#[test]
fn a_host_outlives_closing_the_library() {
    let sandbox = Sandbox::new();
    let host = start_host(&sandbox, 1);
    // Our thread has then run since the library was closed.
    wait_until("a partial tree", || {
        sandbox.path("out/profile.hatchet.partial").exists()
    });
    host.close_input().expect(0);
    assert_eq!(writers(&sandbox), [1]);
}

#[test]
fn three_copies_in_one_process_each_keep_their_files() {
    let sandbox = Sandbox::new();
    start_host(&sandbox, 3).close_input().expect(0);
    assert_eq!(writers(&sandbox), [1, 2, 3]);
}

#[test]
fn three_copies_all_finish_their_files_at_a_signal() {
    let sandbox = Sandbox::new();
    let host = start_host(&sandbox, 3);
    host.stop(libc::SIGTERM).expect(-libc::SIGTERM);
    assert_eq!(writers(&sandbox), [1, 2, 3]);
}

/// To a container, the folder of another has another path, and nothing else of the two is shared.
#[test]
fn writers_that_share_only_the_folder_keep_their_files_apart() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("volume")).unwrap();
    let servers = ["first", "second"].map(|mount| {
        std::os::unix::fs::symlink("volume", sandbox.path(mount)).unwrap();
        let outputs = format!("@PROFILE_OUTPUT={mount}/ @CAPTURE_SHAPES_OUTPUT={mount}/");
        Server::start(&mut sandbox.command(&format!("{RECORDING} {outputs} server")))
    });
    let warnings = servers.map(|server| server.stop(libc::SIGTERM).warnings());
    assert_eq!(warnings, [0, 2]);
    assert_eq!(sandbox.path("volume").read_dir().unwrap().count(), 4);
}
