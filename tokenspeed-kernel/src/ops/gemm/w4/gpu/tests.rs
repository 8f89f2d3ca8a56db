//! What needs no GPU: the layout of the arguments, and the choice of a tiling.

use super::{
    mma,
    model::fastest_plan,
    params,
    plan::{Plan, Product},
    skinny,
    weights::{self, TILE_K},
    wgmma::{self, Config},
};
use crate::{
    Device, Result,
    launch::check_struct,
    ops::{
        gemm::gpu::wgmma::tests::{H200, h200_rates},
        launch::source,
    },
    registry,
};

/// For groups of 128, and for groups of 32 with zero points.
const TILE_BYTES: [usize; 2] = [4224, 5120];

fn product([m, n, k]: [usize; 3], tile_bytes: usize) -> Product {
    Product {
        m,
        n,
        k_tiles: k.div_ceil(TILE_K),
        tile_bytes,
    }
}

fn chosen(product: Product) -> Plan {
    fastest_plan(product, &H200, &h200_rates()).unwrap()
}

#[test]
#[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
fn the_structs_match_the_cuda_source() -> Result<()> {
    let file = |name| source(&format!("gemm/w4/gpu/{name}"));
    check_struct::<weights::Source>(&file("prepare.cu"))?;
    check_struct::<weights::Weights>(&file("layout.cuh"))?;
    check_struct::<params::Params>(&file("params.cuh"))?;
    check_struct::<mma::Splits>(&file("params.cuh"))?;
    check_struct::<skinny::Rings>(&file("params.cuh"))?;
    check_struct::<wgmma::Schedule>(&file("params.cuh"))
}

#[test]
fn every_product_gets_a_plan_that_fits_and_gives_each_split_a_tile() {
    let sizes = [1, 7, 64, 131, 4099, 1 << 20];
    for tile_bytes in TILE_BYTES {
        for m in sizes {
            for n in sizes {
                let product = product([m, n, 2 * n], tile_bytes);
                let plan = chosen(product);
                assert!(plan.shared_bytes <= H200.shared_bytes, "{plan:?}");
                assert!(plan.tiling.splits <= product.k_tiles, "{plan:?}");
            }
        }
    }
}

#[test]
fn few_outputs_split_k() {
    let plan = chosen(product([1, 1024, 16384], TILE_BYTES[0]));
    assert!(plan.tiling.splits >= 4, "{plan:?}");
}

#[test]
fn every_configuration_takes_small_and_large_products() {
    let kernel = registry().unwrap().kernel("wgmma_mm_w4").unwrap();
    for config in kernel.configs() {
        let Config::Tiled(tiling) = config.parse().unwrap() else {
            continue;
        };
        for sizes in [[1, 8, 8], [4096, 4096, 4096]] {
            let product = product(sizes, TILE_BYTES[0]);
            let plan = Plan::new(product, tiling, &H200);
            assert!(plan.is_some(), "{config} at {sizes:?}");
        }
    }
}

#[test]
fn few_tokens_get_blocks_that_fit_any_card_and_each_have_work() {
    // An H100, an A100 and an RTX 4090.
    for (processors, shared_bytes) in [(132, 232_448), (108, 166_912), (128, 101_376)] {
        let mut device = Device::cpu().info().clone();
        device.processors = processors;
        device.shared_bytes = shared_bytes;
        for tile_bytes in TILE_BYTES {
            for sizes in [
                [1, 1, 2],
                [16, 131, 330],
                [16, 8192, 8192],
                [9, 1 << 20, 256],
            ] {
                let product = product(sizes, tile_bytes);
                let limits = skinny::Limits::choose(product, &device).unwrap();
                let plan = skinny::Plan::new(product, limits, &device).unwrap();
                assert!(plan.shared_bytes() <= shared_bytes, "{plan:?}");
                assert!(plan.warps <= product.k_tiles, "{plan:?}");
                let slabs_per_block = plan.slabs as f64 / plan.blocks as f64;
                assert!((1.0..=4.0).contains(&slabs_per_block), "{plan:?}");
            }
        }
    }
}
