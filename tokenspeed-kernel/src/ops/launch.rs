//! What only the launchers of the built-in CUDA kernels share. The rest is in [`crate::launch`].

use crate::{Device, Error, Result, View, recording::ProfilingState};

/// The bytes of fp16 and bf16.
pub const HALF_BYTES: usize = size_of::<u16>();
/// `SWIZZLE_BYTES` of swizzle.cuh: a row of a tile that TMA loads.
pub const SWIZZLE_BYTES: usize = 128;
/// `SWIZZLE_ROWS` of swizzle.cuh: the rows after which its pattern repeats.
pub const SWIZZLE_ROWS: usize = 8;
/// `SWIZZLE_ALIGNMENT` of swizzle.cuh: the most shared memory that aligning a tile skips.
pub const SWIZZLE_ALIGNMENT: usize = 1024;
/// The full and the empty mbarrier of one stage.
pub const STAGE_BARRIER_BYTES: usize = 16;
pub const WARPGROUP_SIZE: usize = 128;

/// The positive numbers in a configuration's name, each after its prefix: `r32w4` has the prefixes `r` and `w`.
pub fn numbers_after<const COUNT: usize>(
    prefixes: [&str; COUNT],
    name: &str,
) -> Result<[usize; COUNT]> {
    let malformed = || {
        let form: String = prefixes.iter().map(|prefix| format!("{prefix}N")).collect();
        Error::invalid(format!(
            "expected {form}, with each N from 1 to {}",
            u16::MAX
        ))
    };
    let mut numbers = [0; COUNT];
    let mut rest = name;
    for (number, prefix) in numbers.iter_mut().zip(prefixes) {
        rest = rest.strip_prefix(prefix).ok_or_else(malformed)?;
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let parsed: std::num::NonZeroU16 = rest[..digits].parse().map_err(|_| malformed())?;
        *number = parsed.get().into();
        rest = &rest[digits..];
    }
    if rest.is_empty() {
        Ok(numbers)
    } else {
        Err(malformed())
    }
}

/// The device for a call's later launches, each of which follows one of our own. They overlap unasked,
/// except in a profile, where a kernel's time would include its wait.
pub fn for_later_launches(device: &Device) -> Device {
    device.with_overlap(device.overlaps() || !ProfilingState::get().active())
}

/// The address of an optional operand.
pub fn address_or_null(device: &Device, operand: Option<&View<'_>>) -> Result<u64> {
    operand.map_or(Ok(0), |operand| operand.cuda_address(device))
}

pub fn check_shared_memory(device: &Device, bytes: usize) -> Result<()> {
    if bytes > device.info().shared_bytes {
        return Err(Error::unsupported(
            "needs more shared memory than the device has",
        ));
    }
    Ok(())
}

/// A `.cu` file under `src/ops`, to check its structs.
#[cfg(test)]
pub fn source(path: &str) -> crate::cuda::Module {
    crate::cuda::Module::from_path(format!("{}/src/ops/{path}", env!("CARGO_MANIFEST_DIR")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_must_have_exactly_its_numbers() {
        assert_eq!(
            numbers_after(["", "x", "k"], "128x64k2").unwrap(),
            [128, 64, 2]
        );
        for name in [
            "r8",
            "r8w",
            "r0w2",
            "w2r8",
            "r8w2s3",
            "r8w99999999999999999999",
        ] {
            let error = numbers_after(["r", "w"], name).unwrap_err();
            assert_eq!(
                error.to_string(),
                "expected rNwN, with each N from 1 to 65535"
            );
        }
    }
}
