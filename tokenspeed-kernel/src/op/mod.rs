//! Ops: what a family of kernels computes, and how to judge one.

mod args;
mod expected;
pub(crate) mod judgement;
mod key;
mod operands;
pub(crate) mod prepared;
pub(crate) mod regime;
pub(crate) mod repetition;
pub(crate) mod run_time;
mod scalar;
pub(crate) mod schema;
mod spec;
mod table;

pub use args::Args;
pub use expected::{Expected, Tolerance};
pub use judgement::Judgement;
pub use key::{Key, KeyKind};
pub use operands::{Bindings, Operands};
pub use regime::{Draft, Regime};
pub use repetition::Repetition;
pub use scalar::{Choice, Scalar, ScalarValue};
pub use schema::Inputs;
pub use spec::{Fill, OperandSpec};
pub use table::OpTable;

use crate::{Cost, DType, Device, DeviceInfo, Error, Problem, Result, Shape};

/// What a list of default shapes is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// Shapes of real workloads, to time.
    Bench,
    /// Small and ragged shapes that find mistakes.
    Verify,
    /// Small shapes for `verify --large` to [repeat](Op::REPETITIONS).
    Large,
}

/// The operands of one call, borrowed for `'a`.
///
/// A function that takes `(&Device, ThisType<'_>)` and carries `#[kernel]` is a kernel of the op.
/// The op itself needs no registration.
///
/// [Derive it](macro@crate::Op), which also checks every call. Written by hand, it looks like this.
/// Either way the type has at most one lifetime, and is covariant in it.
///
/// ```
/// use tokenspeed_kernel::*;
///
/// struct Negate<'a>(View<'a>, ViewMut<'a>);
///
/// impl<'a> Op<'a> for Negate<'a> {
///     const FAMILY: &'static str = "vector";
///     const MODE: &'static str = "negate";
///     const KEYS: &'static [Key] = &[Key::size("n")];
///     const DTYPES: &'static [DType] = &[DType::F32];
///
///     fn describe(&self) -> Problem {
///         Problem::new(self.0.dtype(), shape!(n = self.0.len()))
///     }
///     fn operands(problem: &Problem) -> Result<Vec<OperandSpec>> {
///         let dims = [problem.shape.size("n")?];
///         Ok(vec![OperandSpec::input("x", problem.dtype, &dims), OperandSpec::output("out", problem.dtype, &dims)])
///     }
///     fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
///         Ok(Self(bindings.input("x")?, bindings.output("out")?))
///     }
///     fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
///         Ok(vec![Expected::within_roundings("out", operands.get("x")?.to_f64()?.iter().map(|x| -x).collect(), 0)])
///     }
///     fn flops(problem: &Problem) -> Result<f64> {
///         Ok(problem.shape.size("n")? as f64)
///     }
///     fn shapes(_: Purpose, _: DType, _: &DeviceInfo) -> Vec<Shape> {
///         vec![shape!(n = 1000)]
///     }
/// }
///
/// #[kernel(family = "vector", mode = "negate")]
/// fn negate(_: &Device, Negate(x, out): Negate<'_>) -> Result<()> {
///     out.into_slice::<f32>()?.iter_mut().zip(x.as_slice::<f32>()?).for_each(|(out, x)| *out = -x);
///     Ok(())
/// }
///
/// assert_eq!(registry()?.op("vector.negate")?.keys().len(), 1);
/// # Ok::<(), Error>(())
/// ```
pub trait Op<'a>: Sized {
    /// The group of related ops, such as `gemm`.
    const FAMILY: &'static str;
    /// The op within its family, such as `mm`.
    const MODE: &'static str;
    /// Other names, as `family.mode`, under which captures may record it.
    const ALIASES: &'static [&'static str] = &[];
    /// The keys of its shapes.
    const KEYS: &'static [Key];
    /// The dtypes that a [`Problem`] may have.
    const DTYPES: &'static [DType];
    /// The roles of its operands. If given, a kernel that names another fails to compile.
    const ROLES: &'static [&'static str] = &[];

    /// The hard inputs that `verify` runs: whatever the op allows and plain draws never give.
    const REGIMES: &'static [Regime] = &[];
    /// The ways in which `verify --large` may grow a problem.
    const REPETITIONS: &'static [Repetition] = &[];

    /// The declaration of a derived op.
    #[doc(hidden)]
    const SCHEMA: Option<&'static schema::Schema> = None;

    /// The dtype and shape of this call. Options at their defaults are left out.
    fn describe(&self) -> Problem;

    /// The tensors of a problem and how to fill them, or why it is no valid problem.
    fn operands(problem: &Problem) -> Result<Vec<OperandSpec>>;

    /// Makes a call from tensors that match [`operands`](Self::operands).
    fn bind(bindings: Bindings<'a>) -> Result<Self>;

    /// The right value of every output, computed more precisely than any kernel does.
    fn reference(device: &Device, operands: &Operands) -> Result<Vec<Expected>>;

    /// The floating-point operations of a problem.
    fn flops(problem: &Problem) -> Result<f64>;

    /// Its operations and bytes. By default each operand is moved once.
    fn cost(problem: &Problem) -> Result<Cost> {
        let bytes = Self::operands(problem)?
            .iter()
            .map(|spec| Ok(spec.byte_len()? as f64))
            .sum::<Result<f64>>()?;
        Ok(Cost::new(Self::flops(problem)?, bytes))
    }

    /// The shapes to run when the user gives none.
    fn shapes(purpose: Purpose, dtype: DType, device: &DeviceInfo) -> Vec<Shape>;

    /// As [`describe`](Self::describe), or what is wrong with the call. Every call that goes
    /// through the registry starts here.
    #[inline]
    fn checked_problem(&self) -> Result<Problem> {
        Ok(self.describe())
    }

    /// The call with its type erased. [`Error::Unsupported`] unless the op is derived.
    fn into_args(self) -> Result<Args<'a>> {
        Err(not_derived(Self::FAMILY, Self::MODE))
    }

    /// The reverse, which checks the arguments.
    fn from_args(_: Args<'a>) -> Result<Self> {
        Err(not_derived(Self::FAMILY, Self::MODE))
    }

    /// The operands that are marked as weights, for a kernel's `prepare`.
    fn weight_args(&self) -> Args<'a> {
        Args::new()
    }
}

fn not_derived(family: &str, mode: &str) -> Error {
    Error::unsupported(format!(
        "a call of {family}.{mode} has no erased form: that takes `#[derive(Op)]`"
    ))
}
