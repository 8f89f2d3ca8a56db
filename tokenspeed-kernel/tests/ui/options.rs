use tokenspeed_kernel::{kernel, nvtx_range};

#[kernel(family = "gemm")]
fn no_mode() {}

#[kernel(family = "gemm", mode = "mm", prioity = 3)]
fn unknown_option() {}

#[kernel(family = "gemm", mode = "mm", mode = "bmm")]
fn repeated_option() {}

#[kernel(family = "gemm", mode = "mm", priority = 20)]
fn priority_too_high() {}

#[kernel(family = "gemm.mm", mode = "mm")]
fn dot_in_family() {}

#[kernel(family = "gemm", mode = "mm", dtypes(a = [bf17]))]
fn unknown_dtype() {}

#[kernel(family = "gemm", mode = "mm", device = "cpu", min_arch = 90)]
fn arch_of_a_cpu() {}

#[kernel(family = "gemm", mode = "mm")]
const fn constant() {}

#[kernel(family = "gemm", mode = "mm")]
struct NotAFunction;

#[nvtx_range("forward", colour = "red")]
fn unknown_range_option() {}

fn main() {}
