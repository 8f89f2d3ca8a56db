//! cuBLASLt, the baseline of every GPU table.
//!
//! It is column-major, so it computes outᵀ = B · Aᵀ: our `B` is its first matrix.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::{Bmm, Mm, gpu::params::Params};
use crate::{
    DType, Device, Error, Op, Problem, Result,
    cuda::{
        RelaxedCapture,
        cublas_lt::{Api, Heuristic, Object, api, layout, preference, product},
    },
    kernel,
    sync::lock,
};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const CANDIDATES: usize = 8;
const MAX_PLANS: usize = 4096;

/// A device's handle, and its plans by problem and alignment.
struct State {
    plans: FxHashMap<(Problem, u32), Plan>,
    handle: Object,
}

struct Plan {
    product: Object,
    /// Of `B`, `A`, the matrix that is added, and the output.
    layouts: [Object; 4],
    /// Whether the bias is that matrix, with all its rows at one address.
    adds_bias_as_matrix: bool,
    /// Best first, by the library's heuristic.
    candidates: Vec<Heuristic>,
}

fn is_installed() -> Result<()> {
    api().map(drop)
}

/// By default it takes the heuristic's first candidate. A configuration names another.
#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cublas",
    priority = 4,
    tags = ["baseline"],
    device = "cuda",
    available = is_installed,
    supports = ["bias", "alpha", "scales"],
    configs = ["2", "3", "4", "5", "6", "7", "8"],
)]
fn cublas_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, op.describe(), Params::new(device, &op)?)
}

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cublas",
    priority = 4,
    tags = ["baseline"],
    device = "cuda",
    available = is_installed,
    configs = ["2", "3", "4", "5", "6", "7", "8"],
)]
fn cublas_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    run(device, op.describe(), Params::batched(device, &op)?)
}

fn run(device: &Device, problem: Problem, params: Params) -> Result<()> {
    let (api, dtype, stream) = (api()?, problem.dtype, device.stream()?);
    stream.context().bind_to_thread()?;
    let _relaxed = RelaxedCapture::enter();
    let state = device.attachment(|| {
        Ok(Mutex::new(State {
            plans: FxHashMap::default(),
            handle: Object::handle(api)?,
        }))
    })?;
    let State { plans, handle } = &mut *lock(&state);
    if plans.len() >= MAX_PLANS {
        plans.clear();
    }
    let alignment = 1 << (params.a | params.b | params.out | params.bias | 256).trailing_zeros();
    let plan = match plans.entry((problem, alignment)) {
        std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
        std::collections::hash_map::Entry::Vacant(new) => {
            new.insert(Plan::new(api, handle, dtype, &params, alignment)?)
        }
    };
    point_at(&mut plan.product, &params, plan.adds_bias_as_matrix)?;
    let rank = device
        .config()
        .and_then(|config| config.parse().ok())
        .unwrap_or(1usize);
    let candidate = plan
        .candidates
        .get(rank - 1)
        .ok_or_else(|| Error::unsupported("cuBLASLt has no such kernel for this problem"))?;

    let workspace = device.cuda_scratch(WORKSPACE_BYTES)?;
    let [b, a, added, out] = plan.layouts.each_ref().map(|layout| layout.raw);
    let (beta, added_address) = if plan.adds_bias_as_matrix {
        (1.0, params.bias)
    } else {
        (0.0, params.out)
    };
    // SAFETY: the layouts describe the op's tensors, and the workspace has the size given.
    let status = unsafe {
        (api.cublasLtMatmul)(
            handle.raw,
            plan.product.raw,
            &params.alpha,
            params.b,
            b,
            params.a,
            a,
            &beta,
            added_address,
            added,
            params.out,
            out,
            &candidate.algorithm,
            workspace.address(),
            WORKSPACE_BYTES,
            stream.cu_stream().cast(),
        )
    };
    api.check("cublasLtMatmul", status)
}

