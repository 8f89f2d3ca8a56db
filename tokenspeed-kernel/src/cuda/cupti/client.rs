//! The process's one CUPTI subscription, shared among listeners.

use std::{
    alloc::{self, Layout},
    ffi::c_void,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{Arc, Mutex, OnceLock},
};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    api::{Api, api, library},
    records::{self, Activity, field},
};
use crate::{Result, cuda::c_text, loader, sync::lock};

const DRIVER_API: u32 = 1;
const RUNTIME_API: u32 = 2;
const RESOURCE: u32 = 3;
const CONTEXT_ENDING: u32 = 2;
const NODE_CREATED: u32 = 13;
const NODE_DESTROYED: u32 = 14;
const NODE_CLONED: u32 = 20;
const BUFFER: Layout = Layout::new::<[u64; 1 << 17]>();

/// The API calls that a listener hears of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApiKind {
    KernelLaunch,
    /// A graph launch, a copy or a memset.
    OtherWork,
    BeginCapture,
    EndCapture,
}

pub struct ApiCall {
    pub kind: ApiKind,
    pub is_entry: bool,
    pub correlation: u64,
    pub context: usize,
}

pub enum GraphEvent {
    Created(u64),
    Cloned { node: u64, original: u64 },
    Destroyed(u64),
}

/// Records arrive on any thread. The other calls come on the thread that caused them.
pub trait Listener: Send + Sync {
    /// `activities` may have some without times, and `dropped` counts those that are missing.
    fn activities(&self, activities: &[Activity], dropped: u64);

    /// Whether it needs the calls below, which slow every launch a little.
    fn follows_calls(&self) -> bool {
        false
    }

    fn api_call(&self, _call: &ApiCall) {}

    fn graph_event(&self, _event: GraphEvent) {}

    fn context_ending(&self, _context: usize) {}
}

/// The subscriber's handle. Held while subscriptions change, and never taken by a callback.
static SUBSCRIBER: Mutex<usize> = Mutex::new(0);
static LISTENERS: Mutex<Vec<Arc<dyn Listener>>> = Mutex::new(Vec::new());
static API_KINDS: OnceLock<FxHashMap<(u32, u32), ApiKind>> = OnceLock::new();

/// Keeps one listener subscribed.
pub struct Subscription {
    api: &'static Api,
    listener: Arc<dyn Listener>,
}

impl Subscription {
    pub fn new(listener: Arc<dyn Listener>) -> Result<Self> {
        let api = api()?;
        loader::stay_loaded();
        let mut subscriber = lock(&SUBSCRIBER);
        if *subscriber == 0 {
            let mut handle = ptr::null_mut();
            // SAFETY: the callback has the declared signature.
            api.check("cuptiSubscribe", unsafe {
                (api.cuptiSubscribe)(&mut handle, on_callback, ptr::null_mut())
            })?;
            *subscriber = handle as usize;
        } else {
            // What ran before belongs to the earlier listeners alone.
            // SAFETY: no preconditions.
            unsafe { (api.cuptiActivityFlushAll)(0) };
        }
        lock(&LISTENERS).push(listener.clone());
        let enabled = enable(api, *subscriber, listener.follows_calls());
        drop(subscriber);
        let subscription = Self { api, listener };
        enabled.map(|()| subscription)
    }

    /// Delivers finished records. With `forced`, unfinished ones too, which count as dropped.
    pub fn flush(&self, forced: bool) -> Result<()> {
        // SAFETY: no preconditions.
        self.api.check("cuptiActivityFlushAll", unsafe {
            (self.api.cuptiActivityFlushAll)(forced.into())
        })
    }

