//! cuBLASLt, the baseline of every GPU table.
//!
//! It is column-major, so it computes outᵀ = B · Aᵀ: our `B` is its first matrix, and our rows are its columns.

mod block_scales;

use std::{collections::hash_map::Entry, num::NonZeroUsize, sync::Mutex};

use rustc_hash::FxHashMap;

use self::block_scales::BlockScales;
use super::{
    Bmm, Mm,
    gpu::params::{Gemm, Operand, Params},
};
use crate::{
    DType, Device, Error, Result,
    cuda::{
        RelaxedCapture,
        cublas_lt::{Api, Heuristic, INVALID_VALUE, Object, api, layout, preference, product},
    },
    kernel,
    launch::{PACK_WIDTH, VECTOR_BYTES},
    sync::lock,
};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const CANDIDATES: usize = 8;
const MAX_PLANS: usize = 4096;
/// No kernel of the library asks for more, in bytes.
const MAX_ALIGNMENT: u64 = 256;

/// A device's handle, and its plans.
struct State {
    plans: FxHashMap<PlanKey, Plan>,
    handle: Object,
}

/// All that a plan depends on.
#[derive(PartialEq, Eq, Hash)]
struct PlanKey {
    dtype: DType,
    sizes: [usize; 4],
    /// The pitch and the batch stride of `A`, `B`, the output and the residual.
    strides: [[u64; 2]; 4],
    is_b_transposed: bool,
    has_bias: bool,
    has_residual: bool,
    has_scales: bool,
    has_block_scales: bool,
    scale_steps: [i32; 2],
    alignment: u32,
}

impl PlanKey {
    fn new(gemm: &Gemm) -> Self {
        let params = &gemm.params;
        let operands = [params.a, params.b, params.out, params.residual];
        Self {
            dtype: gemm.dtype,
            sizes: gemm.sizes(),
            strides: operands.map(|operand| [operand.pitch_bytes, operand.batch_bytes]),
            is_b_transposed: gemm.is_b_transposed,
            has_bias: params.bias != 0,
            has_residual: gemm.has_residual(),
            has_scales: params.a_scales.data != 0,
            has_block_scales: gemm.has_block_scales(),
            scale_steps: [params.a_scale_step, params.b_scale_step],
            alignment: alignment(gemm),
        }
    }
}

/// In bytes, of all addresses, and of the strides unless the sizes already imply them.
fn alignment(gemm: &Gemm) -> u32 {
    let params = &gemm.params;
    let mut bits = params.bias | MAX_ALIGNMENT;
    for operand in [params.a, params.b, params.out, params.residual] {
        bits |= if gemm.is_contiguous {
            operand.data
        } else {
            operand.alignment_bits()
        };
    }
    1 << bits.trailing_zeros()
}

struct Plan {
    product: Object,
    layouts: Layouts,
    /// Whether the bias is the matrix that is added, with all its rows at one address.
    adds_bias_as_matrix: bool,
    /// Best first, by the library's heuristic.
    candidates: Vec<Heuristic>,
}

struct Layouts {
    a: Object,
    b: Object,
    /// Of the matrix that is added to the product.
    added: Object,
    out: Object,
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
    supports = ["bias", "alpha", "scales", "block_scales", "residual", "strided", "b_transposed"],
    configs = ["2", "3", "4", "5", "6", "7", "8"],
)]
fn cublas_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, &Gemm::of_mm(device, &op)?)
}

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cublas",
    priority = 4,
    tags = ["baseline"],
    device = "cuda",
    available = is_installed,
    supports = ["strided"],
    configs = ["2", "3", "4", "5", "6", "7", "8"],
)]
fn cublas_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    run(device, &Gemm::of_bmm(device, &op)?)
}

