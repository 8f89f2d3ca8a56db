//! Profiles as two lists that hold all their time: the kernels' work, and the gaps in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    ProblemKey,
    parts::{Part, Parts},
};
use crate::{
    Result,
    files::profile::{Call, Entry, Profile, Scope, Usage},
    plugins::replay::{
        problems::Notes,
        traffic::{NO_CALLS, OUTSIDE_OPS, problem_of_call},
    },
};

/// Stands for the scope of a gap that has none.
pub const NO_SCOPE: &str = "outside all scopes";
/// The shape under which a tree pools those that it has no room for.
const POOLED: &str = "other shapes";

/// The calls of one kernel on one shape.
pub struct Work {
    /// Both as `summary` shows them.
    pub name: String,
    pub shape: String,
    pub usage: Usage,
    /// The kernel's name among results.
    pub kernel: String,
    /// The error is the reason why no result can stand for it.
    pub problem: Result<ProblemKey, String>,
    /// Whether a size is only a maximum.
    pub is_bound: bool,
}

impl Work {
    pub fn summed_ns(&self) -> f64 {
        self.usage.time_ns.round()
    }

    pub fn overlap_ns(&self) -> f64 {
        self.usage.overlap_ns.round().clamp(0.0, self.summed_ns())
    }

    /// Time in which earlier work was still running belongs to that work: a kernel that is launched
    /// early only waits there.
    pub fn time_ns(&self) -> f64 {
        self.summed_ns() - self.overlap_ns()
    }

    pub fn mean_us(&self) -> Option<f64> {
        let calls = self.usage.calls;
        (calls > 0).then(|| self.time_ns() / calls as f64 / 1e3)
    }
}

/// The GPU's idle time before one kernel in one scope, or the host's time in a scope itself.
pub struct Gap {
    /// The user's scopes around it, outermost first.
    pub scopes: Vec<String>,
    /// The kernel that ended it. Empty for the host's time.
    pub before: String,
    /// Of that kernel, or else of the scope.
    pub calls: u64,
    pub parts: Parts,
}

impl Gap {
    pub fn path(&self) -> String {
        self.scopes.join(" / ")
    }
}

pub struct Workload {
    pub work: Vec<Work>,
    pub gaps: Vec<Gap>,
    /// Where the problems may differ from what ran.
    pub assumptions: BTreeSet<&'static str>,
}

impl Workload {
    /// A call that this program could replay, or that `has_results`, takes the time of the kernels
    /// inside it, as its time alone does.
    pub fn of(profiles: &[&Profile], has_results: impl Fn(&ProblemKey) -> bool) -> Result<Self> {
        let ops = tokenspeed_kernel::registry()?.ops();
        let resolve = |call: &Call, notes: &mut Notes| match problem_of_call(call, &ops, notes) {
            Ok(found) => {
                let key = (found.op.name(), found.problem.dtype, found.problem.shape);
                Ok((key, found.is_bound))
            }
            // Results may come from a program that has more ops than this one.
            Err(reason) => match as_recorded(call).filter(&has_results) {
                Some(key) => Ok((key, false)),
                None => Err(reason),
            },
        };

        let mut verdicts = HashMap::new();
        let mut entries = BTreeMap::<_, Entry>::new();
        for profile in profiles {
            let is_whole = |call: &Call| {
                let verdict = verdicts.entry(call.clone());
                *verdict.or_insert_with(|| resolve(call, &mut Notes::default()).is_ok())
            };
            for (key, entry) in profile.outermost(is_whole) {
                let sum = entries.entry(key).or_default();
                sum.usage.add(entry.usage);
                sum.call = entry.call;
            }
        }

        let mut notes = Notes::default();
        let mut work = Vec::new();
        for ((name, shape), Entry { usage, call }) in entries {
            let found = match &call {
                None => Err(OUTSIDE_OPS.to_owned()),
                Some(_) if usage.calls == 0 => Err(NO_CALLS.to_owned()),
                Some(_) if shape == POOLED => Err("the tree has pooled these shapes".to_owned()),
                Some(call) => resolve(call, &mut notes),
            };
            work.push(Work {
                name,
                shape,
                usage,
                kernel: call.map(|call| call.kernel).unwrap_or_default(),
                is_bound: matches!(found, Ok((_, true))),
                problem: found.map(|(key, _)| key),
            });
        }
        Ok(Self {
            work,
            gaps: gaps(profiles),
            assumptions: notes.assumptions,
        })
    }
}

fn as_recorded(call: &Call) -> Option<ProblemKey> {
    let key = (call.op.clone(), call.dtype?, call.shape.clone()?);
    call.refusal.is_none().then_some(key)
}

/// Calls and time, by scopes and kernel.
type GapSums<'a> = BTreeMap<(Vec<&'a str>, &'a str), (u64, Parts)>;

fn gaps(profiles: &[&Profile]) -> Vec<Gap> {
    let mut sums = GapSums::new();
    for profile in profiles {
        for scope in &profile.scopes.children {
            add_gaps(scope, &mut Vec::new(), &mut sums);
        }
    }
    let gaps = sums
        .into_iter()
        .map(|((scopes, before), (calls, parts))| Gap {
            scopes: scopes.into_iter().map(String::from).collect(),
            before: before.into(),
            calls,
            parts,
        });
    gaps.filter(|gap| gap.parts.total() > 0.0).collect()
}

fn add_gaps<'a>(scope: &'a Scope, path: &mut Vec<&'a str>, sums: &mut GapSums<'a>) {
    let depth = path.len();
    let before = if scope.is_kernel { &scope.name } else { "" };
    if !scope.is_kernel {
        path.push(&scope.name);
    }

    let (calls, parts) = sums.entry((path.clone(), before)).or_default();
    *calls = calls.saturating_add(scope.calls);
    let start_up_ns = scope.start_up_ns.round();
    parts[Part::StartUp] += start_up_ns;
    parts[Part::Idle] += scope.idle_ns.round() - start_up_ns;
    parts[Part::OutsideKernels] += scope.outside_ns.round();

    for child in &scope.children {
        add_gaps(child, path, sums);
    }
    path.truncate(depth);
}
