//! The user's scopes as a tree, with the time of the kernels in each.

use serde_json::{Value, json};

use crate::{
    files::profile::Scope,
    table::{Format, Table},
    words::{TimeUnit, counted, share},
};

/// Leading spaces would be lost in Markdown.
const INDENT: &str = ". ";
/// Deeper scopes are indented no further, so that the table stays narrow.
const MAX_INDENT: usize = 16;

/// A scope of the user's, among those of a profile in depth-first order.
struct Line<'a> {
    scope: &'a Scope,
    /// From 1.
    depth: usize,
}

/// All the time that passed in a scope. It is never less than a child's.
fn weight(scope: &Scope) -> f64 {
    scope.total_ns + scope.total_idle_ns + scope.total_outside_ns
}

/// The nearest scopes of the user's below this one, also those that a kernel opened.
fn inner_scopes(scope: &Scope) -> Vec<&Scope> {
    let mut inner = Vec::new();
    for child in &scope.children {
        if child.is_kernel {
            inner.extend(inner_scopes(child));
        } else {
            inner.push(child);
        }
    }
    inner
}

/// The kernels' time that is in none of the inner scopes.
fn own_ns(scope: &Scope) -> f64 {
    let inner_ns: f64 = inner_scopes(scope).iter().map(|it| it.total_ns).sum();
    (scope.total_ns - inner_ns).max(0.0)
}

fn add_lines<'a>(parent: &'a Scope, depth: usize, lines: &mut Vec<Line<'a>>) {
    for scope in inner_scopes(parent) {
        lines.push(Line { scope, depth });
        add_lines(scope, depth + 1, lines);
    }
}

/// The `top` heaviest scopes in the tree's order, and how many there are in all.
fn top_lines(root: &Scope, top: usize) -> (Vec<Line<'_>>, usize) {
    let mut lines = Vec::new();
    add_lines(root, 1, &mut lines);
    let all = lines.len();
    let mut ranked = Vec::from_iter(lines.into_iter().enumerate());
    // The sort is stable, so a scope is kept only with those around it.
    ranked.sort_by(|(_, a), (_, b)| weight(b.scope).total_cmp(&weight(a.scope)));
    ranked.truncate(top);
    ranked.sort_by_key(|(position, _)| *position);
    (ranked.into_iter().map(|(_, line)| line).collect(), all)
}

/// The tree with its title. Empty if the user opened no scope.
pub fn text(root: &Scope, top: usize, format: Format) -> String {
    let (lines, all) = top_lines(root, top);
    if lines.is_empty() {
        return String::new();
    }
    let title = format!("Top {} of {}", lines.len(), counted(all as u64, "scope"));
    let table = table(root, &lines).for_people(format);
    format!("\n{title}, with the time of the kernels in each\n\n{table}")
}

fn table(root: &Scope, lines: &[Line<'_>]) -> Table {
    let unit = TimeUnit::for_total(weight(root));
    let has_idle = root.total_idle_ns > 0.0;
    let has_outside = root.total_outside_ns > 0.0;
    let mut header = vec![
        "Scope".to_owned(),
        "Calls".to_owned(),
        unit.heading("Total"),
        unit.heading("Own"),
        "Share".to_owned(),
    ];
    header.extend(has_idle.then(|| unit.heading("Idle GPU")));
    header.extend(has_outside.then(|| unit.heading("Outside kernels")));
    let header = Vec::from_iter(header.iter().map(String::as_str));

    let mut table = Table::new(&header).with_names(&[0]);
    let whole = ("(whole profile)".to_owned(), root);
    let indented = lines
        .iter()
        .map(|&Line { scope, depth }| (INDENT.repeat(depth.min(MAX_INDENT)) + &scope.name, scope));
    for (name, scope) in [whole].into_iter().chain(indented) {
        let calls = match scope.calls {
            0 => "-".to_owned(),
            calls => calls.to_string(),
        };
        let mut cells = vec![
            name,
            calls,
            unit.figure(scope.total_ns),
            unit.figure(own_ns(scope)),
            share(scope.total_ns, root.total_ns),
        ];
        cells.extend(has_idle.then(|| unit.figure(scope.total_idle_ns)));
        cells.extend(has_outside.then(|| unit.figure(scope.total_outside_ns)));
        table.push(cells);
    }
    table
}

/// The `top` heaviest scopes in the tree's order, each with the names around it as its `path`.
pub fn json(root: &Scope, top: usize, tells_idle: bool) -> Vec<Value> {
    let mut path = Vec::new();
    let mut records = Vec::new();
    for Line { scope, depth } in top_lines(root, top).0 {
        path.truncate(depth - 1);
        path.push(&scope.name);
        records.push(json!({
            "path": path,
            "calls": (scope.calls > 0).then_some(scope.calls),
            "time_ns": scope.total_ns,
            "own_ns": own_ns(scope),
            "idle_ns": tells_idle.then_some(scope.total_idle_ns),
            "outside_ns": scope.total_outside_ns,
        }));
    }
    records
}
