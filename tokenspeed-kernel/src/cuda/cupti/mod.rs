//! The device's own record of when each kernel, copy and memset ran.
//!
//! CUPTI allows one client per process, so the profiler and the bench's timer share this one.

mod api;
mod client;
pub(crate) mod pc_sampling;
mod records;

use std::sync::{Arc, Mutex};

pub(super) use api::LIBRARY;
pub(crate) use client::{ApiCall, ApiKind, GraphEvent, Listener, Subscription, detach};
pub use records::{Activity, ActivityKind};

use crate::{Error, Result, sync::lock};

/// An error that says what to install, if CUPTI cannot be loaded.
pub fn check_installed() -> Result<()> {
    api::api().map(drop)
}

/// Collects all device activity of the process while it lives.
pub struct ActivityLog {
    subscription: Subscription,
    collected: Arc<Collected>,
}

#[derive(Default)]
struct Collected(Mutex<(Vec<Activity>, u64)>);

impl Listener for Collected {
    fn activities(&self, activities: &[Activity], dropped: u64) {
        let mut collected = lock(&self.0);
        for activity in activities {
            match activity.has_times() {
                true => collected.0.push(activity.clone()),
                false => collected.1 += 1,
            }
        }
        collected.1 += dropped;
    }
}

impl ActivityLog {
    /// Starts collecting. An error if CUPTI is missing, or another tool holds it.
    pub fn start() -> Result<Self> {
        let collected = Arc::<Collected>::default();
        Ok(Self {
            subscription: Subscription::new(collected.clone())?,
            collected,
        })
    }

    /// What ran since the last call, by start time. Wait for the device first.
    /// An error if any record was lost.
    pub fn take(&self) -> Result<Vec<Activity>> {
        self.subscription.flush(true)?;
        let (mut activities, dropped) = std::mem::take(&mut *lock(&self.collected.0));
        if dropped > 0 {
            return Err(Error::Unavailable(format!("CUPTI lost {dropped} records")));
        }
        activities.sort_by_key(|activity| activity.start_ns);
        Ok(activities)
    }
}
