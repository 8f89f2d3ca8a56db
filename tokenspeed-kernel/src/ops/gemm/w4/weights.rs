//! The weights' values, on the host.

use crate::{DType, Error, Result, View};

/// The quantized operands of one call, which are all contiguous.
pub(super) struct HostWeights<'a> {
    /// The value of each 4 bits.
    levels: [f32; 16],
    b: &'a [u8],
    scale_dtype: DType,
    scales: &'a [u8],
    zero_points: Option<&'a [i8]>,
    k: usize,
    group_size: usize,
}

impl<'a> HostWeights<'a> {
    pub fn new(
        b: &View<'a>,
        scales: &View<'a>,
        zero_points: Option<&View<'a>>,
        group_size: usize,
    ) -> Result<Self> {
        check_zero_points(b.dtype(), zero_points.is_some())?;
        Ok(Self {
            levels: std::array::from_fn(|bits| b.dtype().decode_at(&[bits as u8], 0) as f32),
            b: b.reinterpret(DType::U8)?.as_slice()?,
            scale_dtype: scales.dtype(),
            scales: scales.reinterpret(DType::U8)?.as_slice()?,
            zero_points: zero_points.map(View::as_slice).transpose()?,
            k: b.dims()[1],
            group_size,
        })
    }

    /// Writes the K weights of `row`. They are exact: 8 bits times a scale of at most 11 fit fp32.
    pub fn dequantize(&self, row: usize, weights: &mut [f32]) {
        let first_group = row * self.k.div_ceil(self.group_size);
        let bytes = &self.b[row * self.k / 2..][..self.k / 2];
        let groups = bytes
            .chunks(self.group_size / 2)
            .zip(weights.chunks_mut(self.group_size));
        for (group, (bytes, weights)) in (first_group..).zip(groups) {
            let scale = self.scale_dtype.decode_at(self.scales, group) as f32;
            let zero_point = self.zero_points.map_or(0, |points| points[group]);
            let values = self
                .levels
                .map(|level| (level - f32::from(zero_point)) * scale);
            for (byte, pair) in bytes.iter().zip(weights.as_chunks_mut().0) {
                *pair = [byte & 0xf, byte >> 4].map(|bits| values[usize::from(bits)]);
            }
        }
    }
}

pub(super) fn check_zero_points(weight_dtype: DType, has_zero_points: bool) -> Result<()> {
    if has_zero_points && weight_dtype != DType::I4 {
        return Err(Error::invalid("mxfp4 has no zero points"));
    }
    Ok(())
}
