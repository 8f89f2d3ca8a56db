//! One sample by each timer.

use std::time::Instant;

use tokenspeed_kernel::{Device, Graph, Operands, cuda::cupti::ActivityLog, scope};

use super::{Cache, Timer, cache::Evictor};
use crate::{
    Error, Result, Workbench,
    gpu::{self, Ballast, Gate},
};

/// A busy host can miss the gate once. A kernel that synchronises misses it every time.
const GATE_TRIES: usize = 3;
/// With a warm cache a graph holds this many calls, which spreads the cost of its launch.
const WARM_CALLS_PER_GRAPH: u32 = 16;

type Call<'a> = &'a dyn Fn(&mut Operands) -> tokenspeed_kernel::Result<()>;

/// How one case is timed, which may differ from what was asked for.
pub struct Method {
    pub timer: Timer,
    pub notes: Vec<String>,
    is_gated: bool,
    /// The samples in a row at which the gate gave up.
    gate_misses: usize,
    graph: Option<(Graph, u32)>,
}

impl Method {
    /// Whether one sample is several calls on the same values.
    pub fn repeats_calls(&self) -> bool {
        self.graph.as_ref().is_some_and(|(_, calls)| *calls > 1)
    }

    pub fn note(&mut self, note: &str) {
        if !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.into());
        }
    }
}

/// What a process needs to time calls on one device.
pub struct Stopwatch {
    device: Device,
    timer: Timer,
    fallback: Option<String>,
    evictor: Option<Evictor>,
    log: Option<ActivityLog>,
    gate: Option<Gate>,
}

impl Stopwatch {
    pub fn new(device: &Device, asked: Timer, cache: Cache) -> Result<Self> {
        let _scope = scope("bench.timer");
        let (timer, log, fallback) = match asked {
            _ if !device.id().is_cuda() => (Timer::Wall, None, None),
            Timer::Cupti => (Timer::Cupti, Some(ActivityLog::start()?), None),
            Timer::Auto => match ActivityLog::start() {
                Ok(log) => (Timer::Cupti, Some(log), None),
                Err(error) => (
                    Timer::Events,
                    None,
                    Some(format!(
                        "timed by events, which add a few microseconds: {error}"
                    )),
                ),
            },
            timer => (timer, None, None),
        };
        let gate = device
            .id()
            .is_cuda()
            .then(|| Gate::new(device))
            .transpose()?;
        let evictor = (cache == Cache::Cold)
            .then(|| Evictor::new(device))
            .transpose()?;
        Ok(Self {
            device: device.clone(),
            timer,
            fallback,
            evictor,
            log,
            gate,
        })
    }

    /// Call this after the kernel has run once, so that it has loaded its modules.
    pub fn method(&self, workbench: &mut Workbench, call: Call<'_>) -> Result<Method> {
        let mut method = Method {
            timer: self.timer,
            notes: self.fallback.iter().cloned().collect(),
            is_gated: true,
            gate_misses: 0,
            graph: None,
        };
        if self.timer != Timer::Graph {
            return Ok(method);
        }
        workbench.reset()?;
        let calls = if self.evictor.is_some() {
            1
        } else {
            WARM_CALLS_PER_GRAPH
        };
        // SAFETY: a method is used only while its task's workbench lives.
        let graph = unsafe {
            Graph::capture(&self.device, || {
                (0..calls).try_for_each(|_| call(workbench.operands()))
            })
        };
        gpu::wait_for_all(&self.device)?;
        match graph {
            Ok(graph) if workbench.outputs_are_untouched()? => method.graph = Some((graph, calls)),
            Ok(_) => method.note("timed by events: its work on another stream escapes a graph"),
            Err(error) => method.note(&format!(
                "timed by events: it cannot be captured in a graph: {error}"
            )),
        }
        method.timer = if method.graph.is_some() {
            Timer::Graph
        } else {
            Timer::Events
        };
        Ok(method)
    }

    /// The microseconds of one call. `None` if the call was made but its time is of no use.
    pub fn sample(
        &mut self,
        method: &mut Method,
        operands: &mut Operands,
        call: Call<'_>,
    ) -> Result<Option<f64>> {
        let time = self.try_sample(method, operands, call)?;
        method.gate_misses = if time.is_some() {
            0
        } else {
            method.gate_misses + 1
        };
        if method.gate_misses == GATE_TRIES {
            method.is_gated = false;
            method.note("it waits for the device or takes long to launch, so host time between its launches counts");
        }
        Ok(time)
    }

    /// `None` if the gate gave up.
    fn try_sample(
        &mut self,
        method: &mut Method,
        operands: &mut Operands,
        call: Call<'_>,
    ) -> Result<Option<f64>> {
        let device = &self.device;
        // Forgets the device work since the last sample. That is not timed, so losing some is no matter.
        let _ = self.log.as_ref().map(ActivityLog::take);
        if let Some(evictor) = &self.evictor {
            let _scope = scope("bench.timer");
            evictor.evict(device)?;
        }
        let Some(gate) = self.gate.as_mut().filter(|_| method.timer != Timer::Wall) else {
            let start = Instant::now();
            call(operands)?;
            gpu::wait_for_all(device)?;
            return Ok(Some(start.elapsed().as_secs_f64() * 1e6));
        };

        let queue = || {
            Ok(method
                .graph
                .as_ref()
                .map_or_else(|| call(operands), |(graph, _)| graph.replay())?)
        };
        let was_held = gate.run(method.is_gated, queue)?;
        if !gate.covers_all_streams() && method.timer == Timer::Events {
            method.note("with this driver, events miss work on other streams that the kernel does not wait for");
        }
        let time = match &self.log {
            Some(log) => {
                let mut work = log.take()?;
                // Each is left out once, whatever a kernel under test calls itself.
                let eviction = self.evictor.as_ref().map(|_| Ballast::KERNEL);
                let gate = method.is_gated.then_some(Gate::KERNEL);
                for own in [eviction, gate].into_iter().flatten() {
                    if let Some(first) = work.iter().position(|activity| &*activity.name == own) {
                        work.remove(first);
                    }
                }
                let span = work
                    .iter()
                    .map(|activity| activity.end_ns)
                    .max()
                    .zip(work.first())
                    .map(|(end, first)| end - first.start_ns);
                span.ok_or_else(|| Error::failure("it queued no work on the device"))? as f64 / 1e3
            }
            None => {
                gate.elapsed_us()? / f64::from(method.graph.as_ref().map_or(1, |(_, calls)| *calls))
            }
        };
        Ok(was_held.then_some(time))
    }
}
