//! Parameter structs that Rust and CUDA both declare, and the check that they agree.

use crate::{Error, Result, cuda::Module};

/// Starts the message of each assertion, to find them in the compiler's log.
const MARKER: &str = "layout differs: ";

/// Declares a struct that is passed to a kernel: `repr(C)`, `Copy`, and a
/// [`CudaStruct`](crate::launch::CudaStruct).
///
/// Give it the name and the field names of the CUDA struct, and test the two with
/// [`check_struct`](crate::launch::check_struct). Device pointers are `u64`.
///
/// ```
/// use tokenspeed_kernel::launch::{CudaStruct, cuda_struct};
///
/// cuda_struct! {
///     struct Params {
///         len: u32,
///         x: u64,
///     }
/// }
///
/// assert_eq!(Params::FIELDS[1].name, "x");
/// assert_eq!(Params::FIELDS[1].offset, 8);
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! __cuda_struct {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    )+) => {$(
        $(#[$attribute])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type),+
        }

        impl $crate::launch::CudaStruct for $name {
            const NAME: &'static str = ::core::stringify!($name);
            const FIELDS: &'static [$crate::launch::CudaField] = &[$($crate::launch::CudaField {
                name: ::core::stringify!($field),
                offset: ::core::mem::offset_of!($name, $field),
                size: ::core::mem::size_of::<$type>(),
            }),+];
        }
    )+};
}

/// A struct that knows its own layout. [`cuda_struct!`](super::cuda_struct) implements it.
pub trait CudaStruct: Copy {
    /// Its name in both languages.
    const NAME: &'static str;
    /// Its fields, in order.
    const FIELDS: &'static [CudaField];
}

/// One field of a [`CudaStruct`].
#[derive(Clone, Copy, Debug)]
pub struct CudaField {
    /// Its name in both languages.
    pub name: &'static str,
    /// In bytes, from the start of the struct.
    pub offset: usize,
    /// In bytes.
    pub size: usize,
}

/// Checks that the module's CUDA source has a struct of `T`'s name and size, in which each field has the
/// same offset and size. An error names the fields that differ.
///
/// It compiles the source with a `static_assert` for each fact, so it needs NVRTC but no GPU.
pub fn check_struct<T: CudaStruct>(module: &Module) -> Result<()> {
    let Err(error) = module.check_source(&assertions::<T>()) else {
        return Ok(());
    };
    let log = error.to_string();
    let differences: Vec<_> = log
        .lines()
        .filter(|line| line.contains("error"))
        .filter_map(|line| Some(line.split_once(MARKER)?.1.trim_end_matches('"')))
        .collect();
    // The compiler's own message names a field that the CUDA struct lacks.
    if differences.is_empty() || log.contains("has no member") {
        return Err(error);
    }
    Err(Error::invalid(format!(
        "`{}` differs between Rust and CUDA: in Rust, {}",
        T::NAME,
        differences.join(", ")
    )))
}

fn assertions<T: CudaStruct>() -> String {
    let name = T::NAME;
    let mut code = format!("#line 1 \"the Rust struct {name}\"\n");
    let mut assert = |condition: String, fact: String| {
        code += &format!("static_assert({condition}, \"{MARKER}{fact}\");\n");
    };
    for field in T::FIELDS {
        let CudaField { offset, size, .. } = field;
        let field = field.name.trim_start_matches("r#");
        let member = format!("(({name}*)0)->{field}");
        // NVRTC has no `offsetof`. This is what its front end defines that as.
        assert(
            format!("__INTADDR__(&{member}) == {offset} && sizeof({member}) == {size}"),
            format!("the field {field} has {size} bytes at offset {offset}"),
        );
    }
    let size = size_of::<T>();
    assert(
        format!("sizeof({name}) == {size}"),
        format!("the struct has {size} bytes"),
    );
    code
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launch::cuda_struct;

    cuda_struct! {
        struct Params {
            x: u64,
            rows: u32,
            columns: u32,
        }
    }

    fn check(source: &'static str) -> Result<(), String> {
        check_struct::<Params>(&Module::from_source("k.cu", source))
            .map_err(|error| error.to_string())
    }

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn swapped_fields_are_named() {
        assert_eq!(
            check("struct Params { float* x; int rows; int columns; };"),
            Ok(())
        );
        assert_eq!(
            check("struct Params { float* x; int columns; int rows; };").unwrap_err(),
            "`Params` differs between Rust and CUDA: in Rust, the field rows has 4 bytes at offset 8, \
             the field columns has 4 bytes at offset 12"
        );
    }

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn a_narrower_missing_or_further_field_is_caught() {
        for (source, expected) in [
            (
                "struct Params { float* x; int rows; short columns; };",
                "the field columns has 4 bytes",
            ),
            (
                "struct Params { float* x; int rows; int width; };",
                "has no member \"columns\"",
            ),
            (
                "struct Params { float* x; int rows; int columns; int more; };",
                "the struct has 16 bytes",
            ),
        ] {
            let error = check(source).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
