//! Sampling where a kernel's warps are, and why they wait.

use std::{
    collections::BTreeMap,
    ffi::{c_char, c_void},
    ptr,
};

use super::api::{Api, api, library};
use crate::{Error, Result, cuda::c_text};

/// One sample per 2¹⁰ cycles and multiprocessor.
const PERIOD_EXPONENT: u64 = 10;
const PCS_PER_READ: usize = 1024;

/// `CUPTI_API_VERSION` of CUDA 12.4, from which on a sample has the size of [`Pc`].
const FIRST_API_VERSION: u32 = 22;

/// An error if this CUPTI would write its samples in another layout than ours.
pub fn check_version() -> Result<()> {
    type GetVersion = unsafe extern "C" fn(*mut u32) -> u32;
    let library = library()?;
    let mut version = FIRST_API_VERSION;
    // SAFETY: this is its signature, and the pointer is to a live integer.
    unsafe {
        if let Ok(get_version) = library.function::<GetVersion>("cuptiGetVersion") {
            get_version(&mut version);
        }
    }
    if version >= FIRST_API_VERSION {
        return Ok(());
    }
    Err(Error::Unavailable(format!(
        "pcsampling needs the CUPTI of CUDA 12.4 or later, and {} is older (API version {version})",
        library.path().display()
    )))
}

/// Every parameter struct starts with its size, a reserved pointer and the context.
#[repr(C)]
struct Params<T> {
    size: usize,
    reserved: usize,
    context: usize,
    rest: T,
}

/// `CUpti_PCSamplingConfigurationInfo`.
#[repr(C)]
struct Setting {
    kind: u32,
    status: u32,
    data: [u64; 3],
}

/// `CUpti_PCSamplingPCData`.
#[repr(C)]
struct Pc {
    size: usize,
    cubin_crc: u64,
    offset: u64,
    function_index: u64,
    function: *const c_char,
    reason_count: usize,
    /// Each a reason's index and its samples.
    reasons: *mut [u32; 2],
    correlation: u64,
}

/// `CUpti_PCSamplingData`.
#[repr(C)]
struct Data {
    size: usize,
    capacity: usize,
    total_samples: u64,
    dropped_samples: u64,
    pc_count: usize,
    remaining_pcs: usize,
    range: u64,
    pcs: *mut Pc,
    other_samples: u64,
    hardware_buffer_full: u64,
}

/// What one stretch of sampling gave.
#[derive(Default)]
pub struct Samples {
    /// By kernel and metric. CUPTI leaves out a kernel that was loaded after one subscription and before the next.
    pub by_kernel: BTreeMap<String, BTreeMap<String, u64>>,
    /// By the hardware.
    pub dropped: u64,
}

/// Sampling of one context. Kernels between `start` and `stop` run one at a time.
pub struct Sampler {
    api: &'static Api,
    context: usize,
    /// The metric of each stall reason.
    metrics: BTreeMap<u32, String>,
    data: *mut Data,
    _pcs: Vec<Pc>,
    _reasons: Vec<[u32; 2]>,
}

// SAFETY: the pointers are to memory that the sampler owns.
unsafe impl Send for Sampler {}

type Function = unsafe extern "C" fn(*mut c_void) -> u32;

fn call<T>(
    api: &Api,
    name: &'static str,
    function: Function,
    context: usize,
    rest: T,
) -> Result<()> {
    let mut params = Params {
        size: size_of::<Params<T>>(),
        reserved: 0,
        context,
        rest,
    };
    // SAFETY: each caller passes the fields of the function's own parameter struct.
    api.check(name, unsafe { function((&raw mut params).cast()) })
}

fn disable(api: &Api, context: usize) {
    let _ = call(
        api,
        "cuptiPCSamplingDisable",
        api.cuptiPCSamplingDisable,
        context,
        (),
    );
}

fn stall_reasons(api: &Api, context: usize) -> Result<BTreeMap<u32, String>> {
    let mut count = 0usize;
    call(
        api,
        "cuptiPCSamplingGetNumStallReasons",
        api.cuptiPCSamplingGetNumStallReasons,
        context,
        &raw mut count,
    )?;
    let (mut indices, mut names) = (vec![0u32; count], vec![[0 as c_char; 128]; count]);
    let mut pointers: Vec<_> = names.iter_mut().map(|name| name.as_mut_ptr()).collect();
    let rest = [
        count,
        indices.as_mut_ptr() as usize,
        pointers.as_mut_ptr() as usize,
    ];
    call(
        api,
        "cuptiPCSamplingGetStallReasons",
        api.cuptiPCSamplingGetStallReasons,
        context,
        rest,
    )?;
    // SAFETY: CUPTI wrote a C string into each buffer.
    let names = pointers.into_iter().map(|name| unsafe { c_text(name) });
    Ok(indices
        .into_iter()
        .zip(names)
        .filter_map(|(index, name)| Some((index, metric_name(&name)?)))
        .collect())
}

