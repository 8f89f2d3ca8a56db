//! Our CUDA kernels, each a `.cu` file and the Rust that launches it.

mod mma;
pub(super) mod params;
mod simt;
mod skinny;
mod wgmma;

use crate::Device;

/// The first numbers in the name of the configuration that the caller asked for.
fn config_numbers<const COUNT: usize>(device: &Device) -> Option<[usize; COUNT]> {
    let mut numbers = device.config()?.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
    let mut found = [0; COUNT];
    found.iter_mut().try_for_each(|slot| numbers.next().map(|number| *slot = number))?;
    Some(found)
}
