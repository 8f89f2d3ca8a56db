//! NVTX ranges in the domain `tokenspeed`, for Nsight Systems and Nsight Compute.

mod injection;

use std::marker::PhantomData;

use super::switches;

const BLUE: u32 = 0x0000ff;
const COLORS: &[(&str, u32)] = &[
    ("green", 0x008000),
    ("blue", BLUE),
    ("yellow", 0xffff00),
    ("purple", 0x800080),
    ("rapids", 0x7400ff),
    ("cyan", 0x00ffff),
    ("red", 0xff0000),
    ("white", 0xffffff),
    ("darkgreen", 0x006400),
    ("orange", 0xffa500),
];

/// Turns NVTX ranges on or off. Ranges that are open still close.
pub fn set_nvtx_enabled(enabled: bool) {
    switches::current();
    switches::set(switches::NVTX, enabled);
}

/// Whether ranges are on, by [`set_nvtx_enabled`] or `TOKENSPEED_NVTX`.
#[inline]
pub fn nvtx_enabled() -> bool {
    switches::current() & switches::NVTX != 0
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
            pushed: nvtx_enabled() && self.push(),
            same_thread: PhantomData,
        }
    }

    /// Whether a tool took the range, which must then be popped.
    pub(super) fn push(self) -> bool {
        let rgb = COLORS
            .iter()
            .find(|(name, _)| *name == self.color)
            .map_or(BLUE, |(_, rgb)| *rgb);
        injection::tool()
            .map(|tool| tool.push(self.name, 0xff00_0000 | rgb, self.category))
            .is_some()
    }
}

pub(super) fn pop() {
    injection::tool().inspect(|tool| tool.pop());
}

/// An open range, which closes when dropped.
#[must_use = "the range closes when this is dropped"]
#[derive(Debug)]
pub struct NvtxGuard {
    pushed: bool,
    same_thread: PhantomData<*const ()>,
}

impl Drop for NvtxGuard {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            pop();
        }
    }
}
