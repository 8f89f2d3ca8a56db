//! What one profile shows by itself.

use super::{
    bars::{self, Bar},
    flame,
    html::{Html, Section},
};
use crate::{
    files::profile::Profile,
    words::{TimeUnit, counted, share},
};

const MAX_BARS: usize = 25;

pub fn section(name: &str, profile: &Profile) -> Section {
    let mut html = flame::figure(&profile.scopes);
    html += time_by_kernel(profile);
    Section::new(format!("Scopes and kernels of {name}"), html)
}

fn time_by_kernel(profile: &Profile) -> Html {
    let kernels = profile.by_kernel();
    let total_ns = profile.total_ns();
    let unit = TimeUnit::for_total(total_ns);
    let bars = Vec::from_iter(kernels.iter().take(MAX_BARS).map(|(kernel, usage)| Bar {
        name: kernel.to_string(),
        length: usage.time_ns,
        amount: format!(
            "{}, {}, {}",
            unit.time(usage.time_ns),
            share(usage.time_ns, total_ns),
            counted(usage.calls, "call")
        ),
    }));
    let caption = format!(
        "Time by kernel: the top {} of {}.",
        bars.len(),
        kernels.len()
    );
    Html::figure(&caption, bars::rows(&bars))
}
