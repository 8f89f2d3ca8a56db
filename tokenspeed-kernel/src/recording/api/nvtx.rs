//! NVTX ranges of the user's own.

use std::marker::PhantomData;

use super::bootstrap::current_switches;
use crate::recording::{core::switches, nvtx};

/// Turns NVTX ranges on or off. Ranges that are open still close.
pub fn set_nvtx_enabled(enabled: bool) {
    current_switches();
    switches::set(switches::NVTX, enabled);
}

/// Whether ranges are on, by [`set_nvtx_enabled`] or `TOKENSPEED_NVTX`.
#[inline]
pub fn nvtx_enabled() -> bool {
    current_switches() & switches::NVTX != 0
}

/// Opens a blue range. See [`NvtxRange`] for colours and categories.
#[inline]
pub fn nvtx_range(name: &str) -> NvtxGuard {
    NvtxRange::new(name).enter()
}

/// The description of a range.
///
/// ```
/// let _range = tokenspeed_kernel::NvtxRange::new("sampling").color("yellow").category("model").enter();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct NvtxRange<'a> {
    name: &'a str,
    color: &'a str,
    category: Option<&'a str>,
}

impl<'a> NvtxRange<'a> {
    /// A blue range with no category.
    #[inline]
    pub const fn new(name: &'a str) -> Self {
        Self {
            name,
            color: "blue",
            category: None,
        }
    }

    /// One of green, blue, yellow, purple, rapids, cyan, red, white, darkgreen and orange.
    /// Any other is blue.
    #[inline]
    pub const fn color(self, color: &'a str) -> Self {
        Self { color, ..self }
    }

    /// A name by which tools group ranges.
    #[inline]
    pub const fn category(self, category: &'a str) -> Self {
        Self {
            category: Some(category),
            ..self
        }
    }

    /// Opens the range, if ranges are on now.
    #[inline]
    pub fn enter(self) -> NvtxGuard {
        NvtxGuard {
            depth: if nvtx_enabled() { self.push() } else { 0 },
            same_thread: PhantomData,
        }
    }

    pub(super) fn push(self) -> nvtx::Depth {
        nvtx::push(self.name, self.color, self.category)
    }
}

/// An open range, which closes when dropped. Around an `await`, use
/// [`in_range`](crate::FutureScope::in_range) instead.
#[must_use = "the range closes when this is dropped"]
#[derive(Debug)]
pub struct NvtxGuard {
    depth: nvtx::Depth,
    same_thread: PhantomData<*const ()>,
}

impl Drop for NvtxGuard {
    #[inline]
    fn drop(&mut self) {
        if self.depth != 0 {
            nvtx::pop(self.depth);
        }
    }
}
