//! The driver's version, and a card's clocks and throttling, from NVML.

use std::ffi::{CStr, c_char};

use tokenspeed_kernel::{
    Device,
    cuda::{Library, cudarc::driver::sys},
};

use crate::Clocks;

/// The bits of `nvmlClocksThrottleReasons` that slow a busy card.
const REASONS: [(u64, &str); 6] = [
    (0x4, "power cap"),
    (0x8, "hardware slowdown"),
    (0x10, "sync boost"),
    (0x20, "software thermal slowdown"),
    (0x40, "hardware thermal slowdown"),
    (0x80, "power brake"),
];

pub struct Nvml {
    pub driver: String,
    card: usize,
    clock: unsafe extern "C" fn(usize, u32, *mut u32) -> i32,
    reasons: unsafe extern "C" fn(usize, *mut u64) -> i32,
}

impl Nvml {
    /// `None` for the CPU, and where NVML is missing.
    pub fn open(device: &Device) -> Option<Self> {
        let (cuda_device, library) = (
            device.stream().ok()?.context().cu_device(),
            Library::open("libnvidia-ml.so.1".as_ref()).ok()?,
        );
        let (mut bus_id, mut driver, mut card) = ([0; 32], [0; 96], 0);
        // SAFETY: the signatures are those of nvml.h, and each buffer has the length given.
        unsafe {
            let init: unsafe extern "C" fn() -> i32 = library.function("nvmlInit_v2").ok()?;
            let find: unsafe extern "C" fn(*const c_char, *mut usize) -> i32 =
                library.function("nvmlDeviceGetHandleByPciBusId_v2").ok()?;
            let version: unsafe extern "C" fn(*mut c_char, u32) -> i32 =
                library.function("nvmlSystemGetDriverVersion").ok()?;
            // CUDA and NVML number cards differently, but agree on the bus address.
            sys::cuDeviceGetPCIBusId(bus_id.as_mut_ptr(), 31, cuda_device)
                .result()
                .ok()?;
            (init() == 0
                && find(bus_id.as_ptr(), &mut card) == 0
                && version(driver.as_mut_ptr(), 95) == 0)
                .then_some(())?;
            Some(Self {
                driver: CStr::from_ptr(driver.as_ptr()).to_string_lossy().into(),
                card,
                clock: library.function("nvmlDeviceGetClockInfo").ok()?,
                reasons: library
                    .function("nvmlDeviceGetCurrentClocksThrottleReasons")
                    .ok()?,
            })
        }
    }

    pub fn clocks(&self) -> Option<Clocks> {
        let (mut sm_mhz, mut memory_mhz, mut bits) = (0, 0, 0);
        // SAFETY: the handle is NVML's own, and the pointers are to live integers.
        let codes = unsafe {
            [
                (self.clock)(self.card, 1, &mut sm_mhz),
                (self.clock)(self.card, 2, &mut memory_mhz),
                (self.reasons)(self.card, &mut bits),
            ]
        };
        let throttling = REASONS
            .iter()
            .filter(|(bit, _)| bits & bit != 0)
            .map(|(_, name)| name.to_string())
            .collect();
        (codes == [0; 3]).then_some(Clocks {
            lowest_sm_mhz: sm_mhz,
            highest_sm_mhz: sm_mhz,
            memory_mhz,
            throttling,
        })
    }
}
