//! The meaning of each bit of `gemm.mm_w4`'s weights, spelled out apart from the op's reference.

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokenspeed_kernel::{
    DType, Device, Element, Result, Tensor, bf16, f16, ops::gemm::MmW4, selection,
};

const N: usize = 70;
/// Its last group is short in every size but 32.
const K: usize = 160;
const FP4_MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const E8M0_BIAS: i32 = 127;

#[derive(Clone, Copy, Debug)]
enum Format {
    Int4 { group_size: usize },
    Mxfp4,
}

pub fn check_all(device: &Device) {
    let int4 = [32, 64, 128].map(|group_size| Format::Int4 { group_size });
    for format in int4.into_iter().chain([Format::Mxfp4]) {
        check::<f16>(device, format).unwrap();
        check::<bf16>(device, format).unwrap();
    }
}

/// With the identity as `A`, the output is the weights. They are prepared for one row, and run on all.
fn check<T: Element>(device: &Device, format: Format) -> Result<()> {
    let group_size = match format {
        Format::Int4 { group_size } => group_size,
        Format::Mxfp4 => 32,
    };
    let groups = [N, K.div_ceil(group_size)];
    let mut random = SmallRng::seed_from_u64(1);
    let bytes = Vec::from_iter((0..N * K / 2).map(|_| random.random::<u8>()));
    let exponents = Vec::from_iter((0..N * groups[1]).map(|_| random.random_range(-6..=3)));
    let zero_points = Vec::from_iter((0..N * groups[1]).map(|_| random.random_range(-8..=8i8)));

    let weight = |row: usize, depth: usize| {
        let byte = bytes[(row * K + depth) / 2];
        let nibble = [byte % 16, byte / 16][depth % 2];
        let group = row * groups[1] + depth / group_size;
        let level = match format {
            Format::Int4 { .. } if nibble < 8 => f32::from(nibble as i8 - zero_points[group]),
            Format::Int4 { .. } => f32::from(nibble as i8 - 16 - zero_points[group]),
            Format::Mxfp4 if nibble < 8 => FP4_MAGNITUDES[usize::from(nibble)],
            Format::Mxfp4 => -FP4_MAGNITUDES[usize::from(nibble - 8)],
        };
        level * 2f32.powi(exponents[group])
    };
    let expected = Vec::from_iter((0..K * N).map(|at| weight(at % N, at / N)));

    let identity = Vec::from_iter((0..K * K).map(|at| T::narrow(f32::from(at / K == at % K))));
    let a = Tensor::from_slice(device, &identity, &[K, K])?;
    let b = Tensor::from_slice(device, &bytes, &[N, K / 2])?;
    let float_scales = Vec::from_iter(exponents.iter().map(|&e| T::narrow(2f32.powi(e))));
    let float_scales = Tensor::from_slice(device, &float_scales, &groups)?;
    let byte_scales = Vec::from_iter(exponents.iter().map(|e| (e + E8M0_BIAS) as u8));
    let byte_scales = Tensor::from_slice(device, &byte_scales, &groups)?;
    let zero_points = Tensor::from_slice(device, &zero_points, &groups)?;
    let mut out = Tensor::zeros(device, a.dtype(), &[K, N])?;

    let mut prepared = None;
    for m in [1, K] {
        let a = a.view().narrow(0, 0, m)?;
        let rows = out.view_mut().narrow(0, 0, m)?;
        let op = match format {
            Format::Int4 { .. } => {
                let b = b.view().reinterpret(DType::I4)?;
                MmW4::int4(a, b, float_scales.view(), group_size, rows)?
                    .with_zero_points(zero_points.view())?
            }
            Format::Mxfp4 => {
                let b = b.view().reinterpret(DType::F4E2M1)?;
                MmW4::mxfp4(a, b, byte_scales.view().reinterpret(DType::F8E8M0)?, rows)?
            }
        };
        if prepared.is_none() {
            prepared = Some(selection::prepare(device, &op)?);
        }
        prepared.as_ref().unwrap().run(device, op)?;
        assert_eq!(out.to_f32()?[..m * N], expected[..m * N], "{format:?}");
    }
    Ok(())
}
