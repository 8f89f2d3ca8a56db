//! The lanes of a trace's device work. Perfetto drops slices that partly overlap in one lane.

use std::ops::Range;

use rustc_hash::FxHashMap;

const FIRST_STREAM_LANE: u64 = 200_000;
const LANES_PER_DEVICE: u64 = 1_000_000;

#[derive(Clone, Copy)]
pub struct Lane {
    pub id: u64,
    /// The id of the stream's first lane, beside which this one is shown.
    pub sort_index: u64,
    device: u32,
    stream: u64,
    /// Its position among the stream's lanes.
    position: usize,
    busy_until: u64,
}

impl Lane {
    pub fn name(&self) -> String {
        let mut name = match self.device {
            0 => format!("GPU Stream {}", self.stream),
            device => format!("GPU {device} Stream {}", self.stream),
        };
        if self.position > 0 {
            name += &format!(" (overlap {})", self.position);
        }
        name
    }
}

/// Work overlaps within a stream where a graph has branches, or a kernel starts before the last has ended.
#[derive(Default)]
pub struct StreamLanes {
    by_stream: FxHashMap<(u32, u64), Vec<Lane>>,
    /// By device. Their ids count down from the last of the device's.
    extra_lanes: FxHashMap<u32, u64>,
}

impl StreamLanes {
    /// Puts `work` in the stream's first lane that is free.
    pub fn place(&mut self, device: u32, stream: u64, work: Range<u64>) -> Lane {
        let lanes = self.by_stream.entry((device, stream)).or_default();
        if let Some(free) = lanes.iter_mut().find(|lane| lane.busy_until <= work.start) {
            free.busy_until = work.end;
            return *free;
        }

        let first_of_device = FIRST_STREAM_LANE + u64::from(device) * LANES_PER_DEVICE;
        let first_of_stream = first_of_device + stream % LANES_PER_DEVICE;
        let mut id = first_of_stream;
        if !lanes.is_empty() {
            let extra = self.extra_lanes.entry(device).or_default();
            *extra += 1;
            id = first_of_device + LANES_PER_DEVICE.saturating_sub(*extra);
        }
        let lane = Lane {
            id,
            sort_index: first_of_stream,
            device,
            stream,
            position: lanes.len(),
            busy_until: work.end,
        };
        lanes.push(lane);
        lane
    }
}
