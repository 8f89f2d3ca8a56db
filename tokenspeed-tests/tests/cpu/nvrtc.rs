//! Compiling a user's CUDA file at run time.

use std::os::unix::fs::MetadataExt;

use crate::support::Sandbox;

#[test]
#[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
fn a_file_is_compiled_again_only_when_it_or_a_header_changes() {
    let sandbox = Sandbox::new();
    let compile = || sandbox.run("@CACHE_DIR=cache workload compile k.cu");
    let entries = || {
        Vec::from_iter(
            sandbox
                .path("cache/nvrtc")
                .read_dir()
                .unwrap()
                .map(|entry| entry.unwrap().path()),
        )
    };
    let includes =
        "#include <cuda_bf16.h>\n#include <tokenspeed/cycle_trace.cuh>\n#include \"k.cuh\"\n";
    sandbox.write(
        "k.cu",
        format!("{includes}extern \"C\" __global__ void k(int* x) {{ *x = VALUE; }}"),
    );
    sandbox.write("k.cuh", "#define VALUE 1");
    let (first, entry) = (compile().expect(0).out, entries().remove(0));
    let inode = entry.metadata().unwrap().ino();
    assert_eq!(
        (compile().out, entry.metadata().unwrap().ino()),
        (first.clone(), inode)
    );

    std::fs::write(&entry, &std::fs::read(&entry).unwrap()[..100]).unwrap();
    assert_eq!(compile().out, first);
    sandbox.write("k.cuh", "#define VALUE 2");
    assert!(compile().expect(0).out != first && entries().len() == 2);
    sandbox.write("k.cuh", "");
    compile().expect(1).says("k.cu(4): error");
}
