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

    /// In each of these, half of N is a multiple of `grain`.
    fn check_epilogues(&self, grain: usize) {
        for [m, n, k] in [
            [1100, 4816, 400],
            [277, 336, 2192],
            [13, 9008, 1296],
            [3, 16, 16],
        ] {
            let n = usize::next_multiple_of(n, 2 * grain);
            self.check([m, n, k], self.kernel.configs());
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

#[test]
#[ignore = "needs a Hopper GPU"]
fn few_tokens_are_right_in_each_format_of_4_bits() {
    let rings = ["r64w16s2", "r64w8s3", "r32w8s2", "r16w4s4"];
    for (dtype, options) in [
        (DType::BF16, Shape::new()),
        (DType::F16, shape!(group_size = 64usize, zero_points = true)),
        (
            DType::BF16,
            shape!(group_size = 32usize, zero_points = true),
        ),
        (DType::F16, shape!(mxfp4 = true, bias = true)),
    ] {
        let operands = Operands::new("wgmma_mm_w4", dtype, options);
        // Blocks have unequal shares of N, and warps of K.
        for sizes in [[1, 9001, 1160], [13, 7016, 4744], [29, 2200, 392]] {
            operands.check(sizes, &rings);
        }
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn each_configuration_is_right_with_an_epilogue() {
    let both = || shape!(swiglu = true, residual = true, bias = true);
    for (kernel, dtype, options) in [
        ("wgmma_mm", DType::BF16, shape!(residual = true)),
        ("wgmma_mm", DType::F16, both()),
        ("wgmma_mm", DType::F8E4M3, both().with("scales", "channel")),
        ("wgmma_mm_w4", DType::BF16, both()),
    ] {
        Operands::new(kernel, dtype, options).check_epilogues(8);
    }
    // Rows that are no whole vectors are stored by elements.
    Operands::new("wgmma_mm", DType::BF16, shape!(swiglu = true)).check([70, 262, 400], &[]);
    for options in [shape!(residual = true), both()] {
        let options = options.with("block_scales", true);
        Operands::new("wgmma_mm", DType::F8E4M3, options).check_epilogues(128);
    }
}