/// Each reason comes twice: all its samples, and those in which no other warp issued either.
fn metric_name(reason: &str) -> Option<String> {
    let stall = reason.strip_prefix("smsp__pcsamp_warps_issue_")?;
    // Proton's spellings.
    Some(
        stall
            .replace("not_selected", "not_Selected")
            .replace("no_instructions", "no_instruction"),
    )
}

impl Sampler {
    pub fn enable(context: usize) -> Result<Self> {
        let api = api()?;
        call(
            api,
            "cuptiPCSamplingEnable",
            api.cuptiPCSamplingEnable,
            context,
            (),
        )?;
        let metrics = stall_reasons(api, context).inspect_err(|_| disable(api, context))?;
        let mut reasons = vec![[0; 2]; PCS_PER_READ * metrics.len()];
        let pc = |reasons: &mut [[u32; 2]]| Pc {
            size: size_of::<Pc>(),
            cubin_crc: 0,
            offset: 0,
            function_index: 0,
            function: ptr::null(),
            reason_count: 0,
            reasons: reasons.as_mut_ptr(),
            correlation: 0,
        };
        let mut pcs: Vec<_> = reasons.chunks_mut(metrics.len().max(1)).map(pc).collect();
        // SAFETY: every field is an integer or a raw pointer.
        let empty = unsafe { std::mem::zeroed() };
        let data = Box::into_raw(Box::new(Data {
            size: size_of::<Data>(),
            capacity: pcs.len(),
            pcs: pcs.as_mut_ptr(),
            ..empty
        }));
        let sampler = Self {
            api,
            context,
            metrics,
            data,
            _pcs: pcs,
            _reasons: reasons,
        };
        let indices: Vec<u32> = sampler.metrics.keys().copied().collect();
        let setting = |kind, first, second| Setting {
            kind,
            status: 0,
            data: [first, second, 0],
        };
        let (period, stall_reasons, collection_mode, start_stop, buffer, continuous) =
            (1, 2, 5, 6, 8, 1);
        let mut settings = [
            setting(period, PERIOD_EXPONENT, 0),
            setting(stall_reasons, indices.len() as u64, indices.as_ptr() as u64),
            setting(collection_mode, continuous, 0),
            setting(start_stop, 1, 0),
            setting(buffer, data as u64, 0),
        ];
        let rest = [settings.len(), settings.as_mut_ptr() as usize];
        call(
            api,
            "cuptiPCSamplingSetConfigurationAttribute",
            api.cuptiPCSamplingSetConfigurationAttribute,
            context,
            rest,
        )?;
        Ok(sampler)
    }

    pub fn start(&mut self) -> Result<()> {
        call(
            self.api,
            "cuptiPCSamplingStart",
            self.api.cuptiPCSamplingStart,
            self.context,
            (),
        )
    }

    /// Waits for the kernels launched since `start`, and returns their samples.
    pub fn stop(&mut self) -> Result<Samples> {
        call(
            self.api,
            "cuptiPCSamplingStop",
            self.api.cuptiPCSamplingStop,
            self.context,
            (),
        )?;
        let mut samples = Samples::default();
        // Stopping fills the buffer once; the rest must be asked for.
        self.drain(&mut samples);
        loop {
            call(
                self.api,
                "cuptiPCSamplingGetData",
                self.api.cuptiPCSamplingGetData,
                self.context,
                self.data,
            )?;
            if self.drain(&mut samples) == 0 {
                return Ok(samples);
            }
        }
    }

    fn drain(&mut self, samples: &mut Samples) -> usize {
        // SAFETY: CUPTI filled `pc_count` entries, each with `reason_count` reasons and a name.
        unsafe {
            let count = std::mem::take(&mut (*self.data).pc_count);
            samples.dropped += std::mem::take(&mut (*self.data).dropped_samples);
            for pc in std::slice::from_raw_parts((*self.data).pcs, count) {
                let kernel = samples.by_kernel.entry(c_text(pc.function)).or_default();
                for &[index, count] in std::slice::from_raw_parts(pc.reasons, pc.reason_count) {
                    let Some(metric) = self.metrics.get(&index) else {
                        continue;
                    };
                    let mut add = |metric: &str| {
                        *kernel.entry(metric.into()).or_default() += u64::from(count)
                    };
                    if metric.ends_with("_not_issued") {
                        add("num_stalled_samples");
                    } else {
                        add("num_samples");
                        add(metric);
                    }
                }
            }
            count
        }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        disable(self.api, self.context);
        // SAFETY: boxed in `enable`, and CUPTI no longer writes to it.
        drop(unsafe { Box::from_raw(self.data) });
    }
}