fn point_at(descriptor: &mut Object, params: &Params, without_bias: bool) -> Result<()> {
    let bias = if without_bias { 0 } else { params.bias };
    let pointers = [
        (product::BIAS, bias),
        (product::A_SCALES, params.b_scales),
        (product::B_SCALES, params.a_scales),
    ];
    pointers
        .into_iter()
        .filter(|(_, address)| *address != 0)
        .try_for_each(|(attribute, address)| descriptor.set(attribute, address))
}

impl Plan {
    fn new(
        api: &Api,
        handle: &Object,
        dtype: DType,
        params: &Params,
        alignment: u32,
    ) -> Result<Self> {
        let mut descriptor = Object::product(api)?;
        descriptor.set(product::TRANSPOSE_A, 1i32)?;
        let ([batch, m, n, k], is_fp8) = (params.sizes(), dtype == DType::F8E4M3);
        // On rows that are not aligned, the library's bias epilogue rounds the product before it adds.
        let adds_bias_as_matrix =
            params.bias != 0 && !is_fp8 && !(n | k | (alignment as usize / 2)).is_multiple_of(8);
        if params.bias != 0 && !adds_bias_as_matrix {
            descriptor.set(product::EPILOGUE, product::EPILOGUE_BIAS)?;
        }
        if params.a_scale_step + params.b_scale_step > 0 {
            if (params.a_scale_step == 0 && m > 1) || (params.b_scale_step == 0 && n > 1) {
                return Err(Error::unsupported(
                    "cuBLASLt cannot mix per-tensor and per-channel scales",
                ));
            }
            for mode in product::SCALE_MODES {
                let too_old =
                    |_| Error::unsupported("per-channel scales need cuBLASLt 12.9 or later");
                descriptor
                    .set(mode, product::SCALE_PER_CHANNEL)
                    .map_err(too_old)?;
            }
        }
        if !(params.a_scales | params.b_scales).is_multiple_of(16) {
            return Err(Error::unsupported(
                "cuBLASLt needs scales aligned to 16 bytes",
            ));
        }
        point_at(&mut descriptor, params, adds_bias_as_matrix)?;
        let matrices = |dtype, rows: usize, columns: usize, pitch| -> Result<Object> {
            let mut matrices = Object::layout(api, dtype, rows, columns, pitch)?;
            matrices.set(layout::BATCH, batch as i32)?;
            matrices.set(
                layout::BATCH_STRIDE,
                if batch > 1 {
                    (rows * columns) as i64
                } else {
                    0
                },
            )?;
            Ok(matrices)
        };
        let out_dtype = super::mm::out_dtype(dtype);
        let added = matrices(out_dtype, n, m, if adds_bias_as_matrix { 0 } else { n })?;
        let layouts = [
            matrices(dtype, k, n, k)?,
            matrices(dtype, k, m, k)?,
            added,
            matrices(out_dtype, n, m, n)?,
        ];

        let mut wishes = Object::preference(api)?;
        wishes.set(preference::WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // Adding partial sums in the output's dtype would not be fp32 accumulation.
        wishes.set(preference::REDUCTIONS, preference::REDUCE_IN_COMPUTE_TYPE)?;
        preference::ALIGNMENTS
            .into_iter()
            .try_for_each(|attribute| wishes.set(attribute, alignment))?;
        let (mut candidates, mut found) = (vec![Heuristic::default(); CANDIDATES], 0);
        let [b, a, added, out] = layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: every object is live, and there is room for `CANDIDATES` results.
        let status = unsafe {
            let (count, results) = (CANDIDATES as i32, candidates.as_mut_ptr());
            (api.cublasLtMatmulAlgoGetHeuristic)(
                handle.raw,
                descriptor.raw,
                b,
                a,
                added,
                out,
                wishes.raw,
                count,
                results,
                &mut found,
            )
        };
        api.check("cublasLtMatmulAlgoGetHeuristic", status)?;
        candidates.truncate(found as usize);
        Ok(Self {
            product: descriptor,
            layouts,
            adds_bias_as_matrix,
            candidates,
        })
    }
}
