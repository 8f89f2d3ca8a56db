//! The scales of a product of fp8 matrices.

use crate::{Choice, DType, Error, Layout, Result, View, tensor::strides::Dims};

/// The fp32 factors of fp8 inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scales<'a> {
    /// The factors of `A`.
    pub a: View<'a>,
    /// The factors of `B`.
    pub b: View<'a>,
}

impl<'a> Scales<'a> {
    /// The side of a block that shares a scale.
    pub const BLOCK: usize = 128;

    /// Scales of whole matrices or of rows, as vectors.
    pub(super) fn per_row(
        a_scales: View<'a>,
        a: &Layout,
        b_scales: View<'a>,
        b: &Layout,
    ) -> Result<Self> {
        Ok(Self {
            a: as_vector(a_scales, a)?,
            b: as_vector(b_scales, b)?,
        })
    }

    /// Block scales, with the batch dimensions of `A` folded.
    pub(super) fn per_block(a_scales: View<'a>, a: &Layout, b_scales: View<'a>) -> Result<Self> {
        let folded = match a_scales.dims().split_last() {
            Some((&blocks, rows)) if rows == row_dims(a) => {
                a_scales.reshape(&[rows.iter().product(), blocks])?
            }
            _ => a_scales,
        };
        Ok(Self {
            a: folded,
            b: b_scales,
        })
    }
}

fn row_dims(matrix: &Layout) -> &[usize] {
    matrix.dims().split_last().map_or(&[], |(_, rows)| rows)
}

/// Flattens a lone scale, or a column of them. Other dims are left for the op's check to refuse.
fn as_vector<'a>(scales: View<'a>, matrix: &Layout) -> Result<View<'a>> {
    let rows = scales.dims().strip_suffix(&[1]).unwrap_or(scales.dims());
    if scales.len() == 1 || rows.len() == 1 || rows == row_dims(matrix) {
        return scales.reshape(&[scales.len()]);
    }
    Ok(scales)
}

/// Which of `A` and `B` have a scale per row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ScaleFormat {
    Tensor,
    AChannel,
    BChannel,
    Channel,
}

impl Choice for ScaleFormat {
    const NAMES: &[&str] = &["tensor", "a_channel", "b_channel", "channel"];
    const VALUES: &[Self] = &[Self::Tensor, Self::AChannel, Self::BChannel, Self::Channel];
}

impl ScaleFormat {
    pub(super) fn of(scales: &Scales<'_>) -> Self {
        match (scales.a.len(), scales.b.len()) {
            (1, 1) => Self::Tensor,
            (_, 1) => Self::AChannel,
            (1, _) => Self::BChannel,
            _ => Self::Channel,
        }
    }
}

pub(super) struct ScaleDims {
    pub(super) a: Dims,
    pub(super) b: Dims,
}

pub(super) fn scale_dims(format: ScaleFormat, by_block: bool, [m, n, k]: [usize; 3]) -> ScaleDims {
    let blocks = |size: usize| size.div_ceil(Scales::BLOCK);
    let (a, b): (&[usize], &[usize]) = match format {
        _ if by_block => (&[m, blocks(k)], &[blocks(n), blocks(k)]),
        ScaleFormat::Tensor => (&[1], &[1]),
        ScaleFormat::AChannel => (&[m], &[1]),
        ScaleFormat::BChannel => (&[1], &[n]),
        ScaleFormat::Channel => (&[m], &[n]),
    };
    ScaleDims {
        a: Dims::from_slice(a),
        b: Dims::from_slice(b),
    }
}

pub(super) fn check_scales(dtype: DType, format: ScaleFormat, by_block: bool) -> Result<()> {
    let by_channel = format != ScaleFormat::Tensor;
    if dtype != DType::F8E4M3 && (by_channel || by_block) {
        return Err(Error::invalid(format!(
            "scales need fp8 inputs, not {dtype}"
        )));
    }
    if by_channel && by_block {
        return Err(Error::invalid(
            "block_scales cannot go with per-channel scales",
        ));
    }
    Ok(())
}
