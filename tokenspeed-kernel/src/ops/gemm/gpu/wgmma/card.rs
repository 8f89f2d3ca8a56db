//! What the launcher knows of a device, and the plans that it has chosen for it.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{
    model::{self, Rates},
    plan::{Capacity, Plan},
    tiling::{MAX_SPLITS, Product},
};
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    launch::WARP_SIZE,
    sync::lock,
};

static MODULE: Module = embed_ptx!("wgmma_occupancy", sm_90);

/// A device forgets its plans when it has this many.
const MAX_PLANS: usize = 4096;

pub struct Card {
    pub capacity: Capacity,
    rates: Rates,
    /// A choice takes longer than a launch.
    plans: Mutex<FxHashMap<Product, Plan>>,
}

impl Card {
    pub fn of(device: &Device) -> Result<Arc<Self>> {
        device.attachment(|| {
            Ok(Self {
                capacity: capacity(device)?,
                rates: Rates::of(device.info()),
                plans: Mutex::default(),
            })
        })
    }

    /// The plan that the model finishes first.
    pub fn choose(&self, product: Product) -> Result<Plan> {
        let mut plans = lock(&self.plans);
        if let Some(plan) = plans.get(&product) {
            return Ok(*plan);
        }
        let plan = model::fastest_plan(product, &self.capacity, &self.rates)
            .ok_or_else(|| Error::unsupported("the product has too many tiles"))?;
        if plans.len() == MAX_PLANS {
            plans.clear();
        }
        plans.insert(product, plan);
        Ok(plan)
    }
}

fn capacity(device: &Device) -> Result<Capacity> {
    let info = device.info();
    let stream = device.stream()?;
    let function = MODULE.function(stream, "whole_multiprocessor")?;
    let mut resident_clusters = [info.processors; MAX_SPLITS];
    for blocks in 2..=MAX_SPLITS {
        let cluster = Launch::new(blocks, WARP_SIZE as u32)
            .shared_bytes(info.shared_bytes as u32)
            .cluster(blocks as u32);
        resident_clusters[blocks - 1] = function.resident_clusters(stream, cluster)?;
    }
    Ok(Capacity {
        shared_bytes: info.shared_bytes,
        resident_clusters,
    })
}
