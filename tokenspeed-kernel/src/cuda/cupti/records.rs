//! Reading CUPTI's activity records.
//!
//! Each release appends fields to these structs. The offsets here are the same in 12.4 and 13.

use crate::cuda::c_text;

const MEMCPY: u32 = 1;
const MEMSET: u32 = 2;
const CONCURRENT_KERNEL: u32 = 10;
pub(super) const PEER_MEMCPY: u32 = 22;
pub(super) const KINDS: [u32; 4] = [CONCURRENT_KERNEL, MEMCPY, MEMSET, PEER_MEMCPY];

/// What kind of work an [`Activity`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ActivityKind {
    /// A kernel.
    Kernel,
    /// A copy.
    Memcpy,
    /// A fill.
    Memset,
}

/// One piece of work that a device did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Activity {
    /// What it was.
    pub kind: ActivityKind,
    /// The kernel's symbol, or the direction of the copy.
    pub name: String,
    /// When it began, on the tracing library's clock.
    pub start_ns: u64,
    /// When it ended.
    pub end_ns: u64,
    /// The device's ordinal.
    pub device: u32,
    /// The tracing library's number for the stream.
    pub stream: u64,
    /// Identifies the API call that queued it.
    pub correlation: u64,
    /// The graph node that it was replayed from, or 0.
    pub graph_node: u64,
}

impl Activity {
    /// Work that had not finished when its record was taken has none.
    pub(crate) fn has_times(&self) -> bool {
        self.start_ns != 0 && self.end_ns >= self.start_ns
    }
}

/// # Safety
/// `record` must point to a struct with a `T` at `offset`.
pub(super) unsafe fn field<T: Copy>(record: *const u8, offset: usize) -> T {
    // SAFETY: the caller vouches for the layout.
    unsafe { record.add(offset).cast::<T>().read_unaligned() }
}

/// `None` for a kind that is not device work.
///
/// # Safety
/// `record` must come from `cuptiActivityGetNextRecord`.
pub(super) unsafe fn parse(record: *const u8) -> Option<Activity> {
    // SAFETY: every record starts with its kind, which gives the rest of its layout.
    unsafe {
        let (kind, name, [device, stream, correlation, graph_node]) = match field(record, 0) {
            CONCURRENT_KERNEL => (
                ActivityKind::Kernel,
                c_text(field(record, 104)),
                [40, 48, 92, 144],
            ),
            MEMCPY => (
                ActivityKind::Memcpy,
                copy_name(field(record, 4)).into(),
                [32, 40, 44, 64],
            ),
            PEER_MEMCPY => (ActivityKind::Memcpy, "memcpy PtoP".into(), [32, 40, 60, 72]),
            MEMSET => (ActivityKind::Memset, "memset".into(), [32, 40, 44, 64]),
            _ => return None,
        };
        Some(Activity {
            kind,
            name,
            start_ns: field(record, 16),
            end_ns: field(record, 24),
            device: field(record, device),
            stream: field::<u32>(record, stream).into(),
            correlation: field::<u32>(record, correlation).into(),
            graph_node: field(record, graph_node),
        })
    }
}

fn copy_name(kind: u8) -> &'static str {
    match kind {
        1 => "memcpy HtoD",
        2 => "memcpy DtoH",
        8 => "memcpy DtoD",
        _ => "memcpy",
    }
}
