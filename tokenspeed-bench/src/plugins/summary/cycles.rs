//! Where the time inside a megakernel went.

use crate::{
    Result,
    files::{
        self,
        cycles::{Cycles, KernelUsage},
    },
    table::{Format, Table, figure},
    terminal,
};

const STRAGGLERS: usize = 5;

fn share(part: f64, whole: f64) -> String {
    format!("{:.1}%", 100.0 * part / whole.max(f64::MIN_POSITIVE))
}

/// Shares are of the time of all workers together.
pub fn task_table(usage: &KernelUsage<'_>) -> Table {
    let mut table = Table::new(&[
        "Task type",
        "Tasks",
        "Total (us)",
        "Median (us)",
        "Longest (us)",
        "Share",
        "Waited for",
    ]);
    let (mut types, whole) = (
        Vec::from_iter(&usage.task_types),
        usage.total_us * usage.workers.len() as f64,
    );
    types.sort_by(|a, b| b.1.total_us.total_cmp(&a.1.total_us));
    for (name, task) in types {
        let times =
            [task.total_us, task.median_us, task.longest_us].map(|time| figure(Some(time), 2));
        let shares = [task.total_us, task.waited_us].map(|time| share(time, whole));
        table.push(
            [name.to_string(), task.count.to_string()]
                .into_iter()
                .chain(times)
                .chain(shares),
        );
    }
    table
}

/// The busiest first.
fn worker_table(usage: &KernelUsage<'_>, top: usize) -> Table {
    let (mut table, mut workers) = (
        Table::new(&["Worker", "Tasks", "Busy", "Waiting", "Idle"]),
        Vec::from_iter(&usage.workers),
    );
    workers.sort_by(|a, b| b.1.busy_us.total_cmp(&a.1.busy_us));
    for (number, worker) in workers.into_iter().take(top) {
        let idle_us = (usage.total_us - worker.busy_us - worker.waiting_us).max(0.0);
        let shares =
            [worker.busy_us, worker.waiting_us, idle_us].map(|time| share(time, usage.total_us));
        table.push(
            [number.to_string(), worker.tasks.to_string()]
                .into_iter()
                .chain(shares),
        );
    }
    table
}

fn straggler_table(usage: &KernelUsage<'_>) -> Table {
    let mut table = Table::new(&[
        "Worker",
        "Phases finished last",
        "Behind the median worker (us)",
    ]);
    let mut late = Vec::from_iter(
        usage
            .workers
            .iter()
            .filter(|(_, worker)| worker.phases_finished_last > 0),
    );
    late.sort_by(|a, b| b.1.lag_us.total_cmp(&a.1.lag_us));
    for (number, worker) in late.into_iter().take(STRAGGLERS) {
        table.push([
            number.to_string(),
            worker.phases_finished_last.to_string(),
            figure(Some(worker.lag_us), 2),
        ]);
    }
    table
}

pub fn print(cycles: &Cycles, top: usize, format: Format) -> Result<()> {
    cycles
        .header
        .warnings
        .iter()
        .for_each(|warning| terminal::remark("warning", warning));
    let kernels = cycles.by_kernel();
    let section = |(kernel, usage): (&&str, &KernelUsage<'_>)| {
        let (
            KernelUsage {
                launches,
                total_us,
                workers,
                ..
            },
            name,
        ) = (usage, terminal::plain(kernel));
        let name = if format == Format::Markdown {
            crate::table::escape_markdown(kernel)
        } else {
            name
        };
        let [tasks, busiest, late] = [
            task_table(usage),
            worker_table(usage, top),
            straggler_table(usage),
        ]
        .map(|table| table.for_people(format));
        let (shown, count) = (top.min(workers.len()), workers.len());
        format!(
            "{name}: {total_us:.2} us in {launches} launch(es)\n\n{tasks}\nThe busiest {shown} of {count} workers\n\n{busiest}\nStragglers\n\n{late}"
        )
    };
    match format {
        Format::Json => files::print_json(&kernels),
        Format::Csv => {
            let mut table = Table::new(&[
                "Kernel",
                "Task type",
                "Tasks",
                "Total (us)",
                "Median (us)",
                "Longest (us)",
                "Waited for (us)",
            ]);
            for (kernel, (name, task)) in kernels
                .iter()
                .flat_map(|(kernel, usage)| usage.task_types.iter().map(move |task| (kernel, task)))
            {
                let times = [
                    task.total_us,
                    task.median_us,
                    task.longest_us,
                    task.waited_us,
                ]
                .map(|time| figure(Some(time), 3));
                table.push(
                    [kernel.to_string(), name.to_string(), task.count.to_string()]
                        .into_iter()
                        .chain(times),
                );
            }
            terminal::print_exactly(&table.csv())
        }
        _ if kernels.is_empty() => terminal::print("The cycle trace holds no records."),
        _ => terminal::print_exactly(&Vec::from_iter(kernels.iter().map(section)).join("\n")),
    }
}
