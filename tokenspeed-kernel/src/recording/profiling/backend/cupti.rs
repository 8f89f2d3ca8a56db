//! Device time from CUPTI, put under the scope that launched or captured the work.

use std::{
    cell::Cell,
    collections::{VecDeque, hash_map::Entry},
    sync::{Arc, Mutex},
};

use cudarc::driver::sys;
use rustc_hash::{FxHashMap, FxHashSet};

use super::launches::{ClockOffset, Launches};
use crate::{
    Backend, Result,
    cuda::{
        check,
        cupti::{
            Activity, ApiCall, ApiKind, GraphEvent, Listener, Subscription, detach,
            pc_sampling::{self, Sampler, Samples},
        },
    },
    recording::{
        core::warning::warn,
        profiling::{
            device_work::{GraphOrigin, Work},
            recording::Recording,
            threads,
            tracer::Tracer,
        },
    },
    sync::lock,
};

/// Records of a destroyed graph may still be on their way, so its nodes are kept for this many more.
const RETIRED_NODES: usize = 1 << 16;

thread_local! {
    /// The outermost call that this thread is in, and how deep: the runtime calls the driver.
    static IN_CALL: Cell<(u64, u32)> = const { Cell::new((0, 0)) };
    static IS_SAMPLING: Cell<bool> = const { Cell::new(false) };
}

pub struct Cupti {
    attribution: Arc<Attribution>,
    subscription: Mutex<Option<Subscription>>,
}

struct Attribution {
    recording: Arc<Recording>,
    launches: Launches,
    state: Mutex<State>,
    offset: Mutex<ClockOffset>,
    graphs: Mutex<Graphs>,
    sampling: Option<Mutex<Sampling>>,
    before_launch: Option<fn()>,
}

#[derive(Default)]
struct State {
    contexts: FxHashSet<usize>,
    /// Streams in capture mode. Waiting for the device would break their capture.
    captures: usize,
}

#[derive(Default)]
struct Graphs {
    origins: FxHashMap<u64, GraphOrigin>,
    retired: VecDeque<u64>,
}

#[derive(Default)]
struct Sampling {
    samplers: FxHashMap<usize, Sampler>,
    is_busy: bool,
    is_over: bool,
    launches: u64,
    launches_without_samples: u64,
    dropped_samples: u64,
}

impl Sampling {
    fn warn_of_losses(&self) {
        if self.launches_without_samples > 0 {
            warn(format_args!(
                "PC sampling has no samples of {} of {} launches: they were too short, or CUPTI does not know their \
                 kernels, which were first used between two profiles",
                self.launches_without_samples, self.launches
            ));
        }
        if self.dropped_samples > 0 {
            warn(format_args!(
                "the GPU dropped {} PC samples",
                self.dropped_samples
            ));
        }
    }
}

impl Cupti {
    /// `before_launch` may open scopes, which then get the work.
    pub fn start(
        recording: Arc<Recording>,
        samples: bool,
        before_launch: Option<fn()>,
    ) -> Result<Self> {
        if samples {
            pc_sampling::check_version()?;
        }
        let attribution = Arc::new(Attribution {
            recording,
            launches: Launches::default(),
            state: Mutex::default(),
            offset: Mutex::default(),
            graphs: Mutex::default(),
            sampling: samples.then(Mutex::default),
            before_launch,
        });
        Ok(Self {
            subscription: Mutex::new(Some(Subscription::new(attribution.clone())?)),
            attribution,
        })
    }
}

impl Tracer for Cupti {
    fn backend(&self) -> Backend {
        Backend::Cupti
    }

    fn wait_for_devices(&self) -> Result<()> {
        let state = lock(&self.attribution.state);
        let contexts: Vec<_> = state
            .contexts
            .iter()
            .copied()
            .filter(|_| state.captures == 0)
            .collect();
        drop(state);
        // SAFETY: a context leaves the set before it is destroyed, and this thread's is restored.
        contexts.into_iter().try_for_each(|context| unsafe {
            check(
                "cuCtxPushCurrent",
                sys::cuCtxPushCurrent_v2(context as sys::CUcontext),
            )?;
            let waited = check("cuCtxSynchronize", sys::cuCtxSynchronize());
            sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut());
            waited
        })
    }

    fn flush(&self) -> Result<()> {
        let subscription = lock(&self.subscription);
        subscription.as_ref().map_or(Ok(()), |own| own.flush(false))
    }

    fn stop(&self) -> Result<()> {
        if let Some(sampling) = &self.attribution.sampling {
            let mut sampling = lock(sampling);
            sampling.is_over = true;
            sampling.samplers.clear();
            sampling.warn_of_losses();
        }
        let subscription = lock(&self.subscription).take();
        subscription.map_or(Ok(()), |own| own.flush(true))
    }

    fn detach(&self) -> Result<()> {
        detach()
    }
}

