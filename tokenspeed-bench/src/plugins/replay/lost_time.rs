//! Where a replayed profile's time is lost, as text or Markdown.

use super::losses::{Account, Column, Top};
use crate::{
    table::{Format, escape_markdown},
    terminal,
};

/// Of each table. JSON and CSV have them all.
const MAX_ROWS: usize = 10;
/// A terminal needs this many columns for a shape's names and times side by side.
const WIDE: usize = 160;

pub fn paragraph(words: &str, format: Format) -> String {
    match format {
        Format::Markdown => format!("\n{}\n\n", escape_markdown(words)),
        _ => format!("\n{}\n", terminal::plain(words)),
    }
}

pub fn tables(account: &Account, format: Format) -> String {
    let is_narrow = format == Format::Text && terminal::width().is_some_and(|width| width < WIDE);
    let mut text = String::new();
    let mut add = |title: &str, top: &Top, left_out: &[Column]| {
        if top.all > 0 {
            text += &paragraph(&(top.title(title) + ":"), format);
            text += &top.table_without(left_out).for_people(format);
        }
    };

    let title = match account.has_results() {
        true => "Not replayed",
        false => "Not compared with a time alone",
    };
    let left_out = is_narrow.then_some(Column::PerCall);
    add(title, &account.not_replayed(MAX_ROWS), left_out.as_slice());
    add(account.gaps_title(), &account.gaps(MAX_ROWS), &[]);
    let shapes = account.shapes(MAX_ROWS);
    if is_narrow {
        add("Shapes by the time to be won", &shapes, &[Column::PerCall]);
        let names = [Column::Kernel, Column::Place, Column::Finding];
        add("One call of each, in us", &shapes, &names);
    } else {
        let title = "Shapes by the time to be won, with one call's times in us";
        add(title, &shapes, &[Column::Rank]);
    }

    if account.has_results() {
        text += &paragraph("Where the time goes:", format);
        text += &account.parts_table().for_people(format);
    }
    for note in &account.notes {
        text += &paragraph(note, format);
    }
    text
}

pub fn conclusion(account: &Account, format: Format) -> String {
    let lead = format!("{} {}", account.headline(), account.make_up());
    let mut text = paragraph(&lead, format);
    let losses = account.largest_losses();
    if !losses.is_empty() {
        text += &paragraph("The largest losses:", format);
    }
    for (rank, loss) in (1..).zip(losses) {
        let [title, detail] = [&loss.title, &loss.detail].map(|words| match format {
            Format::Markdown => escape_markdown(words),
            _ => terminal::plain(words),
        });
        text += &format!("{rank}. {title}.\n   {detail}\n");
    }
    if account.has_results() {
        text += &paragraph(&account.sum(), format);
    }
    for warning in &account.warnings {
        text += &paragraph(&format!("Warning: {warning}"), format);
    }
    text
}
