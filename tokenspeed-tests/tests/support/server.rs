//! Running a program until it is stopped as servers are.

use std::{
    ffi::c_int,
    io::{BufRead, BufReader, Read},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, ChildStdout, Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::Value;

use super::{Finished, Sandbox, frame, list, total};

/// Polls, since a child process gives no other sign.
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed().as_secs() < 60, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A program that has printed `ready`. Dropping it kills it.
pub struct Server {
    child: Child,
    out: BufReader<ChildStdout>,
}

/// A shell's background job inherits that SIGINT and SIGHUP are ignored.
pub fn with_default_signals(command: &mut Command) -> &mut Command {
    let reset_signals = || {
        for signal in [libc::SIGINT, libc::SIGHUP] {
            // SAFETY: no preconditions.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        Ok(())
    };
    // SAFETY: `signal` is safe between fork and exec.
    unsafe { command.pre_exec(reset_signals) }
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        Self::start_as_it_is(with_default_signals(command))
    }

    pub fn start_as_it_is(command: &mut Command) -> Self {
        command.stdin(Stdio::piped());
        command.stdout(Stdio::piped());
        command.stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut out = BufReader::new(child.stdout.take().unwrap());
        let mut line = String::new();
        out.read_line(&mut line).unwrap();
        let server = Self { child, out };
        assert!(line == "ready\n", "{line}{:?}", server.wait());
        server
    }

    pub fn send(&self, signal: c_int) {
        // SAFETY: no preconditions. The child has not been waited for, so the id is still its own.
        unsafe { libc::kill(self.child.id() as _, signal) };
    }

    pub fn stop(self, signal: c_int) -> Finished {
        self.send(signal);
        self.wait()
    }

    pub fn close_input(mut self) -> Finished {
        self.child.stdin = None;
        self.wait()
    }

    /// Death by a signal is the status of minus its number.
    pub fn wait(mut self) -> Finished {
        wait_until("the server's end", || {
            self.child.try_wait().unwrap().is_some()
        });
        let status = self.child.wait().unwrap();
        let mut finished = Finished {
            status: status.code().or(status.signal().map(|signal| -signal)),
            out: String::new(),
            err: String::new(),
        };
        self.out.read_to_string(&mut finished.out).unwrap();
        let errors = self.child.stderr.as_mut().unwrap();
        errors.read_to_string(&mut finished.err).unwrap();
        finished
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The name and the count of calls of each shape below `frame`.
fn shapes_below(frame: &Value, metric: &str, found: &mut Vec<(String, u64)>) {
    let name = frame["frame"]["name"].as_str().unwrap();
    if name.starts_with('<') {
        found.push((name.into(), frame["metrics"][metric].as_u64().unwrap()));
    }
    for child in list(&frame["children"]) {
        shapes_below(child, metric, found);
    }
}

/// Stops `server tokio` by SIGTERM, and finds each call under its own request. `variables` choose the
/// device, and `calls` is the backend's name for the count of a scope's calls.
pub fn check_requests_keep_their_calls(variables: &str, calls: &str) -> Value {
    const REQUESTS: u64 = 24;
    const STEPS: u64 = 5;
    let sandbox = Sandbox::new();
    let line = format!("@PROFILE=1 @CAPTURE_SHAPES=1 {variables} server tokio");
    let server = Server::start(&mut sandbox.command(&line));
    assert_eq!(server.stop(libc::SIGTERM).expect(-libc::SIGTERM).err, "");
    assert_eq!(sandbox.files(), ["profile.hatchet", "shapes.json"]);

    let tree = sandbox.json("profile.hatchet");
    for request in 1..=REQUESTS {
        let scope = frame(&tree, &[&format!("request {request}")]);
        assert_eq!(scope["metrics"][calls], 1);

        let mut shapes = Vec::new();
        shapes_below(scope, calls, &mut shapes);
        shapes.sort();
        let own = format!("<fp32: request={request}>");
        let product = format!("<bf16: K=64, M={request}, N=64>");
        // `sample`, the step inside it, and the three other steps.
        let expected = [
            (product, STEPS),
            (own.clone(), STEPS),
            (own.clone(), STEPS),
            (own, 3 * STEPS),
        ];
        assert_eq!(shapes, expected);
    }
    assert_eq!(frame(&tree, &["unanswered"])["metrics"][calls], 1);
    assert_eq!(total(&tree[0], calls), REQUESTS * (1 + 6 * STEPS) + 1);
    assert_eq!(
        list(&sandbox.json("shapes.json")).len() as u64,
        REQUESTS * 6 * STEPS
    );
    tree
}
