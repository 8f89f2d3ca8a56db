//! The ways in which a user's CUDA reaches the GPU.

use std::{path::PathBuf, process::Command};

use tokenspeed_kernel::{
    DType, Device, Error, Result, Tensor,
    cuda::{Function, HEADERS, Launch, Module},
    launch::{Indices, Matrix, check_struct, cuda_struct, launch},
};

use crate::{gpu, support::Sandbox};

const THREADS: u32 = 64;
const FILL: &str = r#"extern "C" __global__ void fill(int* x) { x[threadIdx.x] = VALUE; }"#;

/// Runs a kernel of one block that takes an array with an element per thread, and returns the first.
fn first_output(device: &Device, function: Function) -> Result<i32> {
    let x = Tensor::zeros(device, DType::I32, &[THREADS as usize])?;
    let address = x.cuda_address(device)?;
    // SAFETY: each of these kernels takes one pointer, and writes no more than an element per thread.
    unsafe { function.launch(device.stream()?, Launch::new(1, THREADS), &[&address]) }?;
    Ok(x.to_vec::<i32>()?[0])
}

fn filled_by(device: &Device, module: &Module) -> Result<i32> {
    first_output(device, module.function(device.stream()?, "fill")?)
}

/// Compiles `FILL`, for the value 7, into the file `fill.KIND`.
fn nvcc(sandbox: &Sandbox, kind: &str, arch: u32) -> PathBuf {
    sandbox.write("fill.cu", FILL);
    let output = sandbox.path(&format!("fill.{kind}"));
    let status = Command::new("nvcc")
        .args([format!("--{kind}"), format!("-arch=sm_{arch}")])
        .args(["-DVALUE=7", "-o"])
        .args([&output, &sandbox.path("fill.cu")])
        .status()
        .expect("nvcc is in PATH");
    assert!(status.success(), "nvcc cannot make {}", output.display());
    output
}