    /// The time on the clock of the records.
    pub fn now_ns() -> u64 {
        let mut now = 0;
        // SAFETY: the pointer is to a live integer.
        let _ = api().map(|api| unsafe { (api.cuptiGetTimestamp)(&mut now) });
        now
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let (api, mut subscriber) = (self.api, lock(&SUBSCRIBER));
        lock(&LISTENERS).retain(|listener| !Arc::ptr_eq(listener, &self.listener));
        if !lock(&LISTENERS).is_empty() {
            return;
        }
        // SAFETY: the handle is the live subscriber's.
        unsafe {
            for kind in records::KINDS {
                (api.cuptiActivityDisable)(kind);
            }
            (api.cuptiActivityFlushAll)(1);
            (api.cuptiUnsubscribe)(std::mem::take(&mut *subscriber) as *mut c_void);
        }
    }
}

/// Takes CUPTI's hooks out of the driver, unless a subscription lives. A later one puts them back.
///
/// No other thread may be in a CUDA call.
pub fn detach() -> Result<()> {
    let subscriber = lock(&SUBSCRIBER);
    if *subscriber != 0 {
        return Ok(());
    }
    // SAFETY: this is its signature, and no activity is enabled.
    let status =
        unsafe { library()?.function::<unsafe extern "C" fn() -> u32>("cuptiFinalize")?() };
    api()?.check("cuptiFinalize", status)
}

fn enable(api: &Api, subscriber: usize, follow_calls: bool) -> Result<()> {
    // SAFETY: the callbacks have the declared signatures, and the subscriber is live.
    unsafe {
        api.check(
            "cuptiActivityRegisterCallbacks",
            (api.cuptiActivityRegisterCallbacks)(lend_buffer, read_buffer),
        )?;
        if follow_calls {
            let resources = [CONTEXT_ENDING, NODE_CREATED, NODE_DESTROYED, NODE_CLONED]
                .map(|id| (RESOURCE, id));
            for &(domain, id) in API_KINDS
                .get_or_init(|| api_kinds(api))
                .keys()
                .chain(&resources)
            {
                api.check(
                    "cuptiEnableCallback",
                    (api.cuptiEnableCallback)(1, subscriber as *mut c_void, domain, id),
                )?;
            }
        }
        for kind in records::KINDS {
            let enabled = api.check("cuptiActivityEnable", (api.cuptiActivityEnable)(kind));
            // Where copies between GPUs are not a kind to enable, they come with the other copies.
            enabled.or_else(|error| {
                if kind == records::PEER_MEMCPY {
                    Ok(())
                } else {
                    Err(error)
                }
            })?;
        }
        Ok(())
    }
}

/// Found by name, so that calls which a later CUDA adds are followed too.
fn api_kinds(api: &Api) -> FxHashMap<(u32, u32), ApiKind> {
    let kind_of = |(domain, id)| {
        let mut name = ptr::null();
        // SAFETY: on success CUPTI sets the pointer to a static string.
        let name = unsafe {
            ((api.cuptiGetCallbackName)(domain, id, &mut name) == 0).then(|| c_text(name))
        }?;
        Some(((domain, id), api_kind(&name)?))
    };
    [DRIVER_API, RUNTIME_API]
        .into_iter()
        .flat_map(|domain| (1..2048).map(move |id| (domain, id)))
        .filter_map(kind_of)
        .collect()
}

fn api_kind(function: &str) -> Option<ApiKind> {
    let name = function
        .strip_prefix("cuda")
        .or(function.strip_prefix("cu"))?;
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let kinds = [
        (
            starts(&["Launch"]) && !starts(&["LaunchHostFunc"]),
            ApiKind::KernelLaunch,
        ),
        (
            starts(&["GraphLaunch", "Memcpy", "Memset"]),
            ApiKind::OtherWork,
        ),
        (starts(&["StreamBeginCapture"]), ApiKind::BeginCapture),
        (starts(&["StreamEndCapture"]), ApiKind::EndCapture),
    ];
    kinds
        .into_iter()
        .find_map(|(matches, kind)| matches.then_some(kind))
}