fn run(device: &Device, gemm: &Gemm) -> Result<()> {
    let rank = device.config_as()?.unwrap_or(NonZeroUsize::MIN);
    let block_scales = BlockScales::reserve(device, gemm)?;
    let gemm = &block_scales.as_ref().map_or(*gemm, BlockScales::product);
    let params = &gemm.params;
    if !(params.a_scales.data | params.b_scales.data).is_multiple_of(VECTOR_BYTES as u64) {
        return Err(Error::unsupported(
            "cuBLASLt needs scales aligned to 16 bytes",
        ));
    }
    let api = api()?;
    let stream = device.stream()?;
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
    let plan = match plans.entry(PlanKey::new(gemm)) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(Plan::new(api, handle, gemm)?),
    };
    set_pointers(&mut plan.product, params, plan.adds_bias_as_matrix)?;
    let Some(candidate) = plan.candidates.get(rank.get() - 1) else {
        return Err(Error::unsupported(
            "cuBLASLt has no such kernel for this problem",
        ));
    };

    if let Some(scales) = &block_scales {
        scales.fill(device)?;
    }
    let workspace = device.cuda_scratch(WORKSPACE_BYTES)?;
    let (beta, added) = if plan.adds_bias_as_matrix {
        (1.0, params.bias)
    } else if gemm.has_residual() {
        (1.0, params.residual.data)
    } else {
        (0.0, params.out.data)
    };
    // SAFETY: the layouts describe the op's tensors, and the workspace has the size given.
    let status = unsafe {
        (api.cublasLtMatmul)(
            handle.raw,
            plan.product.raw,
            &params.alpha,
            params.b.data,
            plan.layouts.b.raw,
            params.a.data,
            plan.layouts.a.raw,
            &beta,
            added,
            plan.layouts.added.raw,
            params.out.data,
            plan.layouts.out.raw,
            &candidate.algorithm,
            workspace.address(),
            WORKSPACE_BYTES,
            stream.cu_stream().cast(),
        )
    };
    api.check("cublasLtMatmul", status)
}

/// Points the product at this call's bias and scales.
fn set_pointers(descriptor: &mut Object, params: &Params, adds_bias_as_matrix: bool) -> Result<()> {
    let bias = if adds_bias_as_matrix { 0 } else { params.bias };
    for (attribute, address) in [
        (product::BIAS, bias),
        (product::A_SCALES, params.b_scales.data),
        (product::B_SCALES, params.a_scales.data),
    ] {
        if address != 0 {
            descriptor.set(attribute, address)?;
        }
    }
    Ok(())
}

impl Plan {
    fn new(api: &Api, handle: &Object, gemm: &Gemm) -> Result<Self> {
        let is_fp8 = gemm.dtype == DType::F8E4M3;
        if is_fp8 && gemm.is_b_transposed {
            return Err(Error::unsupported(
                "cuBLASLt needs b stored as [N, K] in fp8",
            ));
        }
        let [_, _, n, k] = gemm.sizes();
        let alignment = alignment(gemm);
        // On rows that are not aligned, the library's bias epilogue rounds the product before it adds.
        let is_aligned = (n | k).is_multiple_of(PACK_WIDTH) && alignment as usize >= VECTOR_BYTES;
        let adds_bias_as_matrix = gemm.params.bias != 0 && !is_fp8 && !is_aligned;
        if adds_bias_as_matrix && gemm.has_residual() {
            return Err(Error::unsupported(
                "cuBLASLt needs aligned rows for both a bias and a residual",
            ));
        }

        let mut plan = Self {
            product: describe_product(api, gemm, adds_bias_as_matrix)?,
            layouts: Layouts::new(api, gemm, adds_bias_as_matrix)?,
            adds_bias_as_matrix,
            candidates: Vec::new(),
        };
        plan.candidates = match plan.ask_heuristic(api, handle, alignment) {
            Err(Error::Vendor {
                code: INVALID_VALUE,
                ..
            }) if !gemm.is_contiguous || gemm.has_block_scales() => {
                return Err(Error::unsupported(
                    "cuBLASLt does not take these strides or scales",
                ));
            }
            outcome => outcome?,
        };
        Ok(plan)
    }

