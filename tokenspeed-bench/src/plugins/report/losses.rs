//! Where the profiles' time is lost: the conclusion, and the sections behind it.

use std::collections::HashMap;

use super::{
    bars::{self, Bar},
    html::{Html, Section},
    runs::Run,
};
use crate::{
    Result,
    files::profile::Profile,
    groups::grouped,
    plugins::replay::losses::{Account, Column, Evidence, Hardware, Part, Top},
    table::Table,
    words::{brief, share},
};

/// Rows that are in view, and rows that a folded table holds.
const OPEN_ROWS: usize = 15;
const MAX_ROWS: usize = 2000;
const NAMED_KERNELS: usize = 3;

/// The profiles of one kind of hardware, added up.
pub struct Losses<'a> {
    profiles: Vec<&'a (String, Profile)>,
    account: Account,
    /// Added to titles, where there is other hardware too.
    suffix: String,
}

pub fn accounts<'a>(profiles: &'a [(String, Profile)], runs: &[Run]) -> Result<Vec<Losses<'a>>> {
    let evidence = Evidence {
        runs: &Vec::from_iter(runs.iter().map(|run| run.results.as_slice())),
        left_out: &HashMap::new(),
    };
    let groups = grouped(profiles, |(_, profile)| Hardware::of(&[profile]));
    let is_mixed = groups.len() > 1;
    let mut accounts = Vec::new();
    for profiles in groups {
        let alike = Vec::from_iter(profiles.iter().map(|(_, profile)| profile));
        let mut losses = Losses {
            account: Account::of(&alike, &evidence)?,
            profiles,
            suffix: String::new(),
        };
        if is_mixed {
            losses.suffix = format!(" in {}", losses.names().join(", "));
        }
        accounts.push(losses);
    }
    Ok(accounts)
}

fn color(part: Part) -> &'static str {
    match part {
        Part::Floor => "#009e73",
        Part::AboveFloor => "#e69f00",
        Part::SlowerKernel => "#d55e00",
        Part::InWorkload => "#cc79a7",
        Part::NotTimedAlone => "#8a5cc2",
        Part::Idle | Part::OutsideKernels => "#0072b2",
        Part::StartUp => "#9ccbea",
        Part::Noise => "#c4c7cc",
        Part::UnknownFloor => "#7fbfa8",
        Part::NotReplayed => "#777b82",
    }
}

impl Losses<'_> {
    pub fn names(&self) -> Vec<&str> {
        self.profiles
            .iter()
            .map(|(name, _)| name.as_str())
            .collect()
    }

    pub fn has_results(&self) -> bool {
        self.account.has_results()
    }

    /// Whether it names problems that this program could time.
    pub fn has_problems(&self) -> bool {
        self.account.has_problems()
    }

    pub fn conclusion(&self) -> Html {
        let account = &self.account;
        let mut html = Html::text(&account.headline()).inside("p class=\"lead\"");
        html += Html::paragraph(&account.make_up());
        if self.has_results() {
            html += self.largest_losses();
            html += Html::paragraph(&account.sum());
            html += self.stack();
        } else {
            html += self.without_results();
        }
        for warning in &account.warnings {
            html += Html::failure(warning);
        }

        let mut source = format!("From {}", self.names().join(", "));
        if self.profiles.len() > 1 {
            source += ", added up";
        }
        if let Some(device) = account.device.as_ref().filter(|_| self.has_results()) {
            source += &format!(", against results from {device}");
        }
        html += Html::note(&(source + "."));
        html
    }

    fn largest_losses(&self) -> Html {
        let items = self.account.largest_losses().into_iter().map(|loss| {
            let title = Html::text(&(loss.title + ".")).inside("b");
            Html::from_iter([title, Html::text(&loss.detail)]).inside("li")
        });
        Html::from_iter(items).inside("ol aria-label=\"The largest losses\"")
    }

    fn stack(&self) -> Html {
        let parts = self.account.parts;
        let present = Part::ALL.into_iter().filter(|&part| parts[part] > 0.0);
        bars::stack(&Vec::from_iter(present.map(|part| {
            let bar = Bar {
                name: part.full_label(),
                length: parts[part],
                amount: share(parts[part], parts.total()),
            };
            (color(part), bar)
        })))
    }

    /// The largest loss that a profile shows by itself, and its longest kernels.
    fn without_results(&self) -> Html {
        let account = &self.account;
        let unit = account.unit();
        let mut lines = Vec::new();
        if let Some(loss) = account.largest_losses().first() {
            lines.push(format!("{}. {}", loss.title, loss.detail));
        }
        for (kernel, time_ns) in account.longest_kernels().into_iter().take(NAMED_KERNELS) {
            lines.push(format!(
                "{} takes {}, which is {} of the kernels' time.",
                brief(kernel),
                unit.time(time_ns),
                share(time_ns, account.kernel_ns())
            ));
        }
        Html::from_iter(lines.iter().map(|line| Html::text(line).inside("li"))).inside("ul")
    }

    pub fn sections(&self) -> [Section; 2] {
        let account = &self.account;
        let title = "By the time to be won, with one call's times in us";
        let mut shapes = titled(title, &[Column::Rank], |most| account.shapes(most));
        if self.has_results() {
            shapes += Html::note(
                "Workload is a call's mean in the profile, and Alone its median in the bench. \
                 Best is the fastest kernel that passed its checks. Floor is the call's bytes or \
                 FLOPs at the device's measured ceilings.",
            );
        }
        let (title, left_out) = match account.device {
            Some(_) => ("Not replayed", None),
            None => ("By time", Some(Column::Reason)),
        };
        shapes += titled(title, left_out.as_slice(), |most| {
            account.not_replayed(most)
        });

        let mut parts = Html::default();
        if self.has_results() {
            parts += Html::prose_table(&account.parts_table());
        }
        parts += account.notes.iter().map(|note| Html::note(note)).collect();
        parts += titled(account.gaps_title(), &[], |most| account.gaps(most));
        if self.profiles.len() > 1 {
            parts += Html::text("By file").inside("h3");
            parts += Html::table(&self.files_table());
        }
        [
            Section::new(format!("Shapes{}", self.suffix), shapes),
            Section::new(format!("Where the time goes{}", self.suffix), parts),
        ]
    }

    /// A rank that lags shows here.
    fn files_table(&self) -> Table {
        let unit = self.account.unit();
        let mut table = Table::new(&["File", &unit.heading("Kernels"), &unit.heading("Idle GPU")]);
        for (name, profile) in &self.profiles {
            let idle = profile.idle_ns.map_or("-".into(), |it| unit.figure(it));
            table.push([name.clone(), unit.figure(profile.total_ns()), idle]);
        }
        table
    }
}

/// A table's first rows under a heading, and a longer one folded below. Empty if it has no rows.
fn titled(title: &str, left_out: &[Column], top_of: impl Fn(usize) -> Top) -> Html {
    let top = top_of(OPEN_ROWS);
    if top.all == 0 {
        return Html::default();
    }
    let mut html = Html::text(&top.title(title)).inside("h3");
    html += Html::prose_table(&top.table_without(left_out));
    if top.all > top.shown() {
        let more = top_of(MAX_ROWS);
        let summary = format!("{} of {} rows", more.shown(), more.all);
        let table = Html::prose_table(&more.table_without(left_out));
        html += Html::details(&summary, false, table);
    }
    html
}
