//! The arguments that all the kernels share.

use crate::{
    Device, Layout, Result,
    launch::{Indices, VECTOR_BYTES, cuda_struct, outer_strides},
    ops::{attention::Heads, define::MAX_SIZE, divisor::Divisor, launch::HALF_BYTES},
};

/// The window of attention that has none. No sequence is longer.
const NO_WINDOW: usize = MAX_SIZE;

cuda_struct! {
    /// `Mask` of keys.cuh.
    pub struct Mask {
        window: i32,
        is_causal: i32,
    }

    /// `Paging` of keys.cuh.
    pub struct Paging {
        pub table: Indices,
        pub table_pitch: u64,
        pub pages: u32,
        pub page_size: Divisor,
        pub max_len: u32,
    }

    /// `Scoring` of softmax.cuh.
    pub struct Scoring {
        scale_log2: f32,
        logit_cap: f32,
        scale_over_cap: f32,
    }

    /// `QueryRows` of outputs.cuh.
    #[derive(Default)]
    pub struct QueryRows {
        pub data: u64,
        pub sequence_stride: u64,
        pub token_stride: u64,
        pub head_stride: u64,
    }

    /// `Outputs` of outputs.cuh.
    pub struct Outputs {
        pub out: QueryRows,
        pub lse: QueryRows,
        pub sinks: u64,
        pub value_scale: f32,
    }
}

impl Mask {
    pub fn new(heads: &Heads) -> Self {
        Self {
            window: heads.window.unwrap_or(NO_WINDOW).min(NO_WINDOW) as i32,
            is_causal: heads.is_causal.into(),
        }
    }
}

impl Paging {
    /// Packed keys are one page with no table.
    pub fn of_packed() -> Self {
        Self {
            table: Indices::default(),
            table_pitch: 0,
            pages: 1,
            page_size: Divisor::new(u32::MAX as usize),
            max_len: u32::MAX,
        }
    }

    pub fn new(device: &Device, table: &Layout, cache: &Layout) -> Result<Self> {
        let [table_pitch] = outer_strides(table)?;
        let page_size = cache.dims()[1];
        Ok(Self {
            table: Indices::new(device, table)?,
            table_pitch,
            pages: cache.dims()[0] as u32,
            page_size: Divisor::new(page_size),
            max_len: (table.dims()[1] * page_size) as u32,
        })
    }

    pub fn has_table(&self) -> bool {
        self.table.words != 0
    }

    /// The most keys of a step that always lie in one page, if steps start on a multiple of them.
    pub fn box_keys(&self, step_keys: usize) -> usize {
        let page_size = self.page_size.value;
        if page_size == self.max_len {
            return step_keys;
        }
        let divides_both = |&keys: &usize| {
            step_keys.is_multiple_of(keys) && (page_size as usize).is_multiple_of(keys)
        };
        (1..=step_keys).rfind(divides_both).unwrap_or(1)
    }
}

impl Scoring {
    /// `k_scale` is that of an fp8 cache.
    pub fn new(heads: &Heads, k_scale: f32) -> Self {
        use std::f32::consts::LOG2_E;
        let scale = heads.scale * k_scale;
        match heads.logit_cap {
            Some(logit_cap) => Self {
                scale_log2: LOG2_E,
                logit_cap,
                scale_over_cap: scale / logit_cap,
            },
            None => Self {
                scale_log2: scale * LOG2_E,
                logit_cap: 0.0,
                scale_over_cap: 0.0,
            },
        }
    }
}

impl QueryRows {
    /// Of queries or outputs: `[tokens, heads, head size]`, or with the sequences before those.
    pub fn of_heads(device: &Device, tensor: &Layout) -> Result<Self> {
        let [sequence_stride, token_stride, head_stride] = if tensor.dims().len() == 4 {
            outer_strides(tensor)?
        } else {
            let [token_stride, head_stride] = outer_strides(tensor)?;
            [0, token_stride, head_stride]
        };
        Ok(Self {
            data: tensor.strided_cuda_address(device)?,
            sequence_stride,
            token_stride,
            head_stride,
        })
    }

    /// Of an LSE: the same without the head size.
    pub fn of_lse(device: &Device, tensor: &Layout) -> Result<Self> {
        let [sequence_stride, token_stride] = if tensor.dims().len() == 3 {
            outer_strides(tensor)?
        } else {
            let [token_stride] = outer_strides(tensor)?;
            [0, token_stride]
        };
        Ok(Self {
            data: tensor.strided_cuda_address(device)?,
            sequence_stride,
            token_stride,
            head_stride: 1,
        })
    }

    /// The same packed rows, as sequences of so many tokens.
    pub fn in_sequences_of(self, tokens: usize) -> Self {
        Self {
            sequence_stride: tokens as u64 * self.token_stride,
            ..self
        }
    }

    /// Whether every head of 16-bit elements starts on 16 bytes.
    pub fn is_aligned(&self) -> bool {
        let strides = self.sequence_stride | self.token_stride | self.head_stride;
        let bytes = self.data | strides.wrapping_mul(HALF_BYTES as u64);
        bytes.is_multiple_of(VECTOR_BYTES as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_box_of_keys_never_crosses_a_page() {
        let box_keys = |page_size: u32, table_width: u32, step_keys| {
            let paging = Paging {
                page_size: Divisor::new(page_size as usize),
                max_len: page_size * table_width,
                ..Paging::of_packed()
            };
            paging.box_keys(step_keys)
        };
        assert_eq!(box_keys(16, 9, 128), 16);
        assert_eq!(box_keys(256, 9, 128), 128);
        assert_eq!(box_keys(64, 9, 80), 16);
        assert_eq!(box_keys(5, 9, 64), 1);
        assert_eq!(box_keys(1001, 1, 128), 128);
        assert_eq!(Paging::of_packed().box_keys(80), 80);
    }
}
