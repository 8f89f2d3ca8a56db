//! What the definitions of the built-in ops share.

use crate::{DType, Device, Error, Layout, Result, Shape};

/// Kernels index each dimension with 32-bit integers, and round it up to a tile.
pub const MAX_SIZE: usize = (1 << 31) - (1 << 16);

/// The dtypes of every op but `gemm.mm`.
pub const WIDE_FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];

/// The most that one fp32 operation errs, as a share of its result.
pub const FP32_ROUNDING: f64 = f32::EPSILON as f64 / 2.0;

/// The `eps` of a generated rmsnorm: so large that a kernel which ignores it cannot pass.
pub const GENERATED_EPS: f32 = 0.125;

/// Declares an op's struct with a getter per field and `reborrow`, and the function that runs it.
macro_rules! define_op {
    (
        $(#[$doc:meta])*
        pub struct $name:ident {
            inputs { $($(#[$input_doc:meta])* $input:ident,)* }
            outputs { $($(#[$output_doc:meta])* $output:ident,)* }
            $(optional { $($(#[$optional_doc:meta])* $optional:ident: $optional_type:ident,)* })?
            $(values { $($(#[$value_doc:meta])* $value:ident: $value_type:ty,)* })?
        }
        pub fn $function:ident;
    ) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<'a> {
            $($input: $crate::View<'a>,)*
            $($output: $crate::ViewMut<'a>,)*
            $($($optional: Option<$optional_type<'a>>,)*)?
            $($($value: $value_type,)*)?
        }

        impl<'a> $name<'a> {
            $($(#[$input_doc])* pub fn $input(&self) -> &$crate::View<'a> { &self.$input })*
            $($(#[$output_doc])* pub fn $output(&self) -> &$crate::ViewMut<'a> { &self.$output })*
            $($($(#[$optional_doc])* pub fn $optional(&self) -> Option<&$optional_type<'a>> { self.$optional.as_ref() })*)?
            $($($(#[$value_doc])* pub fn $value(&self) -> $value_type { self.$value })*)?

            /// The same call for a shorter time, to pass on and still have afterwards.
            #[inline]
            pub fn reborrow(&mut self) -> $name<'_> {
                $name {
                    $($input: self.$input.reborrow(),)*
                    $($output: self.$output.reborrow(),)*
                    $($($optional: self.$optional.as_mut().map(|part| part.reborrow()),)*)?
                    $($($value: self.$value,)*)?
                }
            }
        }

        #[doc = concat!("Runs [`", stringify!($name), "`] by the kernel that [`selection`](crate::selection) picks.")]
        pub fn $function(device: &$crate::Device, mut op: $name<'_>) -> $crate::Result<()> {
            static TABLE: $crate::OpTable = $crate::OpTable::of::<$name<'_>>();
            let problem = $crate::Op::describe(&op);
            $crate::selection::dispatch(&TABLE, device, &problem, |kernel, device| {
                kernel.run_described(device, &problem, &mut Some(op.reborrow()))
            })
        }
    };
}
pub(super) use define_op;

fn in_range(key: &str, size: usize) -> Result<usize> {
    match size {
        1..=MAX_SIZE => Ok(size),
        0 => Err(Error::invalid(format!(
            "{key} must be a positive integer, not 0"
        ))),
        _ => Err(Error::invalid(format!(
            "{key}={size} is above the limit of {MAX_SIZE}"
        ))),
    }
}

/// The values of `keys`, each within the kernels' range.
pub fn sizes<const COUNT: usize>(shape: &Shape, keys: [&str; COUNT]) -> Result<[usize; COUNT]> {
    let mut sizes = [0; COUNT];
    for (size, key) in sizes.iter_mut().zip(keys) {
        *size = in_range(key, shape.size(key)?)?;
    }
    Ok(sizes)
}

/// The dimensions of a tensor that must have one per name, each within the kernels' range.
pub fn dims<const RANK: usize>(
    role: &str,
    tensor: &Layout,
    names: [&str; RANK],
) -> Result<[usize; RANK]> {
    let dims: [usize; RANK] = tensor.dims().try_into().map_err(|_| {
        Error::invalid(format!(
            "{role} must have the dims [{}], not {:?}",
            names.join(", "),
            tensor.dims()
        ))
    })?;
    names
        .into_iter()
        .zip(dims)
        .try_for_each(|(name, size)| in_range(name, size).map(drop))?;
    Ok(dims)
}

/// An op's main input, which the other operands must fit.
pub struct Main<'a>(pub &'static str, pub &'a Layout);

impl Main<'_> {
    pub fn has_dtype(&self, allowed: &[DType]) -> Result<()> {
        let Self(role, tensor) = self;
        if allowed.contains(&tensor.dtype()) {
            return Ok(());
        }
        let allowed: Vec<_> = allowed.iter().map(|dtype| dtype.name()).collect();
        Err(Error::invalid(format!(
            "{role} must be {}, not {}",
            allowed.join(" or "),
            tensor.dtype()
        )))
    }

    /// Checks another operand's dtype, dimensions and device.
    pub fn expect(&self, role: &str, tensor: &Layout, dtype: DType, dims: &[usize]) -> Result<()> {
        if (tensor.dtype(), tensor.dims()) != (dtype, dims) {
            let (actual_dtype, actual_dims) = (tensor.dtype(), tensor.dims());
            return Err(Error::invalid(format!(
                "{role} must be {dtype} {dims:?}, not {actual_dtype} {actual_dims:?}"
            )));
        }
        let Self(main_role, main) = self;
        if tensor.device() != main.device() {
            let (own, theirs) = (tensor.device(), main.device());
            return Err(Error::invalid(format!(
                "{role} is on {own}, but {main_role} is on {theirs}"
            )));
        }
        Ok(())
    }
}

pub fn addresses<const COUNT: usize>(
    device: &Device,
    tensors: [&Layout; COUNT],
) -> Result<[u64; COUNT]> {
    let mut addresses = [0; COUNT];
    for (address, tensor) in addresses.iter_mut().zip(tensors) {
        *address = tensor.cuda_address(device)?;
    }
    Ok(addresses)
}

pub fn check_eps(eps: f32) -> Result<()> {
    match (0.0..f32::INFINITY).contains(&eps) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "eps must be finite and not negative, not {eps}"
        ))),
    }
}

/// Turns random draws into a random permutation of their indices.
pub fn permute(draws: &mut [f64]) {
    let mut order: Vec<_> = (0..draws.len()).collect();
    order.sort_by(|&a, &b| draws[a].total_cmp(&draws[b]));
    draws
        .iter_mut()
        .zip(order)
        .for_each(|(draw, index)| *draw = index as f64);
}

/// The shape with each option that is on. An op's description leaves out the others.
#[inline(always)]
pub fn with_flags<const COUNT: usize>(
    mut shape: Shape,
    flags: [(&'static str, bool); COUNT],
) -> Shape {
    flags
        .into_iter()
        .filter(|(_, is_on)| *is_on)
        .for_each(|(flag, _)| shape.set(flag, true));
    shape
}
