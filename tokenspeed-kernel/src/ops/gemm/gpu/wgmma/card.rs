//! What the launcher knows of a device, and the plans that it has chosen for it.

use std::sync::Arc;

use super::{
    choices::Choices,
    model::{self, Rates},
    plan::{Capacity, Plan},
    tiling::{MAX_SPLITS, Product},
};
use crate::{
    Device, Error, Result,
    cuda::{Launch, Module, embed_ptx},
    launch::WARP_SIZE,
};

static MODULE: Module = embed_ptx!("wgmma_occupancy", sm_90);

pub struct Card {
    pub capacity: Capacity,
    pub rates: Rates,
    plans: Choices<Product, Option<Plan>>,
}

impl Card {
    pub fn of(device: &Device) -> Result<Arc<Self>> {
        device.attachment(|| {
            Ok(Self {
                capacity: capacity(device)?,
                rates: Rates::of(device.info()),
                plans: Choices::default(),
            })
        })
    }

    /// The plan that the model finishes first.
    pub fn choose(&self, product: Product) -> Result<Plan> {
        let fastest = || model::fastest_plan(product, &self.capacity, &self.rates);
        let plan = self.plans.get_or_make(product, fastest);
        plan.ok_or_else(|| Error::unsupported("the product has too many tiles"))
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
