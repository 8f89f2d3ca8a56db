//! One table as text, Markdown, CSV or HTML. In each, a cell stays text whatever it holds.

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Width};

use crate::{
    names::shortened,
    terminal::{self, plain},
};

/// What names are shortened for where there is no terminal.
const WIDTH_IN_A_FILE: usize = 120;
const LEAST_NAME_WIDTH_IN_A_FILE: usize = 56;
const LEAST_NAME_WIDTH: usize = 16;
/// A shorter word is never split, since `N=2048` would read as `N=20`.
const LONGEST_WHOLE_WORD: usize = 20;

/// The formats of `--format`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Markdown,
    Json,
    Csv,
}

pub struct Table {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
    /// The columns that hold names.
    names: Vec<usize>,
}

/// `-` stands for a missing figure.
pub fn figure(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".into(), |value| format!("{value:.decimals$}"))
}

pub fn escape_html(text: &str) -> String {
    plain(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

pub fn escape_markdown(text: &str) -> String {
    let text = plain(text);
    let is_word = |at: Option<char>| at.is_some_and(char::is_alphanumeric);
    let escape = |(at, c): (usize, char)| match c {
        // Inside a word it is no emphasis, and most kernels have one there.
        '_' if is_word(text[..at].chars().next_back())
            && is_word(text[at + 1..].chars().next()) =>
        {
            c.into()
        }
        '<' => "&lt;".into(),
        '>' => "&gt;".into(),
        '&' => "&amp;".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '!' | '$' => format!("\\{c}"),
        _ => c.into(),
    };
    text.char_indices()
        .map(escape)
        .collect::<Vec<String>>()
        .concat()
}

fn is_figure(cell: &str) -> bool {
    cell == "-"
        || cell
            .trim_end_matches(['%', 'x'])
            .parse::<f64>()
            .is_ok_and(f64::is_finite)
}

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Self {
            header: header.iter().map(ToString::to_string).collect(),
            rows: Vec::new(),
            names: Vec::new(),
        }
    }

    /// These columns hold kernels' names, which text and Markdown shorten. CSV and HTML keep them whole.
    pub fn with_names(self, columns: &[usize]) -> Self {
        Self {
            names: columns.into(),
            ..self
        }
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = String>) {
        self.rows.push(row.into_iter().collect());
    }

    pub fn header(&self) -> &[String] {
        &self.header
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    fn is_numeric(&self, column: usize) -> bool {
        self.rows
            .iter()
            .all(|row| row.get(column).is_none_or(|cell| is_figure(cell)))
    }

    /// As Markdown if that is the format, and otherwise as a box of text.
    pub fn for_people(&self, format: Format) -> String {
        if format == Format::Markdown {
            self.markdown()
        } else {
            self.text()
        }
    }

    /// A box of text that fits the terminal: names are shortened, and other text wraps.
    pub fn text(&self) -> String {
        self.text_within(terminal::width())
    }

    /// With no terminal, nothing wraps.
    fn text_within(&self, width: Option<usize>) -> String {
        use comfy_table::{ContentLineStyle, LineStyle, TableStyle};
        let rule = LineStyle::new('+', '-', '+', '+');
        let bars = ContentLineStyle::new('|', '|', '|');
        let style = TableStyle::new()
            .top_border(rule)
            .header_lines(bars)
            .header_separator(rule)
            .content_lines(bars)
            .bottom_border(rule);
        let mut table = comfy_table::Table::new();
        table.load_style(style).set_header(&self.header);
        let name_width = self.name_width(width);
        for row in &self.rows {
            let cells = row.iter().enumerate();
            table.add_row(cells.map(|(column, cell)| self.shown(column, &plain(cell), name_width)));
        }
        if let Some(width) = width {
            table.set_content_arrangement(ContentArrangement::Dynamic);
            table.set_width(width.try_into().unwrap_or(u16::MAX));
        }
        for (index, column) in table.column_iter_mut().enumerate() {
            if self.is_numeric(index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
            if self.is_numeric(index) || self.names.contains(&index) {
                column.set_constraint(ColumnConstraint::ContentWidth);
            } else if width.is_some() {
                let least = self.wrapped_width(index) as u16 + column.padding_width();
                column.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(least)));
            }
        }
        format!("{table}\n")
    }

    fn shown(&self, column: usize, cell: &str, name_width: usize) -> String {
        if self.names.contains(&column) {
            shortened(cell, name_width)
        } else {
            cell.into()
        }
    }

    fn column_width(&self, column: usize) -> usize {
        let cells = self.rows.iter().chain([&self.header]);
        let cells = cells.filter_map(|row| row.get(column));
        let widths = cells.map(|cell| plain(cell).chars().count());
        widths.max().unwrap_or(0)
    }

    /// The least that a column of text can be wrapped to.
    fn wrapped_width(&self, column: usize) -> usize {
        let cells = self.rows.iter().chain([&self.header]);
        let words = cells
            .filter_map(|row| row.get(column))
            .flat_map(|cell| cell.split(' '));
        let longest = words.map(|word| word.chars().count()).max();
        longest.unwrap_or(0).min(LONGEST_WHOLE_WORD)
    }

    /// What the other columns leave to each column of names, but no less than its fair share.
    fn name_width(&self, width: Option<usize>) -> usize {
        let borders = " | ".len() * self.header.len() + 1;
        let mut room = width.unwrap_or(WIDTH_IN_A_FILE).saturating_sub(borders);
        let mut wrapping = Vec::new();
        for column in (0..self.header.len()).filter(|column| !self.names.contains(column)) {
            if self.is_numeric(column) {
                room = room.saturating_sub(self.column_width(column));
            } else {
                wrapping.push(column);
            }
        }
        let names = self.names.len().max(1);
        let left_by = |width_of: fn(&Self, usize) -> usize| {
            let taken = wrapping.iter().map(|&column| width_of(self, column));
            room.saturating_sub(taken.sum()) / names
        };
        let share = (room / (names + wrapping.len())).min(left_by(Self::wrapped_width));
        let least = match width {
            Some(_) => share.max(LEAST_NAME_WIDTH),
            None => LEAST_NAME_WIDTH_IN_A_FILE,
        };
        left_by(Self::column_width).max(least)
    }

    fn markdown(&self) -> String {
        let name_width = self.name_width(None);
        let line = |cells: &Vec<String>| {
            let cells = cells.iter().enumerate();
            let cells = cells.map(|(column, cell)| self.shown(column, cell, name_width));
            let cells = Vec::from_iter(cells.map(|cell| escape_markdown(&cell)));
            format!("| {} |\n", cells.join(" | "))
        };
        let rule = (0..self.header.len())
            .map(|column| {
                if self.is_numeric(column) {
                    "---:"
                } else {
                    "---"
                }
                .to_owned()
            })
            .collect();
        [&self.header, &rule]
            .into_iter()
            .chain(&self.rows)
            .map(line)
            .collect()
    }

    /// A cell that a spreadsheet would run as a formula gets a leading apostrophe.
    pub fn csv(&self) -> String {
        let cell = |cell: &String| match cell.as_str() {
            "-" => String::new(),
            _ if cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_figure(cell) => {
                format!("'{}", plain(cell))
            }
            _ => plain(cell),
        };
        let mut writer = csv::WriterBuilder::new()
            .flexible(true)
            .from_writer(Vec::new());
        for row in [&self.header].into_iter().chain(&self.rows) {
            // Writing to memory cannot fail.
            let _ = writer.write_record(row.iter().map(cell));
        }
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
    }

    pub fn html(&self) -> String {
        let classes: Vec<_> = (0..self.header.len())
            .map(|column| {
                if self.is_numeric(column) {
                    " class=\"figure\""
                } else {
                    ""
                }
            })
            .collect();
        let line = |tag: &str, cells: &[String]| {
            let cells = cells
                .iter()
                .zip(&classes)
                .map(|(cell, class)| format!("<{tag}{class}>{}</{tag}>", escape_html(cell)));
            format!("<tr>{}</tr>\n", cells.collect::<String>())
        };
        let body: String = self.rows.iter().map(|row| line("td", row)).collect();
        format!("<table>\n{}{body}</table>\n", line("th", &self.header))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_table_wraps_between_words_and_keeps_them_whole() {
        let mut table = Table::new(&["Kernel", "Shape", "Calls"]).with_names(&[0]);
        table.push(["k".repeat(99), "M=1, hidden=2048".into(), "7".into()]);
        for (asked, width) in [(50, 50), (42, 42), (10, 42)] {
            let text = table.text_within(Some(asked));
            assert!(text.contains(" hidden=2048 "), "{text}");
            assert_eq!(text.lines().map(str::len).max(), Some(width), "{text}");
        }
    }

    #[test]
    fn a_hostile_name_stays_text_in_every_format() {
        let mut table = Table::new(&["Kernel", "Change"]);
        table.push(["=1+1|<b>\x1b[2J\n,my_mm".into(), "-2.5".into()]);
        assert_eq!(
            table.csv(),
            "Kernel,Change\n\"'=1+1|<b>\\u{1b}[2J\\n,my_mm\",-2.5\n"
        );
        assert!(
            table
                .markdown()
                .ends_with("| =1+1\\|&lt;b&gt;\\\\u{1b}\\[2J\\\\n,my_mm | -2.5 |\n")
        );
        assert!(
            table
                .html()
                .contains("<td>=1+1|&lt;b&gt;\\u{1b}[2J\\n,my_mm</td>")
        );
        assert_eq!(
            table.text_within(None).lines().nth(3),
            Some("| =1+1|<b>\\u{1b}[2J\\n,my_mm |   -2.5 |")
        );
    }
}
