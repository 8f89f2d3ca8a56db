//! Which kernel a call gets. The oracle is the process's, so the cases run in one test.

use std::cell::Cell;

use tokenspeed_kernel::{
    DType, Device, Error, Result, Tensor, kernel,
    ops::gemm::{Mm, mm},
    registry,
    selection::{Objective, explain, force, prefer, set_oracle},
    shape,
};

thread_local!(static LAST: Cell<&'static str> = const { Cell::new("") });

#[kernel(family = "gemm", mode = "mm", priority = 19, solution = "mine")]
fn only_fp32(_: &Device, op: Mm<'_>) -> Result<()> {
    op.a().as_slice::<f32>().map(|_| LAST.set("only_fp32"))
}

#[kernel(family = "gemm", mode = "mm", priority = 18, solution = "mine", constraints(M <= 2))]
fn few_rows(_: &Device, _: Mm<'_>) {
    LAST.set("few_rows");
}

#[kernel(family = "gemm", mode = "mm", priority = 17, tags = ["determinism"])]
fn steady(_: &Device, _: Mm<'_>) {
    LAST.set("steady");
}

#[kernel(family = "gemm", mode = "mm", priority = 19, solution = "vendor", tags = ["baseline", "determinism"])]
fn vendor_mm(_: &Device, _: Mm<'_>) {
    LAST.set("vendor_mm");
}

/// Twice, so that the second choice comes from the cache.
fn chosen(dtype: DType, m: usize) -> Result<&'static str> {
    let (device, tensor) = (Device::cpu(), || {
        Tensor::zeros(&Device::cpu(), dtype, &[m, m])
    });
    let (input, mut out) = (tensor()?, tensor()?);
    let mut call = || {
        mm(
            &device,
            Mm::new(input.view(), input.view(), out.view_mut())?,
        )
        .map(|()| LAST.take())
    };
    let first = call()?;
    assert_eq!(call()?, first);
    Ok(first)
}

#[test]
fn each_rule_beats_the_one_before() -> Result<()> {
    assert_eq!(
        [
            chosen(DType::F32, 1)?,
            chosen(DType::BF16, 1)?,
            chosen(DType::BF16, 3)?
        ],
        ["only_fp32", "few_rows", "steady"]
    );
    {
        let _objective = prefer(Objective::Debug);
        assert_eq!(chosen(DType::F32, 1)?, "steady");
        set_oracle(
            "gemm",
            Some(|kernel, _, _| {
                if ["few_rows", "vendor_mm"].contains(&kernel.name()) {
                    19
                } else {
                    10
                }
            }),
        );
        assert_eq!(chosen(DType::F32, 1)?, "few_rows");

        let outer = force("gemm.mm", "vendor")?;
        assert_eq!(chosen(DType::F32, 1)?, "vendor_mm");
        let _inner = force("gemm.mm", "only_fp32")?;
        drop(outer);
        assert_eq!(chosen(DType::F32, 1)?, "only_fp32");
        assert_eq!(
            std::thread::spawn(|| chosen(DType::F32, 1))
                .join()
                .unwrap()?,
            "few_rows"
        );
        set_oracle("gemm", None);
    }
    assert_eq!(chosen(DType::BF16, 1)?, "few_rows");

    for (name, cause) in [
        ("few_rows", "needs M <= 2"),
        ("mine", "only_fp32: needs fp32"),
        ("typo", "names no kernel or solution"),
    ] {
        let _forced = force("gemm.mm", name)?;
        assert!(
            matches!(chosen(DType::BF16, 3), Err(Error::Invalid(message)) if message.contains(cause)),
            "{name}"
        );
    }
    assert!(force("gemm.mmm", "steady").is_err());
    Ok(())
}

#[test]
fn an_override_takes_any_name_of_its_op() -> Result<()> {
    let op = registry()?.op("attention.decode")?;
    let problem = op.problem(
        DType::BF16,
        &shape!(batch = 1, seq_len = 1, num_q_heads = 1, head_dim = 64),
    )?;
    let _forced = force("attention.mha_decode_with_kvcache", "cpu_decode")?;
    assert!(
        explain(op, Device::cpu().info(), &problem)?
            .overridden_by
            .is_some()
    );
    Ok(())
}