impl Attribution {
    /// One launch is sampled at a time; one that another thread makes meanwhile is only timed.
    fn sample(&self, sampling: &mut Sampling, call: &ApiCall) -> Result<()> {
        if call.is_entry
            && !sampling.is_busy
            && !sampling.is_over
            && lock(&self.state).captures == 0
        {
            match sampling.samplers.entry(call.context) {
                Entry::Occupied(known) => known.into_mut().start()?,
                Entry::Vacant(new) => new.insert(Sampler::enable(call.context)?).start()?,
            }
            sampling.is_busy = true;
            IS_SAMPLING.set(true);
        } else if !call.is_entry
            && IS_SAMPLING.take()
            && let Some(sampler) = sampling.samplers.get_mut(&call.context)
        {
            sampling.is_busy = false;
            let (node, mut device) = (threads::launch(&self.recording).node, 0);
            // SAFETY: the launch's context is current, and the pointer is to a live integer.
            unsafe { sys::cuCtxGetDevice(&mut device) };
            let Samples { by_kernel, dropped } = sampler.stop()?;
            sampling.launches += 1;
            sampling.launches_without_samples += u64::from(by_kernel.is_empty());
            sampling.dropped_samples += dropped;
            for (kernel, samples) in by_kernel {
                self.recording
                    .add_samples(node, &kernel, device as u32, samples);
            }
        }
        Ok(())
    }
}

impl Listener for Attribution {
    fn activities(&self, activities: &[Activity], dropped: u64) {
        let offset =
            lock(&self.offset).update(|| self.recording.clock.now_ns(), Subscription::now_ns);
        let launches = self
            .launches
            .answer(activities.iter().map(|activity| activity.correlation));
        let graphs = lock(&self.graphs);
        let work = activities
            .iter()
            .zip(launches)
            .map(|(activity, launch)| Work {
                activity,
                launch,
                origin: graphs.origins.get(&activity.graph_node),
            });
        self.recording.add_work(work, offset);
        self.recording.add_dropped(dropped);
    }

    fn follows_calls(&self) -> bool {
        true
    }

    fn api_call(&self, call: &ApiCall) {
        let (outermost, depth) = IN_CALL.get();
        let depth_after = if call.is_entry {
            depth + 1
        } else {
            depth.saturating_sub(1)
        };
        IN_CALL.set((
            if depth == 0 {
                call.correlation
            } else {
                outermost
            },
            depth_after,
        ));
        let is_outermost = depth.min(depth_after) == 0;
        match call.kind {
            ApiKind::BeginCapture if call.is_entry && is_outermost => {
                lock(&self.state).captures += 1
            }
            ApiKind::EndCapture if !call.is_entry && is_outermost => {
                let mut state = lock(&self.state);
                state.captures = state.captures.saturating_sub(1);
            }
            ApiKind::KernelLaunch | ApiKind::OtherWork if call.is_entry => {
                if let Some(before_launch) = self.before_launch {
                    before_launch();
                }
                self.launches
                    .insert(call.correlation, threads::launch(&self.recording));
                lock(&self.state)
                    .contexts
                    .extend(Some(call.context).filter(|&context| context != 0));
            }
            _ => {}
        }
        if let Some(sampling) = self
            .sampling
            .as_ref()
            .filter(|_| call.kind == ApiKind::KernelLaunch && is_outermost && call.context != 0)
        {
            let mut sampling = lock(sampling);
            if let Err(error) = self.sample(&mut sampling, call) {
                sampling.is_over = true;
                warn(format_args!(
                    "PC sampling has stopped, and kernels are only timed: {error}"
                ));
            }
        }
    }

    fn graph_event(&self, event: GraphEvent) {
        match event {
            // Nodes are also created outside any launch, when a graph is built or instantiated.
            GraphEvent::Created(node) => {
                if let (correlation, 1..) = IN_CALL.get() {
                    self.launches.forget(correlation);
                    let origin = threads::graph_origin(&self.recording);
                    lock(&self.graphs).origins.insert(node, origin);
                }
            }
            GraphEvent::Cloned { node, original } => {
                let origins = &mut lock(&self.graphs).origins;
                origins.extend(origins.get(&original).cloned().map(|origin| (node, origin)));
            }
            GraphEvent::Destroyed(node) => {
                let Graphs { origins, retired } = &mut *lock(&self.graphs);
                retired.push_back(node);
                retired
                    .drain(..retired.len().saturating_sub(RETIRED_NODES))
                    .for_each(|old| drop(origins.remove(&old)));
            }
        }
    }

    fn context_ending(&self, context: usize) {
        lock(&self.state).contexts.remove(&context);
        self.sampling
            .iter()
            .for_each(|sampling| drop(lock(sampling).samplers.remove(&context)));
    }
}
