//! Device time from AMD's roctracer, put under the scope around each HIP launch.
//!
//! It is tested against a stand-in library, and has not run on AMD hardware.

use std::{
    ffi::{c_char, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use super::launches::{ClockOffset, Launches};
use crate::{
    Backend, Error, Result,
    cuda::{
        Library, LibrarySpec, c_text,
        cupti::{Activity, ActivityKind},
        functions,
    },
    recording::{
        core::warning::warn,
        profiling::{device_work::Work, recording::Recording, threads, tracer::Tracer},
    },
    sync::lock,
};

const LIBRARY: LibrarySpec = LibrarySpec {
    name: "roctracer",
    variable: "TOKENSPEED_KERNEL_ROCTRACER_PATH",
    files: &[("libroctracer64.so.4", 0), ("libroctracer64.so", 0)],
    wheel_folder: "roctracer",
    purpose: "profiles on AMD GPUs",
    remedy: "install ROCm",
};

const HIP_OPS: u32 = 2;
const HIP_API: u32 = 3;
const DISPATCH: u32 = 0;
const COPY: u32 = 1;

/// `roctracer_properties_t`.
#[repr(C)]
struct Properties {
    mode: u32,
    buffer_bytes: usize,
    allocator: [usize; 2],
    on_records: unsafe extern "C" fn(*const Record, *const Record, *mut c_void),
    argument: usize,
}

/// `activity_record_t`, as HIP's operations fill it.
#[repr(C)]
struct Record {
    domain: u32,
    kind: u32,
    operation: u32,
    correlation: u64,
    begin_ns: u64,
    end_ns: u64,
    device: i32,
    queue: u64,
    kernel_name: *const c_char,
}

/// The start of `hip_api_data_t`.
#[repr(C)]
struct ApiData {
    correlation: u64,
    is_exit: u32,
}

functions! {
    struct Api {
        fn roctracer_error_string() -> *const c_char;
        fn roctracer_op_string(u32, u32, u32) -> *const c_char;
        fn roctracer_set_properties(u32, *mut c_void) -> i32;
        fn roctracer_open_pool_expl(*const Properties, *mut usize) -> i32;
        fn roctracer_close_pool_expl(usize) -> i32;
        fn roctracer_enable_domain_callback(u32, unsafe extern "C" fn(u32, u32, *const ApiData, *mut c_void), *mut c_void) -> i32;
        fn roctracer_disable_domain_callback(u32) -> i32;
        fn roctracer_enable_domain_activity_expl(u32, usize) -> i32;
        fn roctracer_disable_domain_activity(u32) -> i32;
        fn roctracer_flush_activity_expl(usize) -> i32;
        fn roctracer_next_record(*const Record, *mut *const Record) -> i32;
        fn roctracer_get_timestamp(*mut u64) -> i32;
    }
}

struct Attribution {
    api: Api,
    recording: Arc<Recording>,
    launches: Launches,
    offset: Mutex<ClockOffset>,
    has_records: AtomicBool,
}

/// Callbacks find the running backend here, so that a late one finds nothing.
static RUNNING: Mutex<Option<Arc<Attribution>>> = Mutex::new(None);

pub struct Roctracer {
    attribution: Arc<Attribution>,
    pool: usize,
}

impl Api {
    fn check(&self, call: &'static str, code: i32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the library returns null or a C string.
        let message = unsafe { c_text((self.roctracer_error_string)()) };
        Err(Error::Vendor {
            call,
            code,
            message,
        })
    }
}

impl Roctracer {
    pub fn start(recording: Arc<Recording>) -> Result<Self> {
        let attribution = Arc::new(Attribution {
            api: Api::load(&Library::find(&LIBRARY)?)?,
            recording,
            launches: Launches::default(),
            offset: Mutex::default(),
            has_records: AtomicBool::new(false),
        });
        let (api, mut pool) = (&attribution.api, 0);
        let properties = Properties {
            mode: 0,
            buffer_bytes: 1 << 20,
            allocator: [0; 2],
            on_records,
            argument: 0,
        };
        // SAFETY: the pointers are to live values, and the callbacks have the declared signatures.
        let enabled = unsafe {
            (api.roctracer_set_properties)(HIP_API, ptr::null_mut());
            api.check(
                "roctracer_open_pool_expl",
                (api.roctracer_open_pool_expl)(&properties, &mut pool),
            )?;
            *lock(&RUNNING) = Some(attribution.clone());
            api.check(
                "roctracer_enable_domain_callback",
                (api.roctracer_enable_domain_callback)(HIP_API, on_api_call, ptr::null_mut()),
            )
            .and_then(|()| {
                api.check(
                    "roctracer_enable_domain_activity_expl",
                    (api.roctracer_enable_domain_activity_expl)(HIP_OPS, pool),
                )
            })
        };
        let tracer = Self { attribution, pool };
        enabled.inspect_err(|_| drop(tracer.disable()))?;
        Ok(tracer)
    }

    fn disable(&self) -> Result<()> {
        let api = &self.attribution.api;
        // SAFETY: the pool is open, and a profile stops its backend once.
        let flushed = unsafe {
            (api.roctracer_disable_domain_callback)(HIP_API);
            (api.roctracer_disable_domain_activity)(HIP_OPS);
            let flushed = self.flush();
            (api.roctracer_close_pool_expl)(self.pool);
            flushed
        };
        *lock(&RUNNING) = None;
        flushed
    }
}

impl Tracer for Roctracer {
    fn backend(&self) -> Backend {
        Backend::Roctracer
    }

    /// Waits for the calling thread's device, if the process has loaded HIP.
    fn wait_for_devices(&self) -> Result<()> {
        // SAFETY: HIP's function has this signature, and a missing symbol reads as `None`.
        unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"hipDeviceSynchronize".as_ptr());
            std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> i32>>(symbol)
                .map(|wait| wait());
        }
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        let api = &self.attribution.api;
        // SAFETY: the pool is open until `stop`.
        api.check("roctracer_flush_activity_expl", unsafe {
            (api.roctracer_flush_activity_expl)(self.pool)
        })
    }

    fn stop(&self) -> Result<()> {
        let flushed = self.disable();
        if !self.attribution.has_records.load(Ordering::Relaxed) {
            warn(
                "roctracer recorded nothing. If the program ran GPU work, HIP was loaded or \
                 initialised after the profile started: call hipInit first, then start the profile",
            );
        }
        flushed
    }
}

