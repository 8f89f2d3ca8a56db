//! Keeping an allocation alive for a pointer that has outlived its borrow.
//!
//! A Python kernel can keep a view of an operand, which no one can take back.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use super::buffer::Buffer;
use crate::sync::lock;

/// By address. With unified addressing, no address is both the host's and a GPU's.
static PINS: Mutex<BTreeMap<u64, Weak<MemoryPin>>> = Mutex::new(BTreeMap::new());
/// Spares all other programs the lock.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// While it lives, the memory of the tensor that holds its address is not freed.
#[derive(Debug, Default)]
pub struct MemoryPin {
    /// The allocation, once its tensor is gone.
    orphan: OnceLock<Arc<Buffer>>,
}

impl MemoryPin {
    /// Call it while the tensor is still borrowed.
    pub fn at(address: u64) -> Arc<Self> {
        IS_IN_USE.store(true, Ordering::Release);
        let mut pins = lock(&PINS);
        if let Some(known) = pins.get(&address).and_then(Weak::upgrade) {
            return known;
        }
        let pin = Arc::default();
        pins.insert(address, Arc::downgrade(&pin));
        pin
    }

    pub(super) fn adopt(&self, buffer: &Arc<Buffer>) {
        self.orphan.get_or_init(|| buffer.clone());
    }
}

/// The live pins in an allocation that is about to be freed. They are not found again.
pub(super) fn take_within(addresses: Range<u64>) -> Vec<Arc<MemoryPin>> {
    if !IS_IN_USE.load(Ordering::Acquire) {
        return Vec::new();
    }
    let mut pins = lock(&PINS);
    let within = pins.extract_if(addresses, |_, _| true);
    within.filter_map(|(_, pin)| pin.upgrade()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Device, Tensor};

    #[test]
    fn memory_lasts_until_its_last_pin_is_gone() {
        let tensor = Tensor::guarded(&Device::cpu(), DType::U8, &[64], 1024).unwrap();
        let address = tensor.strided_host_address().unwrap();
        let [first, second] = [address, address + 8].map(MemoryPin::at);
        drop(tensor);

        let allocation = Arc::downgrade(first.orphan.get().unwrap());
        drop(first);
        assert_eq!(allocation.upgrade().unwrap().address() + 1024, address);
        drop(second);
        assert!(allocation.upgrade().is_none());
    }
}
