//! A profile's kernels and shapes, by their time.

use serde_json::{Value, json};

use crate::{
    files::profile::{Profile, Usage},
    table::{Format, Table, figure},
    words::share,
};

const FIGURES: [&str; 4] = ["Calls", "Total (ms)", "Mean (us)", "Share"];

/// Each list has the longest first.
pub struct Ranking<'a> {
    kernels: Vec<(&'a str, Usage)>,
    /// By kernel and shape.
    shapes: Vec<(&'a (String, String), Usage)>,
    total_ns: f64,
    /// How many of each are shown.
    top: usize,
}

impl<'a> Ranking<'a> {
    pub fn of(profile: &'a Profile, top: usize) -> Self {
        let shapes = profile.usage.iter().map(|(key, entry)| (key, entry.usage));
        let mut shapes = Vec::from_iter(shapes);
        shapes.sort_by(|(_, a), (_, b)| b.time_ns.total_cmp(&a.time_ns));
        Self {
            kernels: profile.by_kernel(),
            shapes,
            total_ns: profile.total_ns(),
            top,
        }
    }

    pub fn json(&self) -> Value {
        let mut kernels = Vec::new();
        for (kernel, Usage { calls, time_ns, .. }) in self.kernels.iter().take(self.top) {
            kernels.push(json!({"kernel": kernel, "calls": calls, "time_ns": time_ns}));
        }
        let mut shapes = Vec::new();
        for ((kernel, shape), Usage { calls, time_ns, .. }) in self.shapes.iter().take(self.top) {
            shapes.push(
                json!({"kernel": kernel, "shape": shape, "calls": calls, "time_ns": time_ns}),
            );
        }
        json!({"total_ns": self.total_ns, "kernels": kernels, "shapes": shapes})
    }

    pub fn text(&self, format: Format) -> String {
        if self.kernels.is_empty() {
            return "The profile holds no kernel calls.\n".into();
        }
        let top_of = |all: usize| format!("Top {} of {all}", self.top.min(all));
        let total_ms = self.total_ns / 1e6;
        let parts = [
            format!(
                "{} kernels, {total_ms:.3} ms in all\n",
                top_of(self.kernels.len())
            ),
            self.by_kernel().for_people(format),
            format!("{} shapes\n", top_of(self.shapes.len())),
            self.by_shape().for_people(format),
        ];
        parts.join("\n")
    }

    fn by_kernel(&self) -> Table {
        let mut table = Table::new(&[&["Kernel"][..], &FIGURES].concat());
        for &(kernel, usage) in self.kernels.iter().take(self.top) {
            table.push([kernel.into()].into_iter().chain(self.figures(usage)));
        }
        table.with_names(&[0])
    }

    pub fn by_shape(&self) -> Table {
        let mut table = Table::new(&[&["Kernel", "Shape"][..], &FIGURES].concat());
        for &((kernel, shape), usage) in self.shapes.iter().take(self.top) {
            let names = [kernel.clone(), shape.clone()];
            table.push(names.into_iter().chain(self.figures(usage)));
        }
        table.with_names(&[0])
    }

    fn figures(&self, usage: Usage) -> [String; 4] {
        let mean_us = (usage.calls > 0).then(|| usage.time_ns / usage.calls as f64 / 1e3);
        [
            usage.calls.to_string(),
            figure(Some(usage.time_ns / 1e6), 3),
            figure(mean_us, 2),
            share(usage.time_ns, self.total_ns),
        ]
    }
}
