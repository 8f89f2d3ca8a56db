//! Calling a kernel whose op type has been erased.

use std::{any::TypeId, marker::PhantomData};

use crate::{Device, Error, Op, Operands, Result};

/// The signature that every kernel of every op is called through.
pub type Entry = for<'a> fn(&'a Device, Input<'a>) -> Result<()>;

/// The operands of a call, either still to bind or as an op value of some type.
pub struct Input<'a>(Source<'a>);

enum Source<'a> {
    Operands(&'a mut Operands),
    Bound {
        type_id: TypeId,
        slot: *mut (),
        borrow: PhantomData<&'a mut &'a ()>,
    },
}

impl<'a> Input<'a> {
    pub(super) fn from_operands(operands: &'a mut Operands) -> Self {
        Self(Source::Operands(operands))
    }

    /// Calls `entry` with the op in `slot`. The input cannot outlive the call, since `entry` takes any lifetime.
    pub(super) fn pass<O: Op<'a>>(
        slot: &mut Option<O>,
        device: &Device,
        entry: Entry,
    ) -> Result<()> {
        entry(
            device,
            Input(Source::Bound {
                type_id: typeid::of::<O>(),
                slot: std::ptr::from_mut(slot).cast(),
                borrow: PhantomData,
            }),
        )
    }

    /// The op, if this input is of its type.
    #[inline(always)]
    pub fn into_op<O: Op<'a>>(self) -> Result<O> {
        let op = match self.0 {
            Source::Operands(operands) => return O::bind(operands.bindings()),
            // SAFETY: `pass` made the slot, of this type up to a lifetime that outlives the call.
            Source::Bound { type_id, slot, .. } if type_id == typeid::of::<O>() => unsafe {
                (*slot.cast::<Option<O>>()).take()
            },
            Source::Bound { .. } => None,
        };
        op.ok_or_else(|| {
            Error::invalid(format!(
                "the kernel takes {}.{}, not this op",
                O::FAMILY,
                O::MODE
            ))
        })
    }
}

/// What a kernel of an op may return.
#[diagnostic::on_unimplemented(
    message = "a kernel that takes an op must return `Result<()>` or nothing, not `{Self}`",
    note = "add the option `profile_only` to profile this function without benchmarking it"
)]
pub trait Outcome {
    /// The same outcome with the crate's error type.
    fn into_result(self) -> Result<()>;
}

impl Outcome for () {
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> Outcome for Result<(), E> {
    fn into_result(self) -> Result<()> {
        self.map_err(|error| {
            error
                .into()
                .downcast()
                .map_or_else(Error::Other, |ours| *ours)
        })
    }
}
