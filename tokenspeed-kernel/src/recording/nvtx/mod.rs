//! NVTX ranges in the domain `tokenspeed`, for Nsight Systems and Nsight Compute.

mod injection;

use std::cell::Cell;

use super::core::warning::warn_of_guard_order;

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

thread_local! {
    static OPEN_RANGES: Cell<u32> = const { Cell::new(0) };
}

/// How deep a range is on its thread, modulo 255 and plus 1. 0 if no tool took it.
pub type Depth = u8;

fn innermost_depth() -> Depth {
    1 + (OPEN_RANGES.get() % u32::from(Depth::MAX)) as Depth
}

pub fn push(name: &str, color: &str, category: Option<&str>) -> Depth {
    const OPAQUE: u32 = 0xff00_0000;
    let Some(tool) = injection::tool() else {
        return 0;
    };
    let known = COLORS.iter().find(|(known, _)| *known == color);
    let rgb = known.map_or(BLUE, |(_, rgb)| *rgb);
    tool.push(name, OPAQUE | rgb, category);
    OPEN_RANGES.set(OPEN_RANGES.get() + 1);
    innermost_depth()
}

/// Closes the thread's innermost range, which is all that NVTX can do.
pub fn pop(depth: Depth) {
    let Some(tool) = injection::tool() else {
        return;
    };
    if innermost_depth() != depth {
        warn_of_guard_order("an NVTX range");
    }
    OPEN_RANGES.set(OPEN_RANGES.get() - 1);
    tool.pop();
}
