//! What could mislead a reader of the figures.

use super::{
    Account, Part, Row,
    alone::{Alone, Bench},
};
use crate::{
    Cache, Timer,
    files::profile::Profile,
    groups::grouped,
    noise,
    words::{brief, counted, share},
};

/// Kernels that overlap by less than this share of their time only touch, within the clock's error.
const NOTABLE_OVERLAP: f64 = 0.01;

/// These stand with the conclusion.
pub fn warnings(account: &Account, profiles: &[&Profile], bench: &Bench<'_>) -> Vec<String> {
    let mut warnings = wrong_kernels(account, bench);
    warnings.extend(other_hardware(account, bench));
    warnings.extend(hidden_losses(account));
    if bench.device.is_some() && !account.has_results() {
        warnings.push("The results have a usable time for none of the profile's shapes.".into());
    }

    let dropped = profiles.iter().map(|profile| profile.dropped_records);
    let dropped = dropped.fold(0, u64::saturating_add);
    if dropped > 0 {
        warnings.push(format!(
            "The profile lacks {} that its backend dropped, whose time may look idle.",
            counted(dropped, "record")
        ));
    }
    let is_coarse = |alone: &Alone| noise::timer(&alone.result) != Timer::Cupti;
    if account.is_on_gpu && account.replayed().any(|(_, alone)| is_coarse(alone)) {
        warnings.push(
            "Some times alone are not from the timer cupti, so they are a few us longer than a \
             profile's. Short kernels look slower alone than they are."
                .into(),
        );
    }
    warnings
}

fn wrong_kernels(account: &Account, bench: &Bench<'_>) -> Vec<String> {
    let all_work = account.rows.iter().map(|row| &row.work);
    let faults = all_work.filter_map(|work| Some((&work.name, bench.fault(work)?)));
    let warning = |shapes: Vec<(&String, &str)>| {
        let (name, fault) = shapes[0];
        format!(
            "The workload ran {}, which {fault} on {}.",
            brief(name),
            counted(shapes.len() as u64, "shape")
        )
    };
    grouped(faults, |&fault| fault)
        .into_iter()
        .map(warning)
        .collect()
}

fn other_hardware(account: &Account, bench: &Bench<'_>) -> Option<String> {
    let others = Vec::from_iter(bench.other_devices.iter().map(|it| it.name())).join(" and ");
    let Some(device) = bench.device else {
        let own = bench.hardware.name();
        return (!others.is_empty()).then(|| {
            format!("The profile timed {own} and the results are from {others}, so they are not compared.")
        });
    };
    let mut rooflines = account.replayed().filter_map(|(_, it)| it.result.roofline);
    let roofline = rooflines.next();
    if let Some(roofline) = roofline
        && let Some(bus_gb_s) = bench.hardware.unfitting_bus(roofline)
    {
        return Some(format!(
            "The profile is probably from another card: its memory bus carries {bus_gb_s} GB/s, \
             and {} read {:.0} GB/s.",
            device.name(),
            roofline.peak_gb_s
        ));
    }
    (!others.is_empty()).then(|| format!("The results from {others} are not used."))
}

/// Whether work that has no floor could hold a loss that belongs among the largest.
fn hidden_losses(account: &Account) -> Option<String> {
    let unknown_ns = account.parts[Part::NotReplayed] + account.parts[Part::UnknownFloor];
    let least_named_ns = account.largest_losses().last().map_or(0, |it| it.time_ns);
    (account.has_results() && unknown_ns > least_named_ns as f64).then(|| {
        format!(
            "{} ({}) was not replayed or has no known floor, and may hold larger losses.",
            account.unit().time(unknown_ns),
            share(unknown_ns, account.parts.total())
        )
    })
}

/// These stand with the tables.
pub fn notes(account: &Account) -> Vec<String> {
    let mut notes = Vec::new();
    if !account.tells_gaps {
        let note = "The profile does not tell when the GPU was idle, or when kernels overlap. A \
                    trace does.";
        notes.push(note.into());
    }
    if account.overlap_ns() > NOTABLE_OVERLAP * account.kernel_ns() {
        notes.push(
            "Where kernels overlap, the time counts for the one that started first. The later one \
             then looks faster in the workload than alone."
                .into(),
        );
    }

    let mut note = |applies: &dyn Fn(&Row, &Alone) -> bool, what: &str| {
        let rows = account
            .replayed()
            .filter(|(row, alone)| applies(row, alone));
        let count = rows.count() as u64;
        if count > 0 {
            notes.push(format!("On {}, {what}", counted(count, "shape")));
        }
    };
    note(
        &|row, alone| alone.own_us.is_some() && row.work.mean_us() < alone.own_us,
        "the kernel is faster in the workload than alone, as on a warmer cache. Only the time that \
         it took there counts.",
    );
    note(
        &|_, alone| is_warm(alone),
        "the times alone are on a warm cache, so reading memory counts as slower in the workload.",
    );
    note(
        &|_, alone| alone.has_unverified,
        "kernels were timed without a check. None of those counts as the best.",
    );
    note(
        &|row, _| row.work.is_bound,
        "the profile gives only a maximum length, so the times alone are upper bounds.",
    );
    notes
}

fn is_warm(alone: &Alone) -> bool {
    let timing = alone.result.timing.as_ref();
    timing.is_some_and(|timing| timing.cache == Cache::Warm)
}
