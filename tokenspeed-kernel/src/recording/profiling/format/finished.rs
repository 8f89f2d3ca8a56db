//! What every format is written from.

use std::{collections::BTreeSet, path::PathBuf};

use crate::{
    DeviceId, DeviceInfo, output,
    recording::profiling::{
        config::{Backend, OutputFormat},
        recording::Part,
        tree::Node,
    },
};

/// The version that our files state beside Proton's own keys.
pub const VERSION: u32 = 1;

/// One file's worth of a profile, kept until it is written.
pub struct Finished {
    pub session: u64,
    /// The file's path without `suffix`.
    pub output: PathBuf,
    /// `.<format>` or `.part_N.<format>`.
    pub suffix: String,
    pub format: OutputFormat,
    pub backend: Backend,
    pub wants_costs: bool,
    pub start_ns: u64,
    pub nodes: Vec<Node>,
    pub part: Part,
}

impl Finished {
    pub fn path(&self) -> PathBuf {
        output::with_suffix(&self.output, &self.suffix)
    }

    /// The NVIDIA GPUs that did work, with their ordinals.
    pub fn gpus(&self) -> Vec<(u32, DeviceInfo)> {
        if self.backend != Backend::Cupti {
            return Vec::new();
        }
        let ordinals = BTreeSet::from_iter(self.nodes.iter().filter_map(|node| node.kind.device()));
        let describe = |ordinal: u32| {
            let info = DeviceInfo::query(DeviceId::Cuda(ordinal as usize));
            Some((ordinal, info.ok()?))
        };
        ordinals.into_iter().filter_map(describe).collect()
    }
}

/// Whole numbers are written without a fraction, as Proton writes them.
pub fn number(value: f64) -> serde_json::Value {
    let value = value.clamp(f64::MIN, f64::MAX);
    if value.fract() == 0.0 && value.abs() < 2f64.powi(63) {
        (value as i64).into()
    } else {
        value.into()
    }
}
