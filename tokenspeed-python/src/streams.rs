//! Streams that we share with other libraries.

use std::{collections::BTreeMap, ptr, sync::Mutex};

use tokenspeed_kernel::{
    __private::lock,
    Device, Error,
    cuda::{check, cudarc::driver::sys, device_count},
};

/// The one handle that means another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

/// The handle of the device's stream. `None` for the CPU.
pub fn stream_handle(device: &Device) -> Option<usize> {
    Some(device.stream().ok()?.cu_stream() as usize)
}

/// Keeps the device's stream until exit, since PyTorch goes on using a stream that it was lent.
pub fn keep_stream(device: &Device) -> Result<(), Error> {
    struct Cycle(#[expect(dead_code)] Device);
    device.attachment(|| Ok(Cycle(device.clone()))).map(drop)
}

/// The device of another library's stream. It stays until exit, since graphs keep using its
/// scratch memory.
pub fn device_of_stream(ordinal: usize, stream: usize) -> Result<Device, Error> {
    static DEVICES: Mutex<BTreeMap<[usize; 3], Device>> = Mutex::new(BTreeMap::new());
    thread_local!(static THREAD: u8 = const { 0 });

    let thread = match stream {
        PER_THREAD_STREAM => THREAD.with(|own| ptr::from_ref(own) as usize),
        _ => 0,
    };
    let key = [ordinal, stream, thread];
    let mut devices = lock(&DEVICES);
    if let Some(device) = devices.get(&key) {
        return Ok(device.clone());
    }
    // SAFETY: the device is used only for calls that have just been given this handle.
    let device = unsafe { Device::from_raw_stream(ordinal, stream as sys::CUstream) }?;
    devices.insert(key, device.clone());
    Ok(device)
}

/// Puts the thread's context back. A launch on another GPU would change PyTorch's current device.
pub struct CurrentContext(sys::CUcontext);

impl CurrentContext {
    pub fn save() -> Result<Self, Error> {
        // This loads the driver.
        device_count()?;
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a live value.
        check("cuCtxGetCurrent", unsafe {
            sys::cuCtxGetCurrent(&mut context)
        })?;
        Ok(Self(context))
    }
}

impl Drop for CurrentContext {
    fn drop(&mut self) {
        // SAFETY: the context was current a moment ago, or is null.
        unsafe { sys::cuCtxSetCurrent(self.0) };
    }
}