fn with_running(work: impl FnOnce(&Attribution)) {
    let running = lock(&RUNNING).clone();
    let _ = catch_unwind(AssertUnwindSafe(|| running.as_deref().map(work)));
}

unsafe extern "C" fn on_api_call(domain: u32, function: u32, data: *const ApiData, _: *mut c_void) {
    with_running(
        |Attribution {
             api,
             recording,
             launches,
             ..
         }| {
            // SAFETY: the HIP domain passes a `hip_api_data_t`, and names are C strings or null.
            let (data, name) = unsafe {
                (
                    &*data,
                    c_text((api.roctracer_op_string)(domain, function, 0)),
                )
            };
            if data.is_exit == 0
                && ["Launch", "Memcpy", "Memset"]
                    .iter()
                    .any(|verb| name.contains(verb))
            {
                launches.insert(data.correlation, threads::launch(recording));
            }
        },
    );
}

unsafe extern "C" fn on_records(mut next: *const Record, end: *const Record, _: *mut c_void) {
    with_running(
        |Attribution {
             api,
             recording,
             launches,
             offset,
             has_records,
         }| {
            let mut activities = Vec::new();
            while next < end {
                // SAFETY: the buffer holds whole records up to `end`; a dispatch has a name or null.
                unsafe {
                    activities.extend(activity(&*next));
                    if (api.roctracer_next_record)(next, &mut next) != 0 {
                        break;
                    }
                }
            }
            has_records.fetch_or(!activities.is_empty(), Ordering::Relaxed);
            let their_time = || {
                let mut now = 0;
                // SAFETY: the pointer is to a live integer.
                unsafe { (api.roctracer_get_timestamp)(&mut now) };
                now
            };
            let launches = launches.answer(activities.iter().map(|activity| activity.correlation));
            let work = activities
                .iter()
                .zip(launches)
                .map(|(activity, launch)| Work {
                    activity,
                    launch,
                    origin: None,
                });
            recording.add_work(
                work,
                lock(offset).update(|| recording.clock.now_ns(), their_time),
            );
        },
    );
}

/// # Safety
/// The record must be one that roctracer filled.
unsafe fn activity(record: &Record) -> Option<Activity> {
    let (kind, name) = match (record.domain, record.operation) {
        // SAFETY: a dispatch's last field is its name.
        (HIP_OPS, DISPATCH) => (ActivityKind::Kernel, unsafe { c_text(record.kernel_name) }),
        (HIP_OPS, COPY) => (ActivityKind::Memcpy, "memcpy".into()),
        _ => return None,
    };
    let Record {
        begin_ns: start_ns,
        end_ns,
        queue: stream,
        correlation,
        ..
    } = *record;
    Some(Activity {
        kind,
        name,
        start_ns,
        end_ns,
        device: record.device as u32,
        stream,
        correlation,
        graph_node: 0,
    })
}
