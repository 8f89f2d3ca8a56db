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
        "{\"M\":1,\"N\":2,\"K\":1024}\n\n{\"M\":4,\"N\":5,\"K\":6}\n",
        r#"{"M":{"0":1,"1":4},"N":{"0":2,"1":5},"K":{"0":1024,"1":6}}"#,
        r#"{"M":[1,4],"N":[2,5],"K":[1024,6]}"#,
        r#"{"0":{"M":1,"N":2,"K":1024},"1":{"M":4,"N":5,"K":6}}"#,
        r#"{"columns":["M","N","K"],"index":[0,1],"data":[[1,2,1024],[4,5,6]]}"#,
        r#"{"schema":{},"data":[{"index":0,"M":1,"N":2,"K":1024},{"index":1,"M":4,"N":5,"K":6}]}"#,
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
            "title\n\nM,N,K,Q\n1,2,3,4\n",
            "shapes.txt:4: unknown key \"Q\"",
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
        ("{\"M\":[1,2],\"N\":[1],\"K\":[1]}", "N has 1 values"),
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
