use tokenspeed_kernel::{Device, kernel, ops::gemm::Mm};

#[kernel(family = "norm", mode = "bmm")]
fn wrong_op(_: &Device, _: Mm<'_>) {}

#[kernel(family = "gemm", mode = "mm", constraints(Q > 1), supports = ["relu"], dtypes(x = [bf16]))]
fn wrong_names(_: &Device, _: Mm<'_>) {}

#[kernel(family = "gemm", mode = "mm", shape(M = 1))]
fn own_shape(_: &Device, _: Mm<'_>) {}

fn main() {}
