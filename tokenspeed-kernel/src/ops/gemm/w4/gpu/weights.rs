//! The weights in the layout of layout.cuh.

use super::super::{GROUP_SIZES, weights::check_zero_points};
use crate::{
    Args, DType, Device, Error, Result, Tensor,
    cuda::{Launch, Module, embed_ptx},
    launch::cuda_struct,
    ops::launch::{HALF_BYTES, WARPGROUP_SIZE},
};

static MODULE: Module = embed_ptx!("w4_prepare", sm_80);

// These are the constants of the same names in layout.cuh.
pub const TILE_ROWS: usize = 64;
pub const TILE_K: usize = 128;
const MIN_GROUP_SIZE: usize = 32;
const NIBBLES_BYTES: usize = TILE_ROWS * TILE_K / 2;
const GROUP_BYTES: usize = TILE_ROWS * HALF_BYTES;

cuda_struct! {
    /// `Source` of prepare.cu.
    pub struct Source {
        b: u64,
        scales: u64,
        zero_points: u64,
        n: i32,
        k: i32,
    }

    /// `Weights` of layout.cuh.
    pub struct Weights {
        tiles: u64,
        pub tile_bytes: u32,
        pub k_tiles: u32,
        group_shift: u32,
        offsets_start: u32,
    }
}

/// What `prepare` returns.
pub struct Tiles {
    bytes: Tensor,
    /// With no address, which each launch asks for.
    layout: Weights,
}

impl Tiles {
    pub fn argument(&self, device: &Device) -> Result<Weights> {
        Ok(Weights {
            tiles: self.bytes.cuda_address(device)?,
            ..self.layout
        })
    }
}

pub fn prepare(device: &Device, weights: Args<'_>) -> Result<Tiles> {
    let b = weights.input("b")?;
    let scales = weights.input("scales")?;
    let zero_points = weights.layout("zero_points");
    check_zero_points(b.dtype(), zero_points.is_some())?;
    let [n, k] = [b.dims()[0], b.dims()[1]];
    // Several sizes fit only a row of one group, and they then mean the same.
    let mut fitting = GROUP_SIZES.into_iter();
    let group_size = fitting
        .rfind(|&size| k.div_ceil(size) == scales.dims()[1])
        .ok_or_else(|| Error::invalid("the scales fit no group size"))?;

    let scales_bytes = TILE_K / group_size * GROUP_BYTES;
    let offsets_bytes = zero_points.map_or(0, |_| scales_bytes);
    let tile_bytes = NIBBLES_BYTES + scales_bytes + offsets_bytes;
    let k_tiles = k.div_ceil(TILE_K);
    let layout = Weights {
        tiles: 0,
        tile_bytes: tile_bytes as u32,
        k_tiles: k_tiles as u32,
        group_shift: (group_size / MIN_GROUP_SIZE).ilog2(),
        offsets_start: offsets_bytes as u32,
    };
    let row_tiles = n.div_ceil(TILE_ROWS);
    let mut bytes = Tensor::zeros(device, DType::U8, &[row_tiles, k_tiles, tile_bytes])?;

    let source = Source {
        b: b.cuda_address(device)?,
        scales: scales.cuda_address(device)?,
        zero_points: zero_points.map_or(Ok(0), |points| points.cuda_address(device))?,
        n: n as i32,
        k: k as i32,
    };
    let target = Weights {
        tiles: bytes.view_mut().cuda_address(device)?,
        ..layout
    };
    let stream = device.stream()?;
    let function = MODULE.function(stream, &format!("prepare_w4_{}", scales.dtype()))?;
    let grid = Launch::new(row_tiles * k_tiles, WARPGROUP_SIZE as u32);
    // SAFETY: the arguments match prepare.cu, the op checked the sizes, and each block has its tile.
    unsafe { function.launch(stream, grid, &[&source, &target]) }?;
    Ok(Tiles { bytes, layout })
}
