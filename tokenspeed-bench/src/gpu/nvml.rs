//! The driver's version, and a card's clocks and throttling, from NVML.
//!
//! Virtual GPUs, MIG and WSL each refuse some queries, so no answer depends on another.

use std::{
    collections::BTreeSet,
    ffi::{CStr, c_char},
};

use tokenspeed_kernel::{
    Device,
    cuda::{Library, cudarc::driver::sys},
};

use crate::Clocks;

const SUCCESS: i32 = 0;
const CLOCK_SM: u32 = 1;
const CLOCK_MEMORY: u32 = 2;

/// The bits of `nvmlClocksThrottleReasons` that slow a busy card.
const REASONS: [(u64, &str); 6] = [
    (0x4, "power cap"),
    (0x8, "hardware slowdown"),
    (0x10, "sync boost"),
    (0x20, "software thermal slowdown"),
    (0x40, "hardware thermal slowdown"),
    (0x80, "power brake"),
];

type Card = usize;

pub struct Nvml {
    pub driver: Option<String>,
    card: Option<Card>,
    get_clock: Option<unsafe extern "C" fn(Card, u32, *mut u32) -> i32>,
    get_reasons: Option<unsafe extern "C" fn(Card, *mut u64) -> i32>,
}

impl Nvml {
    /// `None` for the CPU, and where NVML is missing.
    pub fn open(device: &Device) -> Option<Self> {
        let cuda_device = device.stream().ok()?.context().cu_device();
        let library = Library::open("libnvidia-ml.so.1".as_ref()).ok()?;
        // SAFETY: the signatures are those of nvml.h.
        unsafe {
            let init: unsafe extern "C" fn() -> i32 = library.function("nvmlInit_v2").ok()?;
            if init() != SUCCESS {
                return None;
            }
            let get_reasons = library
                .function("nvmlDeviceGetCurrentClocksEventReasons")
                .or_else(|_| library.function("nvmlDeviceGetCurrentClocksThrottleReasons"));
            Some(Self {
                driver: driver_version(&library),
                card: find_card(&library, cuda_device),
                get_clock: library.function("nvmlDeviceGetClockInfo").ok(),
                get_reasons: get_reasons.ok(),
            })
        }
    }

    /// `None` if every query fails.
    pub fn clocks(&self) -> Option<Clocks> {
        let sm_mhz = self.clock_mhz(CLOCK_SM);
        let memory_mhz = self.clock_mhz(CLOCK_MEMORY);
        let throttling = self.throttling();
        if sm_mhz.is_none() && memory_mhz.is_none() && throttling.is_none() {
            return None;
        }
        Some(Clocks {
            lowest_sm_mhz: sm_mhz.unwrap_or(Clocks::UNKNOWN_MHZ),
            highest_sm_mhz: sm_mhz.unwrap_or(Clocks::UNKNOWN_MHZ),
            memory_mhz: memory_mhz.unwrap_or(Clocks::UNKNOWN_MHZ),
            throttling: throttling.unwrap_or_default(),
        })
    }

    fn clock_mhz(&self, clock: u32) -> Option<u32> {
        let mut mhz = 0;
        // SAFETY: the handle is NVML's own, and the pointer is to a live integer.
        let status = unsafe { self.get_clock?(self.card?, clock, &mut mhz) };
        (status == SUCCESS).then_some(mhz)
    }

    fn throttling(&self) -> Option<BTreeSet<String>> {
        let mut bits = 0;
        // SAFETY: the handle is NVML's own, and the pointer is to a live integer.
        let status = unsafe { self.get_reasons?(self.card?, &mut bits) };
        let reasons = REASONS.iter().filter(|(bit, _)| bits & bit != 0);
        (status == SUCCESS).then(|| reasons.map(|&(_, name)| name.into()).collect())
    }
}

fn driver_version(library: &Library) -> Option<String> {
    let mut version = [0; 96];
    // SAFETY: the signature is that of nvml.h, and the buffer's last byte stays zero.
    unsafe {
        let get: unsafe extern "C" fn(*mut c_char, u32) -> i32 =
            library.function("nvmlSystemGetDriverVersion").ok()?;
        let status = get(version.as_mut_ptr(), version.len() as u32 - 1);
        (status == SUCCESS).then(|| CStr::from_ptr(version.as_ptr()).to_string_lossy().into())
    }
}

/// CUDA and NVML number cards differently, but agree on the bus address.
fn find_card(library: &Library, cuda_device: sys::CUdevice) -> Option<Card> {
    let mut bus_id = [0; 32];
    let mut card = 0;
    // SAFETY: the signature is that of nvml.h, and the buffer's last byte stays zero.
    unsafe {
        let find: unsafe extern "C" fn(*const c_char, *mut Card) -> i32 =
            library.function("nvmlDeviceGetHandleByPciBusId_v2").ok()?;
        sys::cuDeviceGetPCIBusId(bus_id.as_mut_ptr(), bus_id.len() as i32 - 1, cuda_device)
            .result()
            .ok()?;
        (find(bus_id.as_ptr(), &mut card) == SUCCESS).then_some(card)
    }
}
