//! Ordering the kernels of an op for one problem.

use std::{
    cmp::Reverse,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{DeviceInfo, Error, Kernel, OpTable, Problem, Result, registry, sync::lock};

/// Scores a kernel for a problem, from 0 to 19; 10 is neutral. Equal inputs must give equal scores.
pub type Oracle = fn(&Kernel, &Problem, &DeviceInfo) -> u8;

static ORACLES: Mutex<Vec<(String, Oracle)>> = Mutex::new(Vec::new());
/// Counts changes of the oracles and the tuning table, which outdate cached choices.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Sets or removes the oracle of a family, for every thread.
pub fn set_oracle(family: &str, oracle: Option<Oracle>) {
    let mut oracles = lock(&ORACLES);
    oracles.retain(|(known, _)| known != family);
    oracles.extend(oracle.map(|oracle| (family.into(), oracle)));
    outdate_choices();
}

pub(super) fn outdate_choices() {
    GENERATION.fetch_add(1, Ordering::Release);
}

/// Grows whenever a ranking may have changed.
#[inline]
pub(super) fn generation() -> u64 {
    GENERATION.load(Ordering::Acquire) + registry::generation()
}

const NEUTRAL_SCORE: u8 = 10;
const MAX_SCORE: u8 = 19;
/// The tag of a kernel that runs on many cards, but was only measured on those of `HOPPER_ARCH`.
const MEASURED_ON_HOPPER: &str = "measured_on_hopper";
const HOPPER_ARCH: u32 = 90;

/// A kernel that takes the problem, and what ranks it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The kernel.
    pub kernel: &'static Kernel,
    /// Whether the tuning table names it.
    pub is_tuned: bool,
    /// The configuration that the table asks of it.
    pub config: Option<&'static str>,
    /// Its score from the family's oracle.
    pub oracle: u8,
    /// Whether it has the objective's tag.
    pub meets_objective: bool,
    /// Whether it comes after the baselines, as nothing says that it beats them on this card.
    pub is_unmeasured: bool,
}

impl Candidate {
    fn new(kernel: &'static Kernel, device: &DeviceInfo, oracle: u8, tag: Option<&str>) -> Self {
        let meets_objective = tag.is_some_and(|tag| kernel.tags().contains(&tag));
        let is_asked_for = meets_objective || oracle > NEUTRAL_SCORE;
        let is_measured_elsewhere =
            kernel.tags().contains(&MEASURED_ON_HOPPER) && device.arch != HOPPER_ARCH;
        Self {
            kernel,
            is_tuned: false,
            config: None,
            oracle,
            meets_objective,
            is_unmeasured: is_measured_elsewhere && !is_asked_for,
        }
    }

    fn rank(&self) -> [u8; 6] {
        [
            self.is_tuned.into(),
            (!self.is_unmeasured).into(),
            (!self.kernel.tags().contains(&"baseline")).into(),
            self.oracle,
            self.meets_objective.into(),
            self.kernel.priority(),
        ]
    }

    /// Why it comes after `winner`.
    pub fn loses_by(&self, winner: &Self) -> &'static str {
        let reasons = [
            "not the tuning table's choice",
            "never measured on this card",
            "a vendor's baseline",
            "lower oracle score",
            "lacks the objective's tag",
            "lower priority",
        ];
        let first_difference = self
            .rank()
            .into_iter()
            .zip(winner.rank())
            .position(|(own, theirs)| own != theirs);
        first_difference.map_or("a tie, and later by solution and name", |index| {
            reasons[index]
        })
    }
}

/// How a choice comes about.
#[derive(Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The kernels that take the problem, best first. Never empty.
    pub candidates: Vec<Candidate>,
    /// The others, each with the reason.
    pub rejected: Vec<(&'static Kernel, String)>,
    /// The override in force, as it was given.
    pub overridden_by: Option<String>,
}

/// A kernel or solution that was asked for, and how it was asked.
pub(super) struct Override {
    pub name: String,
    pub source: String,
}

pub(super) fn rank(
    op: &OpTable,
    device: &DeviceInfo,
    problem: &Problem,
    tag: Option<&str>,
    forced: Option<Override>,
) -> Result<Explanation> {
    let kernels: Vec<_> = registry()?.kernels_of(op).collect();
    // A name is a kernel's if any has it, and only otherwise a solution's.
    let is_kernel_name = forced
        .as_ref()
        .is_some_and(|forced| kernels.iter().any(|kernel| kernel.name() == forced.name));
    let is_allowed = |kernel: &Kernel| {
        forced.as_ref().is_none_or(|forced| {
            forced.name
                == if is_kernel_name {
                    kernel.name()
                } else {
                    kernel.solution()
                }
        })
    };
    let oracle = lock(&ORACLES)
        .iter()
        .find(|(family, _)| family == op.family())
        .map(|(_, oracle)| *oracle);
    let (mut candidates, mut rejected) = (Vec::new(), Vec::new());
    for &kernel in &kernels {
        match kernel.check(device, problem) {
            Err(reason) => rejected.push((kernel, reason.to_string())),
            Ok(()) if !is_allowed(kernel) => rejected.push((kernel, "overridden".into())),
            Ok(()) => {
                let score = oracle.map_or(NEUTRAL_SCORE, |oracle| oracle(kernel, problem, device));
                candidates.push(Candidate::new(kernel, device, score.min(MAX_SCORE), tag));
            }
        }
    }
    // It is added and not moved, so that the kernel's own choice remains if it refuses the configuration.
    if let Some((kernel, config)) =
        super::tuning::lookup(op, device, problem).filter(|_| forced.is_none())
    {
        let suits = |own: &&Candidate| {
            std::ptr::eq(own.kernel, kernel) && (tag.is_none() || own.meets_objective)
        };
        candidates.extend(candidates.iter().find(suits).map(|own| Candidate {
            is_tuned: true,
            config,
            ..*own
        }));
    }
    candidates.sort_by_key(|candidate| Reverse(candidate.rank()));
    if !candidates.is_empty() {
        return Ok(Explanation {
            candidates,
            rejected,
            overridden_by: forced.map(|forced| forced.source),
        });
    }
    rejected.retain(|(kernel, _)| is_allowed(kernel));
    Err(match forced {
        Some(Override { source, .. }) if rejected.is_empty() => {
            let names: Vec<_> = kernels.iter().map(|kernel| kernel.name()).collect();
            Error::invalid(format!(
                "{source} names no kernel or solution of {}; its kernels are {}",
                op.name(),
                names.join(", ")
            ))
        }
        forced => refusal(
            op,
            device,
            problem,
            forced.map(|forced| forced.source).as_deref(),
            &rejected,
        ),
    })
}

/// An override that cannot run is the caller's mistake, which nothing may pass over.
pub(super) fn refusal(
    op: &OpTable,
    device: &DeviceInfo,
    problem: &Problem,
    forced: Option<&str>,
    rejected: &[(&Kernel, String)],
) -> Error {
    let reasons: String = rejected
        .iter()
        .map(|(kernel, reason)| format!("; {}: {reason}", kernel.name()))
        .collect();
    let call = format!(
        "{} in {} at {} on {}{reasons}",
        op.name(),
        problem.dtype,
        problem.shape,
        device.id
    );
    forced.map_or_else(
        || Error::unsupported(format!("no kernel can run {call}")),
        |source| Error::invalid(format!("{source} cannot run {call}")),
    )
}
