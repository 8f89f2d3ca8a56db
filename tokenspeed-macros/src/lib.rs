//! The attributes of `tokenspeed-kernel`. Use them through that crate.

mod kernel;
mod nvtx;
mod options;
mod signature;

use proc_macro::TokenStream;
use quote::ToTokens;
use syn::ItemFn;

/// Registers a function as a kernel, and records its calls when profiling or capture is on.
///
/// A free function of `(&Device, SomeOp<'_>)` can also be verified and benchmarked. Any other
/// function or method is only profiled: its integer arguments are its shape.
///
/// | Option | Meaning |
/// |---|---|
/// | `family = "gemm"`, `mode = "mm"` | The op. Required. |
/// | `name = "…"` | Default: the function's name. |
/// | `solution = "…"` | The implementation that it belongs to. Default: the crate's name. |
/// | `priority = 12` | 0 to 19. Default: 10. |
/// | `tags = ["…"]` | Labels. `"baseline"` makes it the kernel that others are compared with. |
/// | `dtypes(bf16, fp16)`, `dtypes(a = [fp8], out = [bf16])` | The problem's dtypes, or each role's. Default: all. |
/// | `device = "cpu"` or `"cuda"` | Default: both. |
/// | `min_arch = 80`, `max_arch = 90` | Compute capability, inclusive. |
/// | `requires = ["memory:tma"]` | Hardware features, each of which implies a `min_arch`. |
/// | `available = some_fn` | A `fn() -> Result<()>` that says why it cannot run here. |
/// | `constraints(K % 8 == 0, M <= 16)` | Conditions on sizes. Write a constant as `self::TILE`. |
/// | `supports = ["bias"]` | The op's options that it implements. Default: none. |
/// | `configs = ["128x256"]` | Variants that `Device::config` may ask for. |
/// | `dtype = expr`, `shape(N = expr)` | What a profile-only function records. Evaluated only while recording. |
/// | `profile_only` | Never treat the function as a kernel of an op. |
#[proc_macro_attribute]
pub fn kernel(options: TokenStream, item: TokenStream) -> TokenStream {
    expand("kernel", item, |function| {
        kernel::expand(&syn::parse(options)?, function)
    })
}

/// Wraps each call of a function in an NVTX range, while NVTX is on.
///
/// `#[nvtx_range("forward", color = "green", category = "model")]`. The name defaults to the
/// function's, and an unknown colour is blue.
#[proc_macro_attribute]
pub fn nvtx_range(options: TokenStream, item: TokenStream) -> TokenStream {
    expand("nvtx_range", item, |function| {
        Ok(nvtx::expand(syn::parse(options)?, function))
    })
}

/// On an error the item is passed on unchanged, so that its users get no errors of their own.
fn expand(
    attribute: &str,
    item: TokenStream,
    rewrite: impl FnOnce(ItemFn) -> syn::Result<ItemFn>,
) -> TokenStream {
    let mut item = proc_macro2::TokenStream::from(item);
    match signature::parse_function(attribute, &item).and_then(rewrite) {
        Ok(function) => function.into_token_stream().into(),
        Err(error) => {
            item.extend(error.into_compile_error());
            item.into()
        }
    }
}
