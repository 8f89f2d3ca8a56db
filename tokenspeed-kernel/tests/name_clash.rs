//! Two kernels of one name spoil the registry, so this needs a program of its own.

use tokenspeed_kernel::{Device, kernel, ops::gemm::Mm, registry};

#[kernel(family = "gemm", mode = "mm")]
fn twin(_: &Device, _: Mm<'_>) {}

#[kernel(family = "gemm", mode = "mm", name = "twin")]
fn other(_: &Device, _: Mm<'_>) {}

#[test]
fn the_error_names_both_places() {
    let error = registry().unwrap_err().to_string();
    assert!(
        ["\"twin\"", "name_clash.rs:5", "name_clash.rs:8"]
            .iter()
            .all(|part| error.contains(part)),
        "{error}"
    );
}
