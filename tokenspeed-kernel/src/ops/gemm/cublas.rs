//! cuBLASLt, the baseline of every GPU table.
//!
//! It is column-major, so it computes outᵀ = B · Aᵀ: our `B` is its first matrix.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::{Mm, gpu::params::Params};
use crate::{
    Device, Error, Op, Problem, Result,
    cuda::{
        RelaxedCapture,
        cublas_lt::{Api, Heuristic, Object, api, preference, product},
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
    /// Of `B`, `A` and the output.
    layouts: [Object; 3],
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
    let (api, params, stream) = (api()?, Params::new(device, &op)?, device.stream()?);
    stream.context().bind_to_thread()?;
    let _relaxed = RelaxedCapture::enter();
    let state =
        device.attachment(|| Ok(Mutex::new(State { plans: FxHashMap::default(), handle: Object::handle(api)? })))?;
    let State { plans, handle } = &mut *lock(&state);
    if plans.len() >= MAX_PLANS {
        plans.clear();
    }
    let alignment = 1 << (params.a | params.b | params.out | params.bias | 256).trailing_zeros();
    let plan = match plans.entry((op.describe(), alignment)) {
        std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
        std::collections::hash_map::Entry::Vacant(new) => new.insert(Plan::new(api, handle, &op, &params, alignment)?),
    };
    point_at(&mut plan.product, &params)?;
    let rank = device.config().and_then(|config| config.parse().ok()).unwrap_or(1usize);
    let candidate = plan
        .candidates
        .get(rank - 1)
        .ok_or_else(|| Error::unsupported("cuBLASLt has no such kernel for this problem"))?;

    let workspace = device.cuda_scratch(WORKSPACE_BYTES)?;
    let [b, a, out] = plan.layouts.each_ref().map(|layout| layout.raw);
    // SAFETY: the layouts describe the op's tensors, and the workspace has the size given.
    let status = unsafe {
        (api.cublasLtMatmul)(
            handle.raw,
            plan.product.raw,
            &op.alpha(),
            params.b,
            b,
            params.a,
            a,
            &0.0,
            params.out,
            out,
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

fn point_at(descriptor: &mut Object, params: &Params) -> Result<()> {
    let pointers =
        [(product::BIAS, params.bias), (product::A_SCALES, params.b_scales), (product::B_SCALES, params.a_scales)];
    pointers
        .into_iter()
        .filter(|(_, address)| *address != 0)
        .try_for_each(|(attribute, address)| descriptor.set(attribute, address))
}

impl Plan {
    fn new(api: &Api, handle: &Object, op: &Mm<'_>, params: &Params, alignment: u32) -> Result<Self> {
        let mut descriptor = Object::product(api)?;
        descriptor.set(product::TRANSPOSE_A, 1i32)?;
        if op.bias().is_some() {
            descriptor.set(product::EPILOGUE, product::EPILOGUE_BIAS)?;
        }
        if let Some(scales) = op.scales().filter(|_| params.a_scale_step + params.b_scale_step > 0) {
            if (scales.a.len(), scales.b.len()) != (op.m(), op.n()) {
                return Err(Error::unsupported("cuBLASLt cannot mix per-tensor and per-channel scales"));
            }
            for mode in product::SCALE_MODES {
                let too_old = |_| Error::unsupported("per-channel scales need cuBLASLt 12.9 or later");
                descriptor.set(mode, product::SCALE_PER_CHANNEL).map_err(too_old)?;
            }
        }
        if !(params.a_scales | params.b_scales).is_multiple_of(16) {
            return Err(Error::unsupported("cuBLASLt needs scales aligned to 16 bytes"));
        }
        point_at(&mut descriptor, params)?;
        let layouts = [
            Object::layout(api, op.dtype(), op.k(), op.n())?,
            Object::layout(api, op.dtype(), op.k(), op.m())?,
            Object::layout(api, op.out().dtype(), op.n(), op.m())?,
        ];

        let mut wishes = Object::preference(api)?;
        wishes.set(preference::WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // Adding partial sums in the output's dtype would not be fp32 accumulation.
        wishes.set(preference::REDUCTIONS, preference::REDUCE_IN_COMPUTE_TYPE)?;
        preference::ALIGNMENTS.into_iter().try_for_each(|attribute| wishes.set(attribute, alignment))?;
        let (mut candidates, mut found) = (vec![Heuristic::default(); CANDIDATES], 0);
        let [b, a, out] = layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: every object is live, and there is room for `CANDIDATES` results.
        let status = unsafe {
            let (count, results) = (CANDIDATES as i32, candidates.as_mut_ptr());
            (api.cublasLtMatmulAlgoGetHeuristic)(
                handle.raw,
                descriptor.raw,
                b,
                a,
                out,
                out,
                wishes.raw,
                count,
                results,
                &mut found,
            )
        };
        api.check("cublasLtMatmulAlgoGetHeuristic", status)?;
        candidates.truncate(found as usize);
        Ok(Self { product: descriptor, layouts, candidates })
    }
}
