//! Placing a GPU's timer on the host's clock.

use crate::{
    DType, Device, Result, Tensor,
    cuda::{Launch, Module},
    recording::core::clock::Clock,
};

static READ_TIMER: Module = Module::new(
    ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry tokenspeed_read_timer(.param .u64 to) {
    .reg .u64 address, time; ld.param.u64 address, [to]; mov.u64 time, %globaltimer; st.u64 [address], time; ret; }",
);

/// Unix time less the time that the device's workers stamp, to within half of a launch's round trip.
pub(super) fn offset_ns(device: &Device) -> Result<i64> {
    let Ok(stream) = device.stream() else {
        return Ok(0);
    };
    let (clock, time) = (Clock::get(), Tensor::zeros(device, DType::I32, &[2])?);
    let (function, mut best) = (
        READ_TIMER.function(stream, "tokenspeed_read_timer")?,
        (u64::MAX, 0),
    );
    for _ in 0..8 {
        let before = clock.now_ns();
        // SAFETY: the kernel writes the tensor's 8 bytes.
        unsafe { function.launch(stream, Launch::new(1, 1), &[&time.cuda_address(device)?]) }?;
        device.synchronize()?;
        let (after, mut bytes) = (clock.now_ns(), [0; 8]);
        time.read_bytes(0, &mut bytes)?;
        best = best.min((
            after - before,
            before
                .midpoint(after)
                .wrapping_sub(u64::from_ne_bytes(bytes)) as i64,
        ));
    }
    Ok(best.1)
}
