//! The products in f64, and how far from them a right kernel may be.

use rayon::prelude::*;

use super::{Scales, epilogue, mm::out_dtype};
use crate::{
    DType, Device, Expected, Inputs, Result, Tensor,
    cuda::{Launch, Module, embed_ptx},
    ops::{define::sizes, doubles::Doubles},
};

/// Per output, Σ a·b and Σ |a·b|.
struct Sums {
    products: Vec<f64>,
    magnitudes: Vec<f32>,
}

/// The error that accumulating `k` products may make, as a share of Σ |a·b|.
///
/// Each fp32 addition errs by at most 2⁻²⁴ of a partial sum, which Σ |a·b| bounds. For inputs of
/// random sign the errors add like a random walk, to √K; 8 more cover the scales and the bias.
///
/// Hopper's fp8 tensor cores keep 13 fraction bits while they add, so a right kernel moves its sums
/// to fp32 every 128 products. Inside such a run each product loses up to 2⁻¹³ of a partial sum
/// that is about Σ |a·b| / √128 of the run; over the products that is 2⁻¹³ of the run's Σ |a·b|,
/// and 8 times as much covers the worst of 10⁹ outputs. Runs add like a random walk again.
fn relative_error(k: usize, dtype: DType, device: &Device) -> f64 {
    let in_fp32 = ((k as f64).sqrt() + 8.0) * 2f64.powi(-24);
    let on_fp8_cores = dtype == DType::F8E4M3 && device.id().is_cuda();
    in_fp32
        + if on_fp8_cores {
            2f64.powi(-10) / (k.div_ceil(128) as f64).sqrt()
        } else {
            0.0
        }
}

pub(super) fn expected(inputs: &Inputs<'_>, alpha: f64) -> Result<Expected> {
    let device = inputs.device();
    let problem = inputs.problem();
    let mnk @ [_, n, k] = sizes(&problem.shape, ["M", "N", "K"])?;
    let a = inputs.get("a")?;
    let b = inputs.get("b")?;
    let by_block = problem.shape.flag("block_scales");
    let block_scales = match by_block {
        true => Some([inputs.get("a_scales")?, inputs.get("b_scales")?]),
        false => None,
    };
    let mut sums = match device.id().is_cuda() {
        true => sums_on_gpu(device, a, b, block_scales, mnk)?,
        false => sums_on_host(a, b, block_scales, mnk)?,
    };

    // Each has a value per row or column, or one for all.
    let row_scales = |role| match inputs.get(role) {
        Ok(scales) if !by_block => scales.to_f64(),
        _ => Ok(vec![1.0]),
    };
    let a_scales = row_scales("a_scales")?;
    let b_scales = row_scales("b_scales")?;
    let biases = inputs.get("bias").map_or(Ok(vec![0.0]), Tensor::to_f64)?;
    let at = |values: &[f64], index: usize| values[index.min(values.len() - 1)];

    let share = relative_error(k, problem.dtype, device);
    let rows = sums
        .products
        .par_chunks_mut(n)
        .zip(sums.magnitudes.par_chunks_mut(n));
    rows.enumerate().for_each(|(row, (values, errors))| {
        for (column, (value, error)) in values.iter_mut().zip(errors).enumerate() {
            let scale = alpha * at(&a_scales, row) * at(&b_scales, column);
            let bias = at(&biases, column);
            *value *= scale;
            // A kernel may start its sums with the bias.
            *error = (share * (scale.abs() * f64::from(*error) + bias.abs())) as f32;
        }
    });
    let product = Expected::new("out", sums.products, sums.magnitudes);
    epilogue::reference::expected(inputs, product, out_dtype(problem.dtype))
}

