//! The things that a run works on.

use serde::{Deserialize, Serialize};
use tokenspeed_kernel::{Device, DeviceInfo, Kernel, OpTable, Operands, Problem};

use super::Components;
use crate::{Error, Result};

/// Whether a case is still in the run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Status {
    /// It has run, or will. A [`Verdict`](crate::Verdict) says whether it is right.
    Active,
    /// It cannot run this problem, for this reason.
    Skipped(String),
    /// It returned an error, panicked, crashed or hung.
    Failed(String),
}

impl Status {
    pub(super) fn failed(reason: &str, circumstance: Option<&str>) -> Self {
        Self::Failed(match circumstance {
            Some(circumstance) => format!("{circumstance}: {reason}"),
            None => reason.into(),
        })
    }
}

/// One kernel on one problem.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Case {
    /// The kernel.
    pub kernel: &'static Kernel,
    /// The configuration asked of it; `None` for its own choice.
    pub config: Option<&'static str>,
    /// Whether it is still in the run.
    pub status: Status,
    /// What systems have found out about it.
    pub components: Components,
}

impl Case {
    /// The kernel's name, and `@config` if one is asked of it.
    pub fn label(&self) -> String {
        self.config.map_or(self.kernel.name().into(), |config| {
            format!("{}@{config}", self.kernel.name())
        })
    }

    /// A function that calls the kernel in this configuration.
    pub fn caller(
        &self,
        device: &Device,
    ) -> impl Fn(&mut Operands) -> tokenspeed_kernel::Result<()> + use<> {
        let (kernel, device) = (self.kernel, device.with_config(self.config));
        move |operands| kernel.run_on(&device, operands)
    }
}

/// One problem and its rival kernels, which share inputs and are timed interleaved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Task {
    /// The op.
    pub op: &'static OpTable,
    /// Its dtype and shape.
    pub problem: Problem,
    /// The rivals.
    pub cases: Vec<Case>,
    /// What systems know about the problem.
    pub components: Components,
}

impl Task {
    /// A case per kernel, and per configuration of those that `sweeps` picks. Those that declare that they
    /// cannot run it on `device` start as skipped.
    pub fn new(
        op: &'static OpTable,
        problem: Problem,
        kernels: &[&'static Kernel],
        device: &DeviceInfo,
        sweeps: impl Fn(&Kernel) -> bool,
    ) -> Self {
        let mut cases = Vec::new();
        for &kernel in kernels {
            let status = kernel.check(device, &problem).map_or_else(
                |reason| Status::Skipped(reason.to_string()),
                |()| Status::Active,
            );
            let configs = kernel
                .configs()
                .iter()
                .filter(|_| sweeps(kernel) && status == Status::Active)
                .copied()
                .map(Some);
            cases.extend([None].into_iter().chain(configs).map(|config| Case {
                kernel,
                config,
                status: status.clone(),
                components: Components::default(),
            }));
        }
        Self {
            op,
            problem,
            cases,
            components: Components::default(),
        }
    }

    /// The indices of the cases that are still in the run.
    pub fn active_cases(&self) -> Vec<usize> {
        (0..self.cases.len())
            .filter(|&index| self.cases[index].status == Status::Active)
            .collect()
    }

    pub(super) fn fail_active_cases(&mut self, reason: &str) {
        self.active_cases()
            .into_iter()
            .for_each(|index| self.cases[index].status = Status::Failed(reason.into()));
    }
}

fn not_registered(name: &str) -> Error {
    Error::failure(format!(
        "the worker process has no {name}. It is this program started again: register kernels \
         before `App::run` on every start, or with `register_at_start!`"
    ))
}

/// A task by the names of its op and kernels, to send to another process.
#[derive(Serialize, Deserialize)]
pub(super) struct Parcel {
    op: String,
    problem: Problem,
    cases: Vec<(String, Option<String>, Status, Components)>,
    components: Components,
}

impl Parcel {
    pub fn pack(task: &Task) -> Self {
        let case = |case: &Case| {
            (
                case.kernel.name().into(),
                case.config.map(Into::into),
                case.status.clone(),
                case.components.clone(),
            )
        };
        Self {
            op: task.op.name(),
            problem: task.problem.clone(),
            cases: task.cases.iter().map(case).collect(),
            components: task.components.clone(),
        }
    }

    pub fn unpack(self) -> Result<Task> {
        let registry = tokenspeed_kernel::registry()?;
        let case = |(name, config, status, components): (String, Option<String>, _, _)| {
            let kernel = registry.kernel(&name).map_err(|_| not_registered(&name))?;
            let config = kernel
                .configs()
                .iter()
                .copied()
                .find(|&known| Some(known) == config.as_deref());
            Ok(Case {
                kernel,
                config,
                status,
                components,
            })
        };
        let (op, cases) = (
            registry
                .op(&self.op)
                .map_err(|_| not_registered(&self.op))?,
            self.cases.into_iter().map(case).collect::<Result<_>>()?,
        );
        Ok(Task {
            op,
            problem: self.problem,
            cases,
            components: self.components,
        })
    }
}
