//! `compare`'s verdicts, between each run and the last one before it that has some of its cases.

use super::{
    html::{Html, Section},
    runs::Run,
};
use crate::plugins::compare::{Changes, DEFAULT_THRESHOLD};

pub struct Change<'a> {
    old: &'a Run,
    new: &'a Run,
    changes: Changes<'a>,
}

/// The runs are sorted, oldest first.
pub fn changes(runs: &[Run]) -> Vec<Change<'_>> {
    let mut found = Vec::new();
    for (place, new) in runs.iter().enumerate() {
        for old in runs[..place].iter().rev() {
            let mut changes = Changes::between(&old.results, &new.results, DEFAULT_THRESHOLD);
            if changes.common > 0 {
                changes.sort_by_urgency();
                found.push(Change { old, new, changes });
                break;
            }
        }
    }
    found
}

impl Change<'_> {
    pub fn conclusion(&self) -> Html {
        let tally = self.changes.tally();
        let line = format!("From {} to {}: {tally}.", self.old.name, self.new.name);
        match self.changes.failing() {
            0 => Html::paragraph(&line),
            _ => Html::failure(&line),
        }
    }

    pub fn section(&self) -> Section {
        let mut html = Html::note(&format!(
            "Old is the earlier run, of {:.19}, and new is that of {:.19}. A change counts if it \
             is above {:.0}% and its interval leaves out zero.",
            self.old.start(),
            self.new.start(),
            100.0 * DEFAULT_THRESHOLD
        ));
        for warning in &self.changes.warnings {
            html += Html::failure(&format!("Warning: {warning}."));
        }
        html += Html::prose_table(&self.changes.table());
        let title = format!("Changes from {} to {}", self.old.name, self.new.name);
        Section::new(title, html)
    }
}