/// `a` and `b` may hold a batch of matrices, unless they have block scales.
fn sums_on_host(
    a: &Tensor,
    b: &Tensor,
    blocks: Option<[&Tensor; 2]>,
    [m, n, k]: [usize; 3],
) -> Result<Sums> {
    let (a, b) = (a.to_f32()?, b.to_f32()?);
    let blocks = blocks
        .map(|[a, b]| Ok::<_, crate::Error>((a.to_f64()?, b.to_f64()?)))
        .transpose()?;
    let output = |at: usize| {
        let (row, column, depth) = (at / n, at % n, k.div_ceil(Scales::BLOCK));
        let (a, b) = (&a[row * k..][..k], &b[(row / m * n + column) * k..][..k]);
        let Some((a_scales, b_scales)) = &blocks else {
            return dot(a, b);
        };
        let scales = a_scales[row * depth..]
            .iter()
            .zip(&b_scales[column / Scales::BLOCK * depth..])
            .map(|(a, b)| a * b);
        let parts = a
            .chunks(Scales::BLOCK)
            .zip(b.chunks(Scales::BLOCK))
            .map(|(a, b)| dot(a, b));
        parts.zip(scales).fold((0.0, 0.0), |sums, (part, scale)| {
            (
                sums.0 + scale * part.0,
                sums.1 + scale.abs() as f32 * part.1,
            )
        })
    };
    let (products, magnitudes) = (0..a.len() / k * n).into_par_iter().map(output).unzip();
    Ok(Sums {
        products,
        magnitudes,
    })
}

fn dot(a: &[f32], b: &[f32]) -> (f64, f32) {
    // Independent lanes let the compiler vectorise without reordering a sum.
    const LANES: usize = 8;
    let (mut sums, mut magnitudes) = ([0f64; LANES], [0f64; LANES]);
    let mut add = |a: &[f32], b: &[f32]| {
        for (lane, (&a, &b)) in a.iter().zip(b).enumerate() {
            let product = f64::from(a) * f64::from(b);
            sums[lane] += product;
            magnitudes[lane] += product.abs();
        }
    };
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    a_chunks.iter().zip(b_chunks).for_each(|(a, b)| add(a, b));
    add(a_rest, b_rest);
    (sums.iter().sum(), magnitudes.iter().sum::<f64>() as f32)
}

fn sums_on_gpu(
    device: &Device,
    a: &Tensor,
    b: &Tensor,
    blocks: Option<[&Tensor; 2]>,
    [m, n, k]: [usize; 3],
) -> Result<Sums> {
    static MODULE: Module = embed_ptx!("gemm_reference", sm_80);
    const TILE: usize = 64;
    let (rows, stream) = (a.len() / k, device.stream()?);
    let (products, magnitudes) = (
        Doubles::zeros(device, rows * n)?,
        Tensor::zeros(device, DType::F32, &[rows, n])?,
    );
    let function = MODULE.function(stream, &format!("reference_mm_{}", a.dtype()))?;
    let launch = Launch::new(rows / m * m.div_ceil(TILE) * n.div_ceil(TILE), 256);
    let address = |tensor: &Tensor| tensor.cuda_address(device);
    let [a_scales, b_scales] = blocks.map_or([Ok(0), Ok(0)], |scales| scales.map(address));
    let tensors = [
        address(a)?,
        address(b)?,
        a_scales?,
        b_scales?,
        address(&products.0)?,
        address(&magnitudes)?,
    ];
    // SAFETY: the arguments match reference.cu, and the sizes are those of the tensors.
    unsafe {
        function.launch(
            stream,
            launch,
            &[&tensors, &(m as i32), &(n as i32), &(k as i32)],
        )
    }?;
    Ok(Sums {
        products: products.to_vec()?,
        magnitudes: magnitudes.to_vec()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_sums_are_those_worked_by_hand() {
        let tensor =
            |values: &[f32], dims| Tensor::from_slice(&Device::cpu(), values, dims).unwrap();
        let sums = sums_on_host(
            &tensor(&[1.0, -2.0], &[1, 2]),
            &tensor(&[3.0, 4.0, 1e8, 0.5], &[2, 2]),
            None,
            [1, 2, 2],
        )
        .unwrap();
        assert_eq!(sums.products, [-5.0, 99_999_999.0]);
        assert_eq!(sums.magnitudes, [11.0, 1e8]);
    }
}