/// A panic must not unwind into CUPTI, and no lock is held while a listener runs.
fn tell_listeners(tell: impl Fn(&dyn Listener)) {
    let listeners: SmallVec<[_; 2]> = lock(&LISTENERS).iter().cloned().collect();
    let _ = catch_unwind(AssertUnwindSafe(|| {
        listeners.iter().for_each(|listener| tell(&**listener))
    }));
}

unsafe extern "C" fn on_callback(_: *mut c_void, domain: u32, id: u32, data: *const u8) {
    // SAFETY: `data` is a `CUpti_CallbackData` or, for a resource, a `CUpti_ResourceData` whose
    // descriptor is a `CUpti_GraphData` for the node events.
    unsafe {
        let node = |offset| {
            let mut id = 0;
            let _ =
                api().map(|api| (api.cuptiGetGraphNodeId)(field(field(data, 16), offset), &mut id));
            id
        };
        match (domain, id) {
            (RESOURCE, CONTEXT_ENDING) => tell_listeners(|to| to.context_ending(field(data, 0))),
            (RESOURCE, NODE_CREATED) => {
                tell_listeners(|to| to.graph_event(GraphEvent::Created(node(16))))
            }
            (RESOURCE, NODE_DESTROYED) => {
                tell_listeners(|to| to.graph_event(GraphEvent::Destroyed(node(16))))
            }
            (RESOURCE, NODE_CLONED) => tell_listeners(|to| {
                to.graph_event(GraphEvent::Cloned {
                    node: node(16),
                    original: node(24),
                })
            }),
            _ => {
                let Some(&kind) = API_KINDS.get().and_then(|kinds| kinds.get(&(domain, id))) else {
                    return;
                };
                let (is_entry, correlation) =
                    (field::<u32>(data, 0) == 0, field::<u32>(data, 64).into());
                let call = ApiCall {
                    kind,
                    is_entry,
                    correlation,
                    context: field(data, 40),
                };
                tell_listeners(|to| to.api_call(&call));
            }
        }
    }
}

/// A null buffer makes CUPTI drop records and count them.
unsafe extern "C" fn lend_buffer(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    // SAFETY: CUPTI passes three valid pointers, and the layout is not empty.
    unsafe { (*buffer, *size, *max_records) = (alloc::alloc_zeroed(BUFFER), BUFFER.size(), 0) };
}

unsafe extern "C" fn read_buffer(
    context: *mut c_void,
    stream: u32,
    buffer: *mut u8,
    _size: usize,
    filled: usize,
) {
    let Ok(api) = api() else { return };
    let (mut activities, mut record, mut dropped) = (Vec::new(), ptr::null(), 0);
    // SAFETY: the buffer is one that `lend_buffer` made, and CUPTI is done with it.
    unsafe {
        if !buffer.is_null() {
            while (api.cuptiActivityGetNextRecord)(buffer, filled, &mut record) == 0 {
                activities.extend(records::parse(record));
            }
            alloc::dealloc(buffer, BUFFER);
        }
        (api.cuptiActivityGetNumDroppedRecords)(context, stream, &mut dropped);
    }
    tell_listeners(|to| to.activities(&activities, dropped as u64));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_queue_work_are_known_by_name() {
        assert_eq!(
            api_kind("cuLaunchKernelEx_ptsz"),
            Some(ApiKind::KernelLaunch)
        );
        assert_eq!(
            api_kind("cudaLaunchKernelExC_v11060"),
            Some(ApiKind::KernelLaunch)
        );
        assert_eq!(api_kind("cuMemcpyHtoDAsync_v2"), Some(ApiKind::OtherWork));
        assert_eq!(
            api_kind("cuStreamBeginCapture_v2"),
            Some(ApiKind::BeginCapture)
        );
        assert_eq!(api_kind("cuLaunchHostFunc"), None);
        assert_eq!(api_kind("cuGraphAddMemcpyNode"), None);
    }
}
