//! One table as text, Markdown, CSV or HTML. In each, a cell stays text whatever it holds.

use comfy_table::CellAlignment;

use crate::terminal::plain;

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
        }
    }

    pub fn push(&mut self, row: impl IntoIterator<Item = String>) {
        self.rows.push(row.into_iter().collect());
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

    pub fn text(&self) -> String {
        use comfy_table::{ContentLineStyle, LineStyle, TableStyle};
        let (rule, bars) = (
            LineStyle::new('+', '-', '+', '+'),
            ContentLineStyle::new('|', '|', '|'),
        );
        let style = TableStyle::new()
            .top_border(rule)
            .header_lines(bars)
            .header_separator(rule)
            .content_lines(bars)
            .bottom_border(rule);
        let mut table = comfy_table::Table::new();
        table.load_style(style).set_header(&self.header);
        table.add_rows(
            self.rows
                .iter()
                .map(|row| row.iter().map(|cell| plain(cell)).collect::<Vec<_>>()),
        );
        for (_, column) in table
            .column_iter_mut()
            .enumerate()
            .filter(|(index, _)| self.is_numeric(*index))
        {
            column.set_cell_alignment(CellAlignment::Right);
        }
        format!("{table}\n")
    }

    fn markdown(&self) -> String {
        let line = |cells: &Vec<String>| {
            format!(
                "| {} |\n",
                cells
                    .iter()
                    .map(|cell| escape_markdown(cell))
                    .collect::<Vec<_>>()
                    .join(" | ")
            )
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
            table.text().lines().nth(3),
            Some("| =1+1|<b>\\u{1b}[2J\\n,my_mm |   -2.5 |")
        );
    }
}
