//! Calling a kernel whose op type has been erased.

use std::{any::TypeId, marker::PhantomData, sync::Arc};

use crate::{Args, Bindings, Device, Error, Op, Result, op::prepared::PreparedValue};

/// The signature that every annotated kernel of every op is called through.
pub type Entry = for<'a> fn(&'a Device, Input<'a>) -> Result<()>;

/// A kernel's `prepare`, with the type of its result erased.
pub type Prepare = fn(&Device, Args<'_>) -> Result<Arc<PreparedValue>>;

/// What the entry of a kernel is given.
pub struct Input<'a> {
    source: Source<'a>,
    prepared: Option<&'a PreparedValue>,
}

enum Source<'a> {
    Unbound(Box<Bindings<'a>>),
    /// The address of an `Option` that holds an op of this type.
    Bound {
        type_id: TypeId,
        slot: *mut (),
        borrow: PhantomData<&'a mut &'a ()>,
    },
}

impl<'a> Input<'a> {
    pub(super) fn unbound(bindings: Bindings<'a>, prepared: Option<&'a PreparedValue>) -> Self {
        Self {
            source: Source::Unbound(Box::new(bindings)),
            prepared,
        }
    }

    /// The kernel takes the op out of `slot`, since ops are too large to hand down by value.
    pub(super) fn bound<O>(slot: &'a mut Option<O>, prepared: Option<&'a PreparedValue>) -> Self {
        let source = Source::Bound {
            type_id: typeid::of::<O>(),
            slot: std::ptr::from_mut(slot).cast(),
            borrow: PhantomData,
        };
        Self { source, prepared }
    }

    /// The result of the kernel's `prepare`, which is given only to name its type.
    pub fn prepared<T: 'static>(
        &self,
        _: impl Fn(&Device, Args<'_>) -> Result<T>,
    ) -> Result<&'a T> {
        downcast(self.prepared)
    }

    /// The op, if this input is of its type.
    ///
    /// A type id ignores lifetimes, so the op's own lifetime is lost here. `#[kernel]` checks that
    /// the kernel takes an op of any lifetime, and the registry that the type hides no second one.
    #[inline(always)]
    pub(crate) fn into_op<O: Op<'a>>(self) -> Result<O> {
        let op = match self.source {
            Source::Unbound(bindings) => return O::bind(*bindings),
            // SAFETY: `bound` made the slot, of this type up to a lifetime that outlives the call
            // and that the kernel assumes nothing about.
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

pub(super) fn downcast<T: 'static>(prepared: Option<&PreparedValue>) -> Result<&T> {
    let value = prepared.and_then(|value| value.downcast_ref());
    value.ok_or_else(|| Error::invalid("the kernel's weights were not prepared for it"))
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
