//! Random weights, which depend only on their names. The host and a GPU make the same ones.

use tokenspeed_kernel::{
    Device, Result, ViewMut,
    cuda::{Launch, Module, embed_ptx},
    launch::cuda_struct,
};

static MODULE: Module = embed_ptx!("random", sm_80);

const THREADS: usize = 256;
const VALUES_PER_THREAD: usize = 16;

cuda_struct! {
    /// `Random` of random.cu: the values of one tensor, which bf16 holds exactly.
    pub struct Random {
        seed: u64,
        centre: f32,
        step: f32,
        /// Of a random `i8`, which then counts the steps from the centre.
        divisor: i32,
    }
}

fn mix(state: u64, input: u64) -> u64 {
    (state ^ state >> 29 ^ input).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Random {
    /// A matrix about keeps the size of a vector, and a norm's weights are near 1.
    pub fn new(name: &str, dims: &[usize]) -> Self {
        let (centre, step, divisor) = match dims {
            [_, columns] => (0.0, 2f32.powi(-6 - columns.ilog2() as i32 / 2), 1),
            _ => (0.75, 2f32.powi(-8), 2),
        };
        Self {
            seed: name.bytes().fold(0, |state, byte| mix(state, byte.into())),
            centre,
            step,
            divisor,
        }
    }

    pub fn at(&self, index: usize) -> f64 {
        let draw = (mix(mix(self.seed, index as u64), 0) >> 56) as i8;
        let steps = i32::from(draw) / self.divisor;
        f64::from(self.centre + self.step * steps as f32)
    }

    pub fn fill_on_gpu(&self, device: &Device, out: ViewMut<'_>) -> Result<()> {
        let stream = device.stream()?;
        let function = MODULE.function(stream, &format!("fill_{}", out.dtype()))?;
        let blocks = out.len().div_ceil(THREADS * VALUES_PER_THREAD);
        let address = out.cuda_address(device)?;
        let len = out.len() as u64;
        // SAFETY: the arguments match random.cu, which writes `len` elements.
        unsafe {
            function.launch(
                stream,
                Launch::new(blocks, THREADS as u32),
                &[self, &address, &len],
            )
        }
    }
}
