//! `--shapes` reads files as people save them.

use crate::support::{Finished, Sandbox, list};

fn run(content: &[u8]) -> Finished {
    let sandbox = Sandbox::new();
    sandbox.write("shapes.txt", content);
    sandbox.run("plain-bench verify cpu_packed_mm --device cpu --dtype bf16 --shapes shapes.txt --format json")
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

#[test]
fn every_spelling_gives_the_clean_files_shapes() {
    let texts = [
        "M,N,K\n1,2,1024\n4,5,6\n",
        "\u{feff}m, n, k\r\n1, 2, 1024\r\n\r\n,,\r\n4, 5, 6",
        "M,N,K\r1,2,1024\r4,5,6\r",
        "sep=;\nM;N;K;\n1;2;1024,0;\n4;5;6;\n",
        "Shapes of the model, by M\n\nM\tN\tK\n1\t2\t1 024\n4\t5\t6\n",
        "[draft] shapes,,\nM,N,K\n1,2,1024\n4,5,6\n",
        ",M,N,K,dtype\n0,1.0,2.0,1024.0,torch.bfloat16\n1,,,,\n2,4.0,5.0,6.0,BF16\n",
        "Unnamed: 0,K,N,M,bias\n0,1024,2,1,False\n1,6,5,4,\n",
        "#TYPE System.Management.Automation.PSCustomObject\n\"M\",\"N\",\"K\"\n\"1\",\"2\",\"1024\"\n\"4\",\"5\",\"6\"\n",
        "M|N|K\n1|2|1024\nM|N|K\n4|5|6\n1|2|1024\n",
        "M=1,N=2,K=1024\nM=4, N=5, K=6\n",
        r#"[{"M":1,"N":2,"K":1024},{"m":"4","n":5.0,"k":6e0}]"#,
        r#"[{"M":1,"N":2,"K":1024,"grid":[1,2],"bits":4},{"M":4,"N":5,"K":6,"type":"qkv"}]"#,
        "{\"M\":1,\"N\":2,\"K\":1024}\n\n{\"M\":4,\"N\":5,\"K\":6}\n",
        r#"{"M":{"0":1,"1":4},"N":{"0":2,"1":5},"K":{"0":1024,"1":6}}"#,
        r#"{"M":[1,4],"N":[2,5],"K":[1024,6]}"#,
        r#"{"0":{"M":1,"N":2,"K":1024},"1":{"M":4,"N":5,"K":6}}"#,
        r#"{"columns":["M","N","K"],"index":[0,1],"data":[[1,2,1024],[4,5,6]]}"#,
        r#"{"schema":{},"data":[{"index":0,"M":1,"N":2,"K":1024},{"index":1,"M":4,"N":5,"K":6}]}"#,
        "layer,M,N,K\nq,1,2,1024\nk,4,5,6\nTotal,5,7,1030\n",
        r#"{"value":[{"M":1,"N":2,"K":1024},{"M":4,"N":5,"K":6}],"Count":2}"#,
    ];
    let encoded = [
        utf16(texts[1], u16::to_le_bytes),
        utf16(texts[1], u16::to_be_bytes),
        utf16(texts[11], u16::to_le_bytes),
        [b"Gr\xf6\xdfen\n", texts[0].as_bytes()].concat(),
    ];
    for content in texts
        .iter()
        .map(|text| text.as_bytes())
        .chain(encoded.iter().map(Vec::as_slice))
    {
        let finished = run(content);
        assert_eq!(
            finished.status,
            Some(0),
            "{}\n{}",
            content.escape_ascii(),
            finished.err
        );
        let shapes: Vec<_> = list(&finished.json()["results"])
            .iter()
            .map(|result| result["shape"].to_string())
            .collect();
        assert_eq!(
            shapes,
            [r#"{"K":1024,"M":1,"N":2}"#, r#"{"K":6,"M":4,"N":5}"#],
            "{}",
            content.escape_ascii()
        );
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_cause() {
    for (content, message) in [
        ("M,N,K\n1,2,3\n\n\n1,2,\n", "shapes.txt:5: K is missing"),
        (
            "title\n\nM,N,K,bais\n1,2,3,true\n",
            "shapes.txt:4: unknown key \"bais\"; did you mean bias?",
        ),
        ("M,N,K,dytpe\n1,2,3,fp16\n", "did you mean dtype?"),
        ("M,N,depth,us\n1,2,3,4\n", "shapes.txt:2: K is missing"),
        (
            "rows,columns,bias\n1,2,true\n",
            "shapes.txt:2: M is missing",
        ),
        ("M=8..2,N=1,K=1", "M=8..2 ends before it starts"),
        (
            "M=0..2,N=1,K=1",
            "has an end that is not a positive integer",
        ),
        ("[{\"M\":[],\"N\":1,\"K\":1}]", "M=[] is an empty list"),
        (
            "M=1..999999999999999,N=1..999999999999999,K=1..999999999999999",
            "limit of 100000 shapes",
        ),
        ("M;N;K\n1;2;4,096\n", "shapes.txt:2: K=4,096 is ambiguous"),
        (
            "M,N,K\n1,2,4,096\n",
            "shapes.txt:2: the value 096 in column 4 has no name",
        ),
        ("M,N,K,m\n1,2,3,4\n", "shapes.txt:2: M is given twice"),
        ("M,N,K,dtype\n1,2,3,fp6\n", "shapes.txt:2: unknown dtype"),
        (
            "M,N,K\n# old\n#REF!,2,3\n1,2,3\n",
            "shapes.txt:3: M=#REF! is not a positive integer",
        ),
        ("1,2,3\n", "shapes.txt:1: no line names the columns"),
        (
            "1,2,3\nM,N,K\n4,5,6\n",
            "shapes.txt:1: these values come before the header",
        ),
        ("M,N,K\n", "no shapes"),
        ("", "no shapes"),
        (
            "[\n{\"M\":1,\"N\":2,\"K\":3},\n{\"M\":1.5,\"N\":2,\"K\":3}]",
            "shapes.txt:3: M=1.5 is not a positive integer",
        ),
        ("{\"M\":1,\"M\":2,\"N\":2,\"K\":3}", "M is given twice"),
        ("[\n{\"M\":1,", "shapes.txt:2: invalid JSON"),
        ("[[1,2,3]]", "expected a shape"),
        (
            "{\"M\":[1,2,3],\"N\":[1,2],\"K\":[1,2,3]}",
            "N has 2 values",
        ),
        (&"[".repeat(100_000), "invalid JSON"),
        ("PK\x03\x04", "save a workbook as CSV"),
        (
            &format!("M,N,K\n{}", "1,1,1\n".repeat(100_001)),
            "limit of 100000 shapes",
        ),
    ] {
        run(content.as_bytes()).expect(2).says(message);
    }
}

/// The op, dtype and shape of each problem that the flags give, and the run.
fn problems(sandbox: &Sandbox, flags: &str) -> (Vec<String>, Finished) {
    let run = sandbox.run(&format!("plain-bench --device cpu --bench-iters 1 --warmup-iters 0 --cache warm --no-verify --format json {flags}"));
    let run = run.expect(0);
    let text = |result: &serde_json::Value| {
        format!("{} {} {}", result["mode"], result["dtype"], result["shape"])
    };
    let mut problems = Vec::from_iter(
        list(&run.json()["results"])
            .iter()
            .map(|result| text(result).replace(['"', '{', '}'], "")),
    );
    problems.dedup();
    (problems, run)
}

#[test]
fn other_columns_of_a_file_are_ignored_with_one_note() {
    let sandbox = Sandbox::new();
    sandbox.write("a.csv", "cu_num,M,N,K,dtype,scaleAB,splitK,bw\n80,1,16,32,torch.float8_e4m3fnuz,True,0,7\n80,2,16,32,torch.bfloat16,False,0,9\n");
    let (found, run) = problems(&sandbox, "--shapes a.csv");
    assert_eq!(
        found,
        [
            "mm torch.float8_e4m3fn K:32,M:1,N:16",
            "mm torch.bfloat16 K:32,M:2,N:16"
        ]
    );
    assert_eq!(run.err.matches("ignored the columns").count(), 1);
    run.says("a.csv: ignored the columns cu_num, scaleAB, splitK, bw")
        .says("taken as fp8");

    sandbox.write("b.csv", "B,M,N,K,bias\n2,1,16,32,False\n");
    let (found, run) = problems(&sandbox, "--shapes b.csv");
    assert_eq!(found, ["bmm torch.bfloat16 B:2,K:32,M:1,N:16"]);
    run.says("ignored the columns bias");

    // Without its K, this would be a shape of three other ops.
    sandbox.write("c.csv", "M,N,KK\n1,16,32\n");
    sandbox
        .run("plain-bench explain --device cpu --shapes c.csv")
        .expect(2)
        .says("did you mean K?");
    sandbox
        .run("plain-bench explain --device cpu --shapes M=1,N=2,K=3,us=4")
        .expect(2)
        .says("unknown key \"us\"");
}

#[test]
fn a_sweep_gives_every_combination() {
    let sandbox = Sandbox::new();
    sandbox.write("s.csv", "M,N\n1..4,\"[8,16]\"\n");
    let all = ["1,N:8", "1,N:16", "2,N:8", "2,N:16", "4,N:8", "4,N:16"];
    for (shapes, expected) in [
        ("M=1..4,N=[8,16]", &all[..]),
        ("s.csv", &all),
        (r#"{"M":"1..4","N":[8,16]}"#, &all),
        (r#"[{"M":[1,2,4],"N":[8,16]}]"#, &all),
        (r#"{"M":[1,64],"N":8}"#, &["1,N:8", "64,N:8"]),
        (r#"{"M":[1,64],"N":[8]}"#, &["1,N:8", "64,N:8"]),
        ("M=3..10,N=8", &["3,N:8", "6,N:8", "10,N:8"]),
    ] {
        let expected = expected
            .iter()
            .map(|sizes| format!("rmsnorm torch.bfloat16 M:{sizes}"));
        let (found, _) = problems(&sandbox, &format!("--op norm.rmsnorm --shapes {shapes}"));
        assert_eq!(found, Vec::from_iter(expected), "{shapes}");
    }
}

#[test]
fn a_row_of_ten_million_commas_takes_little_memory() {
    use std::os::unix::process::CommandExt;
    const LIMIT_BYTES: u64 = 200 << 20;
    let sandbox = Sandbox::new();
    sandbox.write("s.csv", format!("M,N,K\n1,2,3{}\n", ",".repeat(10_000_000)));
    let mut command =
        sandbox.command("RAYON_NUM_THREADS=1 plain-bench explain --device cpu --shapes s.csv");
    let limit = libc::rlimit {
        rlim_cur: LIMIT_BYTES,
        rlim_max: LIMIT_BYTES,
    };
    // SAFETY: `setrlimit` is safe between fork and exec, and the pointer is to a live value.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_DATA, &limit) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        })
    };
    crate::support::finish(&mut command)
        .expect(0)
        .says("K=3, M=1, N=2");
}

#[test]
fn a_product_has_weights_of_4_bits_only_if_its_row_says_so() {
    let rows = "--shapes M=1,N=8,K=64;M=2,N=8,K=64,group_size=32";
    assert_eq!(
        problems(&Sandbox::new(), rows).0,
        [
            "mm torch.bfloat16 K:64,M:1,N:8",
            "mm_w4 torch.bfloat16 K:64,M:2,N:8,group_size:32"
        ]
    );
}
