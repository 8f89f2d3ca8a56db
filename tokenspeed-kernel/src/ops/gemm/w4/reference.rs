//! The product in f64, and how far from it a right kernel may be.

use rayon::prelude::*;

use super::{
    group_size_in,
    weights::{HostWeights, check_zero_points},
};
use crate::{
    DType, Expected, Inputs, Result, Tensor,
    cuda::{Launch, Module, embed_ptx},
    launch::cuda_struct,
    ops::{
        define::{FP32_ROUNDING, sizes},
        doubles::Doubles,
        gemm::epilogue,
    },
};

/// Per output, Σ a·w and √Σ (a·w)².
struct Sums {
    products: Vec<f64>,
    norms: Vec<f32>,
}

/// The error that a right kernel may make, as a share of √Σ (a·w)².
///
/// Rounding a weight to the dtype changes its product by up to a share u. Those errors have random
/// signs, so their sum has a deviation of at most u / √3, and six of those are admitted. The fp32
/// additions err as in `gemm.mm`, where Σ |a·w| is at most √K times as much.
fn relative_error(k: usize, dtype: DType) -> f64 {
    let of_weights = 6.0 * dtype.rounding_error(1.0) / 3f64.sqrt();
    let root_k = (k as f64).sqrt();
    of_weights + (root_k + 8.0) * FP32_ROUNDING * root_k
}

pub(super) fn expected(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    let problem = inputs.problem();
    let mnk @ [_, _, k] = sizes(&problem.shape, ["M", "N", "K"])?;
    let mut sums = if inputs.device().id().is_cuda() {
        sums_on_gpu(inputs, mnk)?
    } else {
        sums_on_host(inputs, mnk)?
    };

    let share = relative_error(k, problem.dtype);
    let norms = sums.norms.par_iter_mut();
    norms.for_each(|norm| *norm = (share * f64::from(*norm)) as f32);
    let product = Expected::new("out", sums.products, sums.norms);
    let out = epilogue::reference::expected(inputs, product, problem.dtype)?;
    Ok(vec![out])
}

fn sums_on_host(inputs: &Inputs<'_>, [m, n, k]: [usize; 3]) -> Result<Sums> {
    let zero_points = inputs.get("zero_points").ok().map(Tensor::view);
    let quantized = HostWeights::new(
        &inputs.get("b")?.view(),
        &inputs.get("scales")?.view(),
        zero_points.as_ref(),
        group_size_in(inputs.problem()),
    )?;
    let mut weights = vec![0.0; n * k];
    let rows = weights.par_chunks_mut(k).enumerate();
    rows.for_each(|(row, weights)| quantized.dequantize(row, weights));

    let a = inputs.get("a")?.to_f32()?;
    let output = |at: usize| {
        let pairs = a[at / n * k..][..k].iter().zip(&weights[at % n * k..]);
        let mut sum = 0.0;
        let mut squares = 0.0;
        for (&a, &weight) in pairs {
            let product = f64::from(a) * f64::from(weight);
            sum += product;
            squares += product * product;
        }
        (sum, f64::sqrt(squares) as f32)
    };
    let (products, norms) = (0..m * n).into_par_iter().map(output).unzip();
    Ok(Sums { products, norms })
}

cuda_struct! {
    /// `Problem` of reference.cu.
    struct Problem {
        a: u64,
        b: u64,
        scales: u64,
        zero_points: u64,
        products: u64,
        norms: u64,
        m: i32,
        n: i32,
        k: i32,
        group_size: i32,
        is_mxfp4: i32,
    }
}

fn sums_on_gpu(inputs: &Inputs<'_>, [m, n, k]: [usize; 3]) -> Result<Sums> {
    static MODULE: Module = embed_ptx!("w4_reference", sm_80);
    const TILE: usize = 64;
    const THREADS: u32 = 256;

    let device = inputs.device();
    let b = inputs.get("b")?;
    let zero_points = inputs.get("zero_points").ok();
    check_zero_points(b.dtype(), zero_points.is_some())?;
    let products = Doubles::zeros(device, m * n)?;
    let norms = Tensor::zeros(device, DType::F32, &[m, n])?;
    let address = |tensor: &Tensor| tensor.cuda_address(device);
    let problem = Problem {
        a: address(inputs.get("a")?)?,
        b: address(b)?,
        scales: address(inputs.get("scales")?)?,
        zero_points: zero_points.map_or(Ok(0), address)?,
        products: address(&products.0)?,
        norms: address(&norms)?,
        m: m as i32,
        n: n as i32,
        k: k as i32,
        group_size: group_size_in(inputs.problem()) as i32,
        is_mxfp4: (b.dtype() == DType::F4E2M1).into(),
    };

    let stream = device.stream()?;
    let name = format!("reference_mm_w4_{}", inputs.problem().dtype);
    let function = MODULE.function(stream, &name)?;
    let grid = Launch::new(m.div_ceil(TILE) * n.div_ceil(TILE), THREADS);
    // SAFETY: the argument matches reference.cu, and the sizes are those of the tensors.
    unsafe { function.launch(stream, grid, &[&problem]) }?;
    Ok(Sums {
        products: products.to_vec()?,
        norms: norms.to_vec()?,
    })
}

#[cfg(all(test, feature = "builtin"))]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_struct_matches_the_cuda_source() -> Result<()> {
        check_struct::<Problem>(&source("gemm/w4/reference.cu"))
    }
}
