//! Finding the RMS norms that a model computes with one operator for each step, as those of the
//! package transformers do.

use rustc_hash::FxHashMap;

use super::nesting::Nesting;
use crate::files::profile::{
    events::{Site, Span},
    operators::{Inputs, UNFUSED_RMS_NORM},
};

/// Names that each step may have. A cast may come before any of them.
const STEPS: [&[&str]; 6] = [
    &["aten::pow", "aten::square"],
    &["aten::mean"],
    &["aten::add", "aten::add_"],
    &["aten::rsqrt"],
    &["aten::mul"],
    &["aten::mul"],
];
const CASTS: [&str; 2] = ["aten::to", "aten::type_as"];

/// A span around the steps of each norm. Its site is added to `sites`.
pub fn rms_norms(nesting: &Nesting, sites: &mut Vec<Site>) -> Vec<Span> {
    let mut norms = Vec::new();
    let mut norm_sites = FxHashMap::default();
    let mut index = 0;
    while let Some(first) = nesting.spans.get(index) {
        let Some((last, weight)) = steps_from(index, nesting, sites) else {
            index += 1;
            continue;
        };
        let site = *norm_sites.entry((first.site, weight)).or_insert_with(|| {
            let x = &sites[first.site as usize].inputs;
            let weight = (&sites[weight.0 as usize].inputs, weight.1);
            let inputs = Inputs::of_arguments([(x, 0), weight]);
            sites.push(Site::of_operator(UNFUSED_RMS_NORM, inputs));
            (sites.len() - 1) as u32
        });
        norms.push(Span {
            end: nesting.spans[last].end,
            site,
            ..*first
        });
        index = last + 1;
    }
    norms
}

/// If a norm starts at the span `first`: its last span, and the site and argument of its weight.
fn steps_from(first: usize, nesting: &Nesting, sites: &[Site]) -> Option<(usize, (u32, usize))> {
    let site = |index: usize| &sites[nesting.spans[index].site as usize];
    // Finding a sibling takes a walk over all that lies in the span.
    let name = &*site(first).name;
    if !CASTS.contains(&name) && !STEPS[0].contains(&name) {
        return None;
    }
    let mut siblings = std::iter::successors(Some(first), |&index| nesting.next_sibling(index));
    let mut last = first;
    for names in STEPS {
        last = siblings.next()?;
        if CASTS.contains(&&*site(last).name) {
            last = siblings.next()?;
        }
        if !names.contains(&&*site(last).name) {
            return None;
        }
    }
    let x = site(first).inputs.tensor(0)?;
    let has_dims = |argument: usize, dims: &[u64]| {
        let tensor = site(last).inputs.tensor(argument);
        tensor.is_some_and(|tensor| tensor.dims == dims)
    };
    let is_weight =
        |&argument: &usize| has_dims(argument, &[x.columns()]) && has_dims(1 - argument, &x.dims);
    let argument = (0..2).find(is_weight)?;
    Some((last, (nesting.spans[last].site, argument)))
}
