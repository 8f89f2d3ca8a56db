//! The cycle profiler on a GPU.

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{
    DType, Graph, Result,
    cuda::{Launch, Module},
    megakernel::{Finished, Lanes, mega_kernel_profile, prepare_call},
    registry, shape,
};

use crate::{gpu, support};

static SPINS: Module = Module::from_source(
    "spins.cu",
    r#"#include <tokenspeed/cycle_trace.cuh>
    extern "C" __global__ void spins(tokenspeed::TraceBuffer buffer, unsigned more_in_last) {
        tokenspeed::Tracer tracer(buffer, blockIdx.x, threadIdx.x == 0);
        for (unsigned task = 0; task < 4 + (blockIdx.x + 1 == gridDim.x) * more_in_last; ++task) {
            unsigned long long start, now;
            tracer.begin(0, 0, task);
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
            do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
            while (now - start < 10000);
        }
    }"#,
);

fn spin(more_in_last: u32) -> Result<Finished> {
    let device = gpu();
    let (stream, lanes) = (device.stream()?, Lanes::new("spins", &["spin"], 100, 4));
    let (function, launch) = (SPINS.function(stream, "spins")?, Launch::new(100, 64));
    mega_kernel_profile().run(|_| {
        let call = prepare_call(&device, &lanes, "forward");
        // SAFETY: the arguments match the kernel, which touches only the buffer.
        unsafe { function.launch(stream, launch, &[&call.buffer(), &more_in_last]) }
            .map(|()| call.complete())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_spin_of_10_us_reads_so() {
    let finished = spin(0).unwrap();
    let mut times = Vec::from_iter(
        finished.trace().unwrap().invocations()[0]
            .records
            .iter()
            .map(|record| record.end_ns - record.start_ns),
    );
    times.sort();
    println!("a spin reads from {} to {} ns", times[0], times[399]);
    assert!(times.len() == 400 && times[0] >= 9800 && times[399] <= 10_200);
}

#[test]
#[ignore = "needs a GPU"]
fn exact_overflow_is_counted_and_writes_nothing() {
    let finished = spin(7).unwrap();
    assert_eq!(
        finished.trace().unwrap().warnings(),
        ["Device dropped 7 cycle trace records"]
    );
    assert_eq!(
        finished.trace().unwrap().invocations()[0].records.len(),
        400
    );
}

#[test]
#[ignore = "needs a GPU"]
fn the_megakernels_trace_is_ordered_and_fills_its_launch() {
    let (launch_us, window_us) =
        support::check_cycle_trace("cuda", "M=1,hidden=2048,intermediate=8192", 16);
    assert!((launch_us - window_us).abs() <= 0.02 * launch_us + 2.0);
}

/// The order in which workers get their tasks changes no sum, so any difference is a race.
#[test]
#[ignore = "needs a GPU"]
fn the_megakernel_repeats_its_result_in_a_graph_and_traced() -> tokenspeed_bench::Result<()> {
    let (device, op, kernel) = (
        gpu(),
        registry()?.op("mlp.decode")?,
        registry()?.kernel("mega_mlp")?,
    );
    let problem = op.problem(
        DType::BF16,
        &shape!(M = 2, hidden = 1024, intermediate = 2048, blocks = 12),
    )?;
    let mut workbench = Workbench::new(&device, op, problem, 3)?;
    let (operands, profiler) = (workbench.operands(), mega_kernel_profile().start()?);
    // SAFETY: the workbench outlives the graph.
    let graph = unsafe { Graph::capture(&device, || kernel.run_on(&device, operands)) }?;
    let mut outputs = std::collections::HashSet::new();
    for round in 0..200 {
        if round % 10 == 0 {
            kernel.run_on(&device, operands)
        } else {
            graph.replay()
        }?;
        outputs.insert(operands.get("out")?.to_bytes()?);
    }
    let finished = profiler.finish()?;
    assert_eq!(
        (outputs.len(), finished.trace()?.invocations().len()),
        (1, 20)
    );
    assert_eq!(
        finished.trace()?.warnings(),
        ["1 launches were captured in a CUDA graph, and not traced"]
    );
    Ok(())
}
