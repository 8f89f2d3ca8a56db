//! The extra problems by which `tune` learns how far along M a winner holds.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use tokenspeed_kernel::{DeviceId, DeviceInfo, Problem};

use crate::{Result, Task, plugins::plan};

/// Marks a task that gets no entry of its own. It follows the task that it was made for.
#[derive(Serialize, Deserialize)]
pub(in crate::plugins) struct Probe;

/// A task's op, and its problem but for M. Tasks that agree in this are neighbours.
#[derive(PartialEq)]
pub(super) struct Line(String, Problem);

impl Line {
    /// With the task's M, if its op has that size.
    pub(super) fn of(task: &Task) -> Option<(Self, usize)> {
        let m = task.problem.shape.size("M").ok()?;
        let mut problem = task.problem.clone();
        problem.shape.set("M", 0_usize);
        Some((Self(task.op.name(), problem), m))
    }
}

/// Nearly half and nearly double. For most M they are odd, so a kernel that only gets whole tiles
/// right does not pass.
fn probes_of(m: usize) -> [usize; 2] {
    [(m / 2 + 1).min(m - 1), (2 * m - 1).max(m + 1)]
}

/// Follows each task with a probe on either side, unless another task is at most twice as far.
pub(super) fn with_probes(tasks: Vec<Task>, device: &DeviceInfo) -> Result<Vec<Task>> {
    let host = DeviceInfo::query(DeviceId::Cpu)?;
    let given: Vec<_> = tasks.iter().filter_map(Line::of).collect();
    let mut seen = HashSet::new();
    let mut all = Vec::new();
    for task in tasks {
        let op = task.op;
        let problem = task.problem.clone();
        let place = Line::of(&task).filter(|(_, m)| *m > 0 && !task.active_cases().is_empty());
        all.push(task);
        let Some((line, m)) = place else {
            continue;
        };

        let reaches = [m / 2..m, m + 1..2 * m + 1];
        for (probe_m, reach) in probes_of(m).into_iter().zip(reaches) {
            let is_near = |(other, m): &(Line, usize)| *other == line && reach.contains(m);
            if probe_m == 0 || given.iter().any(is_near) {
                continue;
            }
            // An op may have no such M.
            let Ok(probed) = op.problem(problem.dtype, &problem.shape.clone().with("M", probe_m))
            else {
                continue;
            };
            let fits = plan::check_memory(op, &probed, device, &host).is_ok();
            if fits && seen.insert((op.name(), probed.clone())) {
                let mut probe = Task::new(op, probed, &plan::rivals(op, device)?, device, |_| true);
                probe.components.insert(&Probe)?;
                all.push(probe);
            }
        }
    }
    Ok(all)
}