#[test]
#[ignore = "needs a GPU"]
fn include_paths_and_defines_select_variants() -> Result<()> {
    let device = gpu();
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("include")).unwrap();
    sandbox.write("include/value.cuh", "#define VALUE (10 * TENS + ONES)");
    sandbox.write("fill.cu", format!("#include <value.cuh>\n{FILL}"));
    let module = Module::from_path(sandbox.path("fill.cu"))
        .include_path(sandbox.path("include"))
        .define("TENS", 1)
        .define("ONES", 2);
    let with = |defines: &[(&str, i32)]| {
        first_output(
            &device,
            module.function_with(device.stream()?, "fill", defines)?,
        )
    };

    assert_eq!(filled_by(&device, &module)?, 12);
    assert_eq!(with(&[("ONES", 3)])?, 13);
    assert_eq!(with(&[("ONES", 4), ("TENS", 5)])?, 54);

    // A variant that is loaded needs its file no more.
    std::fs::remove_file(sandbox.path("fill.cu")).unwrap();
    assert_eq!(with(&[("TENS", 5), ("ONES", 4)])?, 54);
    assert!(matches!(with(&[("ONES", 6)]), Err(Error::Io { .. })));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn cub_and_cooperative_groups_run_beside_our_headers() -> Result<()> {
    let includes: String = HEADERS
        .iter()
        .map(|(header, _)| format!("#include <{header}>\n"))
        .collect();
    let kernel = r#"
        #include <cooperative_groups.h>
        #include <cub/block/block_reduce.cuh>

        extern "C" __global__ void fill(int* x) {
            using Reduce = cub::BlockReduce<int, THREADS>;
            __shared__ Reduce::TempStorage storage;
            const int rank = cooperative_groups::this_thread_block().thread_rank();
            const int sum = Reduce(storage).Sum(rank);
            x[rank] = sum + tokenspeed::block_reduce(1.f, tokenspeed::Sum{});
        }"#;
    let sandbox = Sandbox::new();
    sandbox.write("sum.cu", includes + kernel);
    let module = Module::from_path(sandbox.path("sum.cu")).define("THREADS", THREADS);
    assert_eq!(
        filled_by(&gpu(), &module)?,
        (1..=THREADS as i32).sum::<i32>()
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_launch_helpers_gather_strided_rows() -> Result<()> {
    static MODULE: Module = Module::from_source(
        "gather.cu",
        r#"
        #include <tokenspeed/dependent_launch.cuh>
        #include <tokenspeed/tensors.cuh>

        struct Params {
            tokenspeed::Matrix<const float> table;
            tokenspeed::Indices ids;
            float* out;
            unsigned rows;
        };

        extern "C" __global__ void gather(const Params p) {
            tokenspeed::follow_previous_kernel();
            const tokenspeed::Index id = p.ids.load(threadIdx.x);
            p.out[threadIdx.x] = id.is_below(p.rows) ? *p.table.row(id.low) : -1.f;
        }"#,
    );
    cuda_struct! {
        struct Params {
            table: Matrix,
            ids: Indices,
            out: u64,
            rows: u32,
        }
    }
    check_struct::<Params>(&MODULE)?;

    let device = gpu().with_overlap(true);
    let table = Tensor::from_slice(&device, &[0f32, 1.0, 2.0, 3.0, 4.0, 5.0], &[2, 3])?;
    let ids = Tensor::from_slice(&device, &[1i64, 0, 1 << 32, -1], &[4])?;
    let mut out = Tensor::zeros(&device, DType::F32, &[4])?;
    let second_column = table.view().narrow(1, 1, 1)?;
    let params = Params {
        table: Matrix::new(&device, &second_column)?,
        ids: Indices::new(&device, &ids)?,
        out: out.view_mut().cuda_address(&device)?,
        rows: 2,
    };
    // SAFETY: the kernel follows the previous one, has a thread per id, and checks each id.
    unsafe { launch(&device, &MODULE, "gather", Launch::new(1, 4), &[&params]) }?;
    assert_eq!(out.to_vec::<f32>()?, [4.0, 1.0, -1.0, -1.0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU and nvcc"]
fn compiled_files_load_and_truncated_ones_are_errors() -> Result<()> {
    let device = gpu();
    let sandbox = Sandbox::new();
    for kind in ["ptx", "cubin", "fatbin"] {
        let path = nvcc(&sandbox, kind, device.info().arch);
        assert_eq!(filled_by(&device, &Module::from_path(&path))?, 7, "{kind}");

        let bytes: &'static [u8] = std::fs::read(&path).unwrap().leak();
        if kind != "ptx" {
            assert_eq!(filled_by(&device, &Module::from_cubin(bytes))?, 7, "{kind}");
        }
        std::fs::write(&path, &bytes[..bytes.len() - 20]).unwrap();
        let error = filled_by(&device, &Module::from_path(&path))
            .unwrap_err()
            .to_string();
        let expected = if kind == "ptx" {
            "cuModuleLoadData"
        } else {
            "is truncated"
        };
        assert!(error.contains(expected), "{kind}: {error}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU and nvcc"]
fn a_cubin_for_another_card_is_unsupported() {
    let device = gpu();
    let sandbox = Sandbox::new();
    let other_arch = if device.info().arch >= 90 { 80 } else { 90 };
    let module = Module::from_path(nvcc(&sandbox, "cubin", other_arch));
    let outcome = filled_by(&device, &module);
    assert!(matches!(outcome, Err(Error::Unsupported(_))), "{outcome:?}");
}

#[test]
#[ignore = "needs a GPU and nvcc"]
fn only_code_for_sm_90_or_later_can_overlap() -> Result<()> {
    let device = gpu();
    let sandbox = Sandbox::new();
    for arch in [80, device.info().arch] {
        for kind in ["ptx", "fatbin"] {
            let module = Module::from_path(nvcc(&sandbox, kind, arch));
            let function = module.function(device.stream()?, "fill")?;
            assert_eq!(function.can_overlap(), arch >= 90, "{kind} for sm_{arch}");
        }
    }
    Ok(())
}
