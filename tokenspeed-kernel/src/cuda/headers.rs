//! The headers of `include/`, embedded so that any source that NVRTC compiles may include them.

macro_rules! headers {
    ($($name:literal),+ $(,)?) => {
        &[$((
            concat!("tokenspeed/", $name),
            include_str!(concat!("../../include/tokenspeed/", $name)),
        )),+]
    };
}

/// The name and the text of each header that `#include <tokenspeed/…>` finds.
///
/// For nvcc, write them into a folder and pass that with `-I`.
pub const HEADERS: &[(&str, &str)] = headers![
    "async_copy.cuh",
    "barrier.cuh",
    "cache.cuh",
    "common.cuh",
    "cycle_trace.cuh",
    "dependent_launch.cuh",
    "elements.cuh",
    "math.cuh",
    "mma.cuh",
    "reduce.cuh",
    "rows.cuh",
    "swizzle.cuh",
    "sync.cuh",
    "tensors.cuh",
    "tma.cuh",
    "wgmma.cuh",
];

pub(super) fn find(name: &str) -> Option<&'static str> {
    let (_, text) = HEADERS.iter().find(|(own, _)| *own == name)?;
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_header_is_embedded() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/include/tokenspeed");
        for entry in std::fs::read_dir(folder).unwrap() {
            let name = format!("tokenspeed/{}", entry.unwrap().file_name().display());
            assert!(find(&name).is_some(), "HEADERS lacks {name}");
        }
    }
}
