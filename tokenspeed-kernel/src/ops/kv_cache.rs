//! What the ops that write and read a KV cache share: its form in fp8.

use crate::{DType, Error, Result};

/// Generated scales differ from 1 and from each other, so a kernel that mixes them up cannot pass.
pub const GENERATED_K_SCALE: f32 = 0.61;
pub const GENERATED_V_SCALE: f32 = 1.7;

pub fn cache_dtype(dtype: DType, fp8_cache: bool) -> DType {
    if fp8_cache { DType::F8E4M3 } else { dtype }
}

pub fn check_cache_scales(fp8_cache: bool, k_scale: f32, v_scale: f32) -> Result<()> {
    for (name, scale) in [("k_scale", k_scale), ("v_scale", v_scale)] {
        super::define::check_positive(name, scale)?;
        if scale != 1.0 && !fp8_cache {
            return Err(Error::invalid(format!("{name} needs an fp8_cache")));
        }
    }
    Ok(())
}
