//! What holds for every file that is read: gzip, pipes and partial files.

use std::{
    fs::File,
    io::Write,
    process::Stdio,
    time::{Duration, SystemTime},
};

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use super::{Kineto, line, lines_of, summary, tree, work};
use crate::support::{Finished, Sandbox};

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(content.as_ref()).unwrap();
    packed.finish().unwrap()
}

#[test]
fn gzip_is_read_whatever_the_name_and_written_for_gz() {
    let mut trace = Kineto::default();
    trace.launch("gemm", 40);
    let text = trace.text();
    let (head, tail) = text.split_at(30);
    let expected = [line("gemm", "", 1, 40.0)];
    assert_eq!(summary([gzip(head), gzip(tail)].concat()), expected);
    assert_eq!(
        summary(gzip(tree(json!([work("gemm", 1, 40_000)])))),
        expected
    );

    let sandbox = Sandbox::new();
    sandbox.write("p", &text);
    sandbox.run("plain-bench merge p -o m.gz").expect(0);
    let packed = std::fs::read(sandbox.path("m.gz")).unwrap();
    assert_eq!(packed[..2], [0x1f, 0x8b]);
    assert_eq!(lines_of(&sandbox, "m.gz"), expected);
    sandbox.write("cut.gz", &packed[..packed.len() / 2]);
    sandbox
        .run("plain-bench summary cut.gz")
        .expect(2)
        .says("cut.gz");

    sandbox.write(
        "c.gz",
        gzip(include_bytes!("../../samples/capture-1.partial")),
    );
    sandbox
        .run("plain-bench replay c.gz --device cpu --shard 99/100")
        .expect(0)
        .says("of 3 calls");
    sandbox.write("t.gz", gzip(include_bytes!("../../samples/tuning-1.json")));
    sandbox.run("plain-bench merge t.gz -o t.json").expect(0);
    assert_eq!(sandbox.json("t.json")["format"], "tokenspeed-tuning");
}

/// Writes `start`, then `filler` until the reader stops. Also returns how many MiB it took.
fn feed(line: &str, start: &str, filler: u8) -> (Finished, usize) {
    const MOST_MIB: usize = 300;
    let sandbox = Sandbox::new();
    let mut command = sandbox.command(line);
    let mut child = command
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut pipe = child.stdin.take().unwrap();
    pipe.write_all(start.as_bytes()).unwrap();
    let piece = vec![filler; 1 << 20];
    let mut taken_mib = 0;
    while taken_mib < MOST_MIB && pipe.write_all(&piece).is_ok() {
        taken_mib += 1;
        // A file with a name would be left behind by a kill.
        assert_eq!(sandbox.files(), [""; 0]);
    }
    drop(pipe);
    let output = child.wait_with_output().unwrap();
    let finished = Finished {
        status: output.status.code(),
        out: String::new(),
        err: String::from_utf8_lossy(&output.stderr).into(),
    };
    (finished, taken_mib)
}

#[test]
fn an_endless_pipe_stops_at_its_formats_limit() {
    for (line, start, filler, limit_mib, message) in [
        (
            "plain-bench explain --device cpu --shapes /dev/stdin",
            "",
            0,
            64,
            "limit of 64 MiB",
        ),
        (
            "plain-bench merge /dev/stdin -o m",
            r#"{"format": "tokenspeed-tuning""#,
            b' ',
            256,
            "limit of 256 MiB",
        ),
        (
            "plain-bench summary /dev/stdin",
            "",
            0,
            1,
            "this is not a save",
        ),
    ] {
        let (run, taken_mib) = feed(line, start, filler);
        run.expect(2).says(message);
        assert!(taken_mib <= limit_mib, "{line} took {taken_mib} MiB");
    }
}

#[test]
fn a_newer_partial_file_is_named() {
    let sandbox = Sandbox::new();
    let write = |name: &str, age_s: u64| {
        sandbox.write(name, tree(json!([work("gemm", 1, 1000)])));
        let file = File::options()
            .write(true)
            .open(sandbox.path(name))
            .unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(age_s))
            .unwrap();
    };
    let summary = || sandbox.run("plain-bench summary p.hatchet");
    write("p.hatchet.partial", 60);
    summary().expect(2).says("but p.hatchet.partial is there");
    write("p.hatchet", 90);
    summary()
        .expect(0)
        .says("p.hatchet.partial is newer than p.hatchet");
    sandbox
        .run("plain-bench report p.hatchet")
        .expect(0)
        .says("is newer");
    write("p.hatchet", 30);
    assert_eq!(summary().expect(0).warnings(), 0);
    write("p.hatchet.partial.1", 10);
    summary().says("p.hatchet.partial.1 is newer");
}
