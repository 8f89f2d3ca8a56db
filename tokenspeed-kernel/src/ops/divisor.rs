//! A kernel argument by which the device divides cheaply.

use crate::launch::cuda_struct;

cuda_struct! {
    /// `Divisor` of divisor.cuh.
    pub struct Divisor {
        pub value: u32,
        reciprocal: u32,
    }
}

impl Divisor {
    /// `value` is at least 1, and fits 32 bits.
    pub fn new(value: usize) -> Self {
        Self {
            value: value as u32,
            reciprocal: u32::MAX / value as u32,
        }
    }
}
