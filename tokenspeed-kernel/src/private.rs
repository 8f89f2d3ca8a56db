//! What the attributes expand to, and what the bench needs. Not for users: it changes with those crates.

use std::marker::PhantomData;

pub use inventory;

pub use crate::registry::{
    Registration,
    entry::{Entry, Input, Outcome},
    kernel::KernelSpec,
    needs::{Constraint, Needs},
};
use crate::{Device, Error, KeyKind, Op, OpTable, Result, Shape, call::CostFn};
pub use crate::{
    call::{Call, Site},
    recording::{capture_file_from_env, enter, is_recording, unlikely},
};

/// A macro cannot see whether `T` is an op. Inherent items, which exist only when it is, take
/// precedence over those of [`NotAnOp`].
pub struct Probe<T>(PhantomData<T>);

impl<'a, O: Op<'a>> Probe<O> {
    pub const TABLE: Option<OpTable> = Some(OpTable::of::<O>());

    pub fn run<R: Outcome>(
        device: &'a Device,
        input: Input<'a>,
        kernel: impl FnOnce(&'a Device, O) -> R,
    ) -> Result<()> {
        kernel(device, input.into_op()?).into_result()
    }
}

pub trait NotAnOp {
    const TABLE: Option<OpTable> = None;

    fn run<F>(_: &Device, _: Input<'_>, _: F) -> Result<()> {
        Err(Error::unsupported("the function takes no op"))
    }
}

impl<T> NotAnOp for Probe<T> {}

/// What an option may claim about the op.
pub enum Claim {
    Family,
    Mode,
    Size,
    Option,
    Role,
}

/// Whether the op agrees with a claim about `name`. Without an op, nothing contradicts it.
pub const fn holds(op: Option<OpTable>, claim: Claim, name: &str) -> bool {
    let Some(op) = op else { return true };
    let mut index = 0;
    match claim {
        Claim::Family => same(op.family, name),
        Claim::Mode => same(op.mode, name),
        Claim::Size | Claim::Option => {
            while index < op.keys.len() && !same(op.keys[index].name, name) {
                index += 1;
            }
            index < op.keys.len()
                && match claim {
                    Claim::Option => op.keys[index].is_option(),
                    _ => matches!(op.keys[index].kind, KeyKind::Size),
                }
        }
        Claim::Role => {
            while index < op.roles.len() && !same(op.roles[index], name) {
                index += 1;
            }
            op.roles.is_empty() || index < op.roles.len()
        }
    }
}

const fn same(a: &str, b: &str) -> bool {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let mut index = 0;
    while index < a.len() && index < b.len() && a[index] == b[index] {
        index += 1;
    }
    index == a.len() && index == b.len()
}

/// A size for a constraint. An empty call has sizes of zero.
pub fn size(shape: &Shape, key: &str) -> usize {
    shape.size(key).unwrap_or(0)
}

pub const fn cost_of(op: Option<OpTable>) -> Option<CostFn> {
    match op {
        Some(op) => Some(op.cost),
        None => None,
    }
}

/// An argument of an annotated function. Called as `(&&Argument(&x)).describe(…)`, method lookup
/// tries the traits below from the most references to the fewest.
pub struct Argument<'a, T: ?Sized>(pub &'a T);

pub trait IntegerArgument {
    fn describe(&self, key: &'static str, call: &mut Call);
}

macro_rules! integer_arguments {
    ($($type:ty),*) => {$(
        impl IntegerArgument for &Argument<'_, $type> {
            #[inline]
            fn describe(&self, key: &'static str, call: &mut Call) {
                // An op's shape stays as the op gave it, so that a capture of it can be replayed.
                if !call.is_op {
                    call.shape.set(key, *self.0);
                }
            }
        }
    )*};
}

integer_arguments!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

pub trait OpArgument {
    fn describe(&self, key: &'static str, call: &mut Call);
}

impl<'a, O: Op<'a>> OpArgument for &Argument<'_, O> {
    #[inline]
    fn describe(&self, _: &'static str, call: &mut Call) {
        let problem = self.0.describe();
        *call = Call {
            dtype: Some(problem.dtype),
            shape: problem.shape,
            is_op: true,
        };
    }
}

pub trait OtherArgument {
    #[inline]
    fn describe(&self, _: &'static str, _: &mut Call) {}
}

impl<T: ?Sized> OtherArgument for Argument<'_, T> {}
