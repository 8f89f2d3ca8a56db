//! Room for the f64 results of a reference that runs on a GPU.

use rayon::prelude::*;

use crate::{DType, Device, Result, Tensor};

/// No dtype is as wide as f64, so each value takes two elements.
pub struct Doubles(pub Tensor);

impl Doubles {
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Tensor::zeros(device, DType::I32, &[len, 2]).map(Self)
    }

    pub fn to_vec(&self) -> Result<Vec<f64>> {
        Ok(self
            .0
            .to_bytes()?
            .as_chunks()
            .0
            .par_iter()
            .map(|&bytes| f64::from_ne_bytes(bytes))
            .collect())
    }
}
