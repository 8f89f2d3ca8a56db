//! Compiling a user's CUDA file at run time.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use tokenspeed_kernel::cuda::HEADERS;

use crate::support::{Finished, Sandbox};

const KERNEL: &str = "extern \"C\" __global__ void k(int* x) { *x = VALUE; }";

/// Prints the machine code of k.cu.
fn compile(sandbox: &Sandbox, options: &str) -> Finished {
    sandbox.run(&format!("@CACHE_DIR=cache workload compile k.cu {options}"))
}

fn cache_entries(sandbox: &Sandbox) -> Vec<PathBuf> {
    let folder = sandbox.path("cache/nvrtc").read_dir().unwrap();
    folder.map(|entry| entry.unwrap().path()).collect()
}

#[test]
#[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
fn a_file_is_compiled_again_only_when_it_or_a_header_changes() {
    let sandbox = Sandbox::new();
    let includes =
        "#include <cuda_bf16.h>\n#include <tokenspeed/cycle_trace.cuh>\n#include \"k.cuh\"\n";
    sandbox.write("k.cu", format!("{includes}{KERNEL}"));
    sandbox.write("k.cuh", "#define VALUE 1");
    let first = compile(&sandbox, "").expect(0).out;
    let entry = cache_entries(&sandbox).remove(0);
    let inode = entry.metadata().unwrap().ino();
    assert_eq!(compile(&sandbox, "").out, first);
    assert_eq!(entry.metadata().unwrap().ino(), inode);

    std::fs::write(&entry, &std::fs::read(&entry).unwrap()[..100]).unwrap();
    assert_eq!(compile(&sandbox, "").out, first);

    sandbox.write("k.cuh", "#define VALUE 2");
    assert_ne!(compile(&sandbox, "").expect(0).out, first);
    assert_eq!(cache_entries(&sandbox).len(), 2);

    sandbox.write("k.cuh", "");
    compile(&sandbox, "").expect(1).says("k.cu(4): error");
}

#[test]
#[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
fn the_cache_tells_defines_and_headers_in_include_paths_apart() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("include")).unwrap();
    sandbox.write("k.cu", format!("#include <value.cuh>\n{KERNEL}"));
    sandbox.write("include/value.cuh", "#define VALUE (BASE + STEP)");
    compile(&sandbox, "-DBASE=1 -DSTEP=2")
        .expect(1)
        .says("value.cuh");

    let code = |defines: &str| {
        compile(&sandbox, &format!("-Iinclude {defines}"))
            .expect(0)
            .out
    };
    let first = code("-DBASE=1 -DSTEP=2");
    assert_eq!(code("-DSTEP=2 -DBASE=1"), first);
    assert_eq!(cache_entries(&sandbox).len(), 1);
    assert_ne!(code("-DBASE=1 -DSTEP=3"), first);

    sandbox.write("include/value.cuh", "#define VALUE (BASE - STEP)");
    assert_ne!(code("-DBASE=1 -DSTEP=2"), first);
    assert_eq!(cache_entries(&sandbox).len(), 3);

    compile(&sandbox, "-D2X=1")
        .expect(1)
        .says("it is not an identifier");
}

#[test]
#[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
fn each_of_our_headers_compiles_alone() {
    let sandbox = Sandbox::new();
    for (header, _) in HEADERS {
        sandbox.write("k.cu", format!("#include <{header}>\n{KERNEL}"));
        compile(&sandbox, "-DVALUE=1").expect(0);
    }
}

#[test]
#[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
fn our_headers_coexist_with_the_toolkits() {
    let ours: String = HEADERS
        .iter()
        .map(|(header, _)| format!("#include <{header}>\n"))
        .collect();
    // An installed CUDA 12.4 has a CUB that NVRTC cannot compile. The wheels of `cargo xtask ci` have a later one.
    let theirs = "#include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #include <cooperative_groups.h>
        #include <cub/version.cuh>
        #define CUB_COMPILES (CUB_VERSION >= 200700)
        #if CUB_COMPILES
        #include <cub/block/block_reduce.cuh>
        #endif\n";
    let kernel = r#"extern "C" __global__ void k(const __nv_bfloat16* x, float* out) {
        *out = tokenspeed::silu(x[cooperative_groups::this_thread_block().thread_rank()]);
        #if CUB_COMPILES
        using Reduce = cub::BlockReduce<float, 128>;
        __shared__ Reduce::TempStorage storage;
        *out = Reduce(storage).Sum(*out);
        #endif
    }"#;

    let sandbox = Sandbox::new();
    for includes in [format!("{ours}{theirs}"), format!("{theirs}{ours}")] {
        sandbox.write("k.cu", includes + kernel);
        compile(&sandbox, "").expect(0);
    }
}
