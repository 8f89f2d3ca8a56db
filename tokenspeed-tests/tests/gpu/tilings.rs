//! `wgmma_mm` on products that are large enough for its widths, waves and splits.

use tokenspeed_bench::Workbench;
use tokenspeed_kernel::{DType, Device, Error, Kernel, Shape, registry, shape};

use crate::{gpu, support::ops::op};

fn wgmma_mm() -> &'static Kernel {
    registry().unwrap().kernel("wgmma_mm").unwrap()
}

/// The operands of one family of the kernel's builds.
struct Operands {
    device: Device,
    dtype: DType,
    options: Shape,
}

impl Operands {
    /// Checks the kernel's own choice, and each of `configs` that takes the product.
    fn check(&self, [m, n, k]: [usize; 3], configs: &[&'static str]) {
        let shape = self.options.clone().with("M", m).with("N", n).with("K", k);
        let problem = op("gemm.mm").problem(self.dtype, &shape).unwrap();
        let mut workbench = Workbench::new(&self.device, op("gemm.mm"), problem, 1).unwrap();
        for config in configs.iter().copied().map(Some).chain([None]) {
            let device = self.device.with_config(config);
            let verdict = workbench.check(|operands| wgmma_mm().run_on(&device, operands));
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
        self.check([2203, 2408, 656], wgmma_mm().configs());
        // The splits are uneven, and the last tile of each side overlaps the one before.
        self.check([277, 328, 4240], wgmma_mm().configs());
        if !self.options.flag("b_transposed") {
            // An odd N is stored by elements.
            self.check([277, 331, 4240], wgmma_mm().configs());
        }
    }
}

macro_rules! test_operands {
    ($($module:ident: $dtype:ident, $options:expr;)*) => {$(
        mod $module {
            use super::*;

            fn operands() -> Operands {
                Operands { device: gpu(), dtype: DType::$dtype, options: $options }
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
