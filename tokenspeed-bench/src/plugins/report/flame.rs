//! A profile's scopes as a flame graph: each box is as wide as its time, with what it called below it.

use std::fmt::Write;

use super::html::Html;
use crate::{
    files::profile::Scope,
    table::escape_html,
    words::{TimeUnit, brief, counted, share},
};

/// A narrower box would be about a pixel wide. This also bounds the boxes of a row.
const LEAST_SHARE: f64 = 0.001;
/// A narrower box has no room for a label.
const LEAST_LABELLED_SHARE: f64 = 0.02;
/// Each level is two elements, and browsers flatten what nests deeper than 512.
const MAX_DEPTH: usize = 100;

struct Flame {
    markup: String,
    whole_ns: f64,
    unit: TimeUnit,
}

/// The room below a box.
#[derive(Clone, Copy)]
struct Row {
    time_ns: f64,
    depth: usize,
    is_in_kernel: bool,
}

/// A scope's kernels and gaps. Start-up is left out, as it can dwarf all the rest.
fn width_ns(scope: &Scope) -> f64 {
    scope.total_ns + scope.total_outside_ns + scope.total_idle_ns - scope.total_start_up_ns
}

pub fn figure(root: &Scope) -> Html {
    let whole_ns = width_ns(root);
    if whole_ns <= 0.0 {
        return Html::default();
    }
    let mut flame = Flame {
        markup: String::new(),
        whole_ns,
        unit: TimeUnit::for_total(whole_ns),
    };
    let top = Row {
        time_ns: whole_ns,
        depth: 0,
        is_in_kernel: false,
    };
    flame.scope(root, "whole profile", top);

    let gap = match root.total_outside_ns > 0.0 {
        true => Some("outside kernels"),
        false => (root.total_idle_ns > 0.0).then_some("idle GPU"),
    };
    let colors = [("var(--scope)", "scope"), ("var(--kernel)", "kernel")];
    let mut content = Html::markup(flame.markup).inside("div class=\"flame\"");
    content += Html::legend(
        colors
            .into_iter()
            .chain(gap.map(|gap| ("var(--idle)", gap))),
    );

    let mut caption =
        "Flame graph. A box is as wide as its time, with what it called below it".to_owned();
    if root.total_start_up_ns > 0.0 {
        let start_up = flame.unit.time(root.total_start_up_ns);
        caption += &format!("; {start_up} of start-up is left out");
    }
    Html::figure(&(caption + "."), content)
}

impl Flame {
    /// The gaps before a kernel, and before all that it calls, are drawn in the scope around it.
    fn scope(&mut self, scope: &Scope, name: &str, row: Row) {
        let is_in_kernel = row.is_in_kernel || scope.is_kernel;
        let time_ns = if is_in_kernel {
            scope.total_ns
        } else {
            width_ns(scope)
        };
        if !self.is_visible(time_ns) || row.depth > MAX_DEPTH {
            return;
        }
        let class = if scope.is_kernel { "kernel" } else { "scope" };
        self.open(class, name, time_ns, scope.calls, row);

        let below = Row {
            time_ns,
            depth: row.depth + 1,
            is_in_kernel,
        };
        for child in &scope.children {
            self.scope(child, &child.name, below);
        }
        let kernels = scope.children.iter().filter(|child| child.is_kernel);
        let idle_ns: f64 = kernels
            .map(|it| it.total_idle_ns - it.total_start_up_ns)
            .sum();
        for (name, gap_ns) in [("idle GPU", idle_ns), ("outside kernels", scope.outside_ns)] {
            if !is_in_kernel && self.is_visible(gap_ns) {
                self.open("idle", name, gap_ns, 0, below);
                self.close();
            }
        }
        self.close();
    }

    fn is_visible(&self, time_ns: f64) -> bool {
        time_ns >= LEAST_SHARE * self.whole_ns
    }

    /// Starts a box, and the row below it.
    fn open(&mut self, class: &str, name: &str, time_ns: f64, calls: u64, row: Row) {
        let time = self.unit.time(time_ns);
        let mut tip = format!("{name}: {time}, {}", share(time_ns, self.whole_ns));
        if calls > 0 {
            tip += &format!(", {}", counted(calls, "call"));
        }
        let label = match time_ns >= LEAST_LABELLED_SHARE * self.whole_ns {
            true => format!("{} {time}", brief(name)),
            false => String::new(),
        };
        let _ = writeln!(
            self.markup,
            r#"<div style="width:{:.3}%"><span class="{class}" title="{}">{}</span><div class="below">"#,
            100.0 * time_ns / row.time_ns,
            escape_html(&tip),
            escape_html(&label),
        );
    }

    fn close(&mut self) {
        self.markup += "</div></div>";
    }
}