    fn ask_heuristic(&self, api: &Api, handle: &Object, alignment: u32) -> Result<Vec<Heuristic>> {
        let mut wishes = Object::preference(api)?;
        wishes.set(preference::WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // Adding partial sums in the output's dtype would not be fp32 accumulation.
        wishes.set(preference::REDUCTIONS, preference::REDUCE_IN_COMPUTE_TYPE)?;
        for attribute in preference::ALIGNMENTS {
            wishes.set(attribute, alignment)?;
        }

        let mut candidates = vec![Heuristic::default(); CANDIDATES];
        let mut found = 0;
        // SAFETY: every object is live, and there is room for `CANDIDATES` results.
        let status = unsafe {
            (api.cublasLtMatmulAlgoGetHeuristic)(
                handle.raw,
                self.product.raw,
                self.layouts.b.raw,
                self.layouts.a.raw,
                self.layouts.added.raw,
                self.layouts.out.raw,
                wishes.raw,
                CANDIDATES as i32,
                candidates.as_mut_ptr(),
                &mut found,
            )
        };
        api.check("cublasLtMatmulAlgoGetHeuristic", status)?;
        candidates.truncate(found as usize);
        Ok(candidates)
    }
}

fn describe_product(api: &Api, gemm: &Gemm, adds_bias_as_matrix: bool) -> Result<Object> {
    let params = &gemm.params;
    let mut descriptor = Object::product(api)?;
    // Stored as [N, K], `B` is a column-major K×N matrix, which the product needs transposed.
    descriptor.set(product::TRANSPOSE_A, i32::from(!gemm.is_b_transposed))?;
    if params.bias != 0 && !adds_bias_as_matrix {
        descriptor.set(product::EPILOGUE, product::EPILOGUE_BIAS)?;
    }

    let a_is_per_channel = params.a_scale_step != 0;
    let b_is_per_channel = params.b_scale_step != 0;
    if a_is_per_channel || b_is_per_channel {
        let [_, m, n, _] = gemm.sizes();
        if (!a_is_per_channel && m > 1) || (!b_is_per_channel && n > 1) {
            return Err(Error::unsupported(
                "cuBLASLt cannot mix per-tensor and per-channel scales",
            ));
        }
        for mode in product::SCALE_MODES {
            let too_old = |_| Error::unsupported("per-channel scales need cuBLASLt 12.9 or later");
            descriptor
                .set(mode, product::SCALE_PER_CHANNEL)
                .map_err(too_old)?;
        }
    }
    if gemm.has_block_scales() {
        let values = [product::SCALE_PER_128_BY_128, product::SCALE_PER_128];
        for (mode, value) in product::SCALE_MODES.into_iter().zip(values) {
            let too_old = |_| Error::unsupported("block scales need cuBLASLt 12.9 or later");
            descriptor.set(mode, value).map_err(too_old)?;
        }
    }
    set_pointers(&mut descriptor, params, adds_bias_as_matrix)?;
    Ok(descriptor)
}

impl Layouts {
    fn new(api: &Api, gemm: &Gemm, adds_bias_as_matrix: bool) -> Result<Self> {
        let params = &gemm.params;
        let [batch, m, n, k] = gemm.sizes();
        let out_dtype = super::mm::out_dtype(gemm.dtype);
        let describe = |operand: Operand, dtype: DType, rows: usize, columns: usize| {
            let pitch = leading_dimension(operand, dtype, rows, columns)?;
            let mut matrices = Object::layout(api, dtype, columns, rows, pitch)?;
            matrices.set(layout::BATCH, batch as i32)?;
            matrices.set(
                layout::BATCH_STRIDE,
                operand.batch_bytes as i64 / dtype.size() as i64,
            )?;
            Ok::<_, Error>(matrices)
        };
        Ok(Self {
            a: describe(params.a, gemm.dtype, m, k)?,
            b: if gemm.is_b_transposed {
                describe(params.b, gemm.dtype, k, n)?
            } else {
                describe(params.b, gemm.dtype, n, k)?
            },
            added: if adds_bias_as_matrix {
                Object::layout(api, out_dtype, n, m, 0)?
            } else if gemm.has_residual() {
                describe(params.residual, out_dtype, m, n)?
            } else {
                describe(params.out, out_dtype, m, n)?
            },
            out: describe(params.out, out_dtype, m, n)?,
        })
    }
}

/// The pitch of our rows in elements, which the library needs to be no less than a row even if there is only one.
fn leading_dimension(operand: Operand, dtype: DType, rows: usize, columns: usize) -> Result<usize> {
    let pitch = if rows == 1 {
        columns
    } else {
        operand.pitch_bytes as usize / dtype.size()
    };
    if pitch < columns || i32::try_from(pitch).is_err() {
        return Err(Error::unsupported(
            "cuBLASLt needs rows that do not overlap, at a pitch below 2^31",
        ));
    }
    Ok(pitch)
}
