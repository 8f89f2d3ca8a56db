//! The plans that have been chosen for a device. A choice takes longer than a launch.

use std::{hash::Hash, sync::Mutex};

use rustc_hash::FxHashMap;

use crate::sync::lock;

/// A device forgets its plans when it has this many.
const MAX_PLANS: usize = 4096;

pub struct Choices<Product, Plan>(Mutex<FxHashMap<Product, Plan>>);

impl<Product, Plan> Default for Choices<Product, Plan> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Product: Hash + Eq, Plan: Copy> Choices<Product, Plan> {
    pub fn get_or_make(&self, product: Product, make: impl FnOnce() -> Plan) -> Plan {
        let mut plans = lock(&self.0);
        if plans.len() > MAX_PLANS {
            plans.clear();
        }
        *plans.entry(product).or_insert_with(make)
    }
}
