//! What selection prefers on cards other than Hopper.

use tokenspeed_kernel::{
    DType, Device, DeviceId, DeviceInfo, Result, kernel,
    ops::gemm::Mm,
    registry,
    selection::{Objective, explain, prefer},
    shape,
};

/// Stands in for cuBLASLt, which this machine may lack.
#[kernel(family = "gemm", mode = "mm", priority = 19, device = "cuda", tags = ["baseline"])]
fn vendors_mm(_: &Device, _: Mm<'_>) {}

fn card(arch: u32) -> DeviceInfo {
    let mut info = Device::cpu().info().clone();
    info.id = DeviceId::Cuda(0);
    info.arch = arch;
    info
}

fn chosen(arch: u32, dtype: DType, m: usize) -> Result<&'static str> {
    let op = registry()?.op("gemm.mm")?;
    let problem = op.problem(dtype, &shape!(M = m, N = 4096, K = 4096))?;
    let ranking = explain(op, &card(arch), &problem)?;
    Ok(ranking.candidates[0].kernel.name())
}

#[test]
fn the_vendor_comes_first_where_our_tiles_were_never_measured() -> Result<()> {
    assert_eq!(chosen(90, DType::BF16, 17)?, "wgmma_mm");
    assert_eq!(chosen(90, DType::F32, 17)?, "simt_mm");
    for arch in [80, 89, 100, 120] {
        assert_eq!(chosen(arch, DType::BF16, 16)?, "skinny_mm");
        assert_eq!(chosen(arch, DType::BF16, 17)?, "vendors_mm");
        assert_eq!(chosen(arch, DType::F32, 17)?, "vendors_mm");
    }

    let _objective = prefer(Objective::Determinism);
    assert_eq!(chosen(100, DType::BF16, 17)?, "mma_mm");
    Ok(())
}

#[test]
fn only_hopper_splits_a_routers_long_rows_over_a_cluster() -> Result<()> {
    let op = registry()?.op("gemm.mm")?;
    for (arch, n, kernel) in [
        (90, 256, "wgmma_long_mm"),
        (90, 1024, "skinny_mm"),
        (80, 256, "skinny_mm"),
    ] {
        let problem = op.problem(DType::BF16, &shape!(M = 1, N = n, K = 7168))?;
        let ranking = explain(op, &card(arch), &problem)?;
        assert_eq!(ranking.candidates[0].kernel.name(), kernel);
    }
    Ok(())
}

#[test]
fn the_megakernel_stays_off_sm_120() -> Result<()> {
    let kernel = registry()?.kernel("mega_mlp")?;
    let runs = [90, 100, 120, 121].map(|arch| kernel.check_device(&card(arch)).is_ok());
    assert_eq!(runs, [true, true, false, false]);
    Ok(())
}
