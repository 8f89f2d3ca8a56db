//! `report`: one page that needs no network and runs no script.

mod chart;
mod figures;
mod lanes;

use std::{collections::HashMap, hash::Hash, path::PathBuf};

use figures::Group;

use super::tables::{conditions, shape_table};
use crate::{
    App, CaseResult, Result,
    files::{self, Input, Kind, cycles::Cycles, profile::Profile},
    table::escape_html,
};

#[derive(clap::Args)]
struct Flags {
    /// Saves, exports, profiles and cycle traces
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "OUT", default_value = "report.html")]
    output: PathBuf,
}

/// Adds the command `report`.
pub fn report(app: &mut App) {
    app.add_command(
        "report",
        "Draw saves and profiles on one offline HTML page",
        run,
    );
}

fn run(
    Flags {
        files: paths,
        output,
    }: Flags,
) -> Result<()> {
    files::check_output(&output, &paths)?;
    let (mut runs, mut profiles) = (Vec::new(), String::new());
    for path in &paths {
        let (input, name) = (
            Input::open(path)?,
            path.file_name().unwrap_or_default().to_string_lossy(),
        );
        if Kind::of(&input)?.holds_results() {
            runs.push((name, files::read_results(&input)?));
        } else if let Some(cycles) = Cycles::read(&input)? {
            profiles += &format!(
                "<h2>Cycle trace {}</h2>\n{}",
                escape_html(&name),
                lanes::section(&cycles)
            );
        } else {
            let mut profile = Profile::default();
            profile.read(&input)?;
            profiles += &format!(
                "<h2>Profile {}</h2>\n{}",
                escape_html(&name),
                figures::time_by_kernel(&profile)
            );
        }
    }
    let results = with_repeats_named(runs);
    let groups = grouped(&results, |result| {
        (result.op(), &result.dtype, &result.environment.device)
    });
    let sections: String = groups.iter().map(|results| section(results)).collect();
    let page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" content=\"width=device-width\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>Kernel report</title>\n<style>\n{}</style>\n<h1>Kernel report</h1>\n{profiles}{sections}</html>\n",
        include_str!("style.css")
    );
    Ok(tokenspeed_kernel::output::write_whole(&output, |out| {
        out.write_all(page.as_bytes())
    })?)
}

/// If two files hold the same case, as before and after a change, each kernel is named with its file.
fn with_repeats_named(runs: Vec<(std::borrow::Cow<'_, str>, Vec<CaseResult>)>) -> Vec<CaseResult> {
    let all: Vec<_> = runs
        .iter()
        .flat_map(|(_, results)| results)
        .cloned()
        .collect();
    let cases = grouped(&all, |result| {
        (
            result.op(),
            &result.dtype,
            &result.shape,
            &result.kernel,
            &result.environment.device,
        )
    })
    .len();
    if cases == all.len() || runs.len() == 1 {
        return all;
    }
    let named = runs
        .into_iter()
        .enumerate()
        .flat_map(|(index, (name, results))| {
            results.into_iter().map(move |result| CaseResult {
                kernel: format!("{} ({name})", result.kernel),
                is_baseline: result.is_baseline && index == 0,
                ..result
            })
        });
    named.collect()
}

/// In the order of each group's first member.
fn grouped<'a, K: Hash + Eq>(
    results: impl IntoIterator<Item = &'a CaseResult>,
    key: impl Fn(&'a CaseResult) -> K,
) -> Vec<Vec<&'a CaseResult>> {
    let (mut positions, mut groups) = (HashMap::new(), Vec::<Vec<_>>::new());
    for result in results {
        let position = *positions.entry(key(result)).or_insert(groups.len());
        groups.resize_with(groups.len().max(position + 1), Vec::new);
        groups[position].push(result);
    }
    groups
}

fn section(results: &[&CaseResult]) -> String {
    let first = results
        .iter()
        .find(|result| result.timing.is_some())
        .unwrap_or(&results[0]);
    let mut html = format!(
        "<h2>{} in {}</h2>\n<p>{}</p>\n",
        escape_html(&first.op()),
        escape_html(first.short_dtype()),
        escape_html(&conditions(first))
    );
    for result in results.iter().filter(|result| result.outcome.is_failure()) {
        let why = result.reason.clone().or(result
            .verdict
            .as_ref()
            .and_then(|verdict| verdict.findings().into_iter().next()));
        let text = format!(
            "{} {} at {}: {}",
            result.outcome.label(),
            result.kernel,
            result.shape,
            why.unwrap_or("a wrong result".into())
        );
        html += &format!("<p class=\"failure\">{}</p>\n", escape_html(&text));
    }
    let problems = grouped(results.iter().copied(), |result| &result.shape);
    let group = Group::new(&problems);
    html.extend(
        group
            .iter()
            .flat_map(|group| [group.legend(), group.roofline(), group.latencies()]),
    );
    for (index, rivals) in problems.iter().enumerate() {
        let table = shape_table(&rivals.iter().copied().cloned().collect::<Vec<_>>()).html();
        let (shape, distributions) = (
            escape_html(&rivals[0].shape.to_string()),
            group
                .iter()
                .map(|group| group.distributions(rivals))
                .collect::<String>(),
        );
        html += &format!(
            "<details{}><summary>{shape}</summary>\n<div class=\"wide\">{table}</div>{distributions}</details>\n",
            if index < 10 { " open" } else { "" }
        );
    }
    html
}
