//! Which kernel a captured call was made by, so that a replay counts their work once.

use std::cell::Cell;

use crate::{call::Site, recording::core::signature::Signature};

thread_local! {
    static OUTERMOST: Cell<Option<&'static Site>> = const { Cell::new(None) };
}

/// The outermost open call on this thread that could be replayed.
#[inline(always)]
pub fn outermost() -> Option<&'static Site> {
    OUTERMOST.get()
}

/// A call begins. If this returns `true`, call [`leave`] at its end.
#[inline(always)]
pub fn enter(call: &Signature) -> bool {
    // A replay needs the dtype.
    let is_outermost = call.dtype.is_some() && outermost().is_none();
    if is_outermost {
        OUTERMOST.set(call.site);
    }
    is_outermost
}

#[inline(always)]
pub fn leave() {
    OUTERMOST.set(None);
}
