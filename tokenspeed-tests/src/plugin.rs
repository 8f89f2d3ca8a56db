//! What a host finds when it loads this crate as a shared library, with a copy of `tokenspeed-kernel` in it.

use tokenspeed_kernel::kernel;

#[kernel(family = "plugin", mode = "call")]
fn call(_copy: u32) {}

/// Makes three annotated calls, which have `copy` as their shape.
#[unsafe(no_mangle)]
pub extern "C" fn three_calls(copy: u32) {
    for _ in 0..3 {
        call(copy);
    }
}
