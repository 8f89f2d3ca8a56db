//! Reading traces: nesting the host's events, and putting device work under what launched it.

mod device;
mod host;
mod labels;
mod nesting;
mod replays;
mod start_up;
mod unfused;

use host::Host;
use labels::Labels;
use nesting::Nesting;
use serde_json::Value;

use super::{About, Clock, call_tree::CallTree, events::Events};
use crate::{
    Result,
    files::{Input, trace},
    terminal,
};

pub fn read(input: &Input, tree: &mut CallTree) -> Result<About> {
    let mut events = Events::default();
    let header = Value::Object(trace::read_texts(input, |text| events.add(text))?);
    events.finish();
    warn_of_left_out(input, &events);
    let ours = &header["tokenspeed"];
    let clock = if !events.work.is_empty() {
        Some(Clock::Gpu)
    } else if events.host.is_empty() || ours["backend"].as_str().is_some_and(|name| name != "host")
    {
        None
    } else {
        Some(Clock::Host)
    };

    let mut sites = std::mem::take(&mut events.sites);
    let mut nesting = Nesting::of(std::mem::take(&mut events.host), &sites);
    let mut norms = unfused::rms_norms(&nesting, &mut sites);
    if !norms.is_empty() {
        norms.append(&mut nesting.spans);
        nesting = Nesting::of(norms, &sites);
    }
    let mut labels = Labels::new(&sites, ours.is_object(), events.has_event_indices, clock);
    let host = Host::place(nesting, &mut labels, tree);
    device::add_work(events, &host, &mut labels, tree);
    Ok(About {
        tells_idle: true,
        tells_overlap: true,
        cards: super::cards::of_trace(&header),
        clock,
        dropped_records: ours["dropped_records"].as_u64().unwrap_or(0),
    })
}

fn warn_of_left_out(input: &Input, events: &Events) {
    let name = input.name().display();
    if events.untimed_work > 0 {
        let count = events.untimed_work;
        let cause = "end before they start or never end, and are left out";
        terminal::remark(
            "warning",
            format!("{name}: {count} device event(s) {cause}"),
        );
    }
    if let (Some(category), []) = (&events.other_category, &events.sites[..]) {
        let cause = "has no kernels, scopes or operators, only events of other categories";
        terminal::remark(
            "warning",
            format!("{name} {cause} such as \"{category:.40}\""),
        );
    }
}
