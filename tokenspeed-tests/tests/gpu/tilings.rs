//! Hopper's GEMMs on products that are large enough for their widths, waves and splits.

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{DType, Device, Error, Kernel, Shape, registry, shape};

use crate::{gpu, support::ops::op};

/// The operands of one family of a kernel's builds.
struct Operands {
    device: Device,
    kernel: &'static Kernel,
    dtype: DType,
    options: Shape,
}

impl Operands {
    fn new(kernel: &str, dtype: DType, options: Shape) -> Self {
        Self {
            device: gpu(),
            kernel: registry().unwrap().kernel(kernel).unwrap(),
            dtype,
            options,
        }
    }

    /// Checks the kernel's own choice, and each of `configs` that takes the product.
    fn check(&self, [m, n, k]: [usize; 3], configs: &[&'static str]) {
        let shape = self.options.clone().with("M", m).with("N", n).with("K", k);
        let op = op(&format!("gemm.{}", self.kernel.mode()));
        let problem = op.problem(self.dtype, &shape).unwrap();
        let mut workbench = Workbench::new(&self.device, op, problem, 1).unwrap();
        for config in configs.iter().copied().map(Some).chain([None]) {
            let device = self.device.with_config(config);
            let verdict = workbench.check(|operands| self.kernel.run_on(&device, operands));
            let is_refused = matches!(
                verdict,
                Err(tokenspeed_bench::Error::Kernel(Error::Unsupported(_)))
            );
            if is_refused && config.is_some() {
                continue;
            }
            let findings = verdict.unwrap().findings();
            assert!(findings.is_empty(), "{config:?} at {shape}: {findings:?}");
        }
    }

    /// One wave of 128 rows by each width covers these products, so that is the tile to choose.
    fn check_widths(&self) {
        let processors = self.device.info().processors;
        for width in (8..=256).step_by(8) {
            let sizes = if width % 16 == 0 {
                [125, processors * width - 8, 656]
            } else {
                [width - 3, processors * 128 - 8, 656]
            };
            self.check(sizes, &[]);
        }
    }

    fn check_configurations(&self) {
        // Each block takes several tiles, and no size is a multiple of one.
        self.check([2203, 2408, 656], self.kernel.configs());
        // The splits are uneven, and the last tile of each side overlaps the one before.
        self.check([277, 328, 4240], self.kernel.configs());
        if !self.options.flag("b_transposed") {
            // An odd N is stored by elements.
            self.check([277, 331, 4240], self.kernel.configs());
        }
    }
}

macro_rules! test_operands {
    ($($module:ident: $dtype:ident, $options:expr;)*) => {$(
        mod $module {
            use super::*;

            fn operands() -> Operands {
                Operands::new("wgmma_mm", DType::$dtype, $options)
            }

            #[test]
            #[ignore = "needs a Hopper GPU"]
            fn a_wave_of_each_width_is_right() {
                operands().check_widths();
            }

            #[test]
            #[ignore = "needs a Hopper GPU"]
            fn each_configuration_is_right_over_many_tiles_and_splits() {
                operands().check_configurations();
            }
        }
    )*};
}

test_operands! {
    bf16: BF16, Shape::new();
    fp16: F16, shape!(bias = true, alpha = true);
    bf16_transposed: BF16, shape!(b_transposed = true, bias = true);
    fp16_transposed: F16, shape!(b_transposed = true);
    fp8: F8E4M3, shape!(scales = "channel", bias = true);
    fp8_block_scales: F8E4M3, shape!(block_scales = true);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn each_configuration_is_right_on_int4_weights() {
    let options = shape!(group_size = 32usize, zero_points = true, bias = true);
    Operands::new("wgmma_mm_w4", DType::BF16, options).check_configurations();
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn each_configuration_is_right_on_mxfp4_weights() {
    Operands::new("wgmma_mm_w4", DType::F16, shape!(mxfp4 = true)).check_configurations();
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn each_width_is_right_on_weights_of_4_bits() {
    let operands = Operands::new("wgmma_mm_w4", DType::F16, Shape::new());
    for m in [5, 13, 29, 45, 61, 93, 125, 189, 253] {
        operands.check([m, 520, 4240], &["t256c1k1", "t256c2k2"]);
    }
}
