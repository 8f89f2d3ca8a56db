//! Markup, as a type that text can enter only by being escaped.

use std::{fmt::Write, ops::AddAssign};

use crate::table::{Table, escape_html};

#[derive(Default)]
pub struct Html(String);

impl Html {
    /// The caller has escaped every name in it.
    pub fn markup(markup: String) -> Self {
        Self(markup)
    }

    pub fn text(text: &str) -> Self {
        Self(escape_html(text))
    }

    /// This as the content of an element. `start` is the tag with its attributes.
    pub fn inside(self, start: &'static str) -> Self {
        let tag = start.split(' ').next().unwrap_or_default();
        Self(format!("<{start}>{}</{tag}>\n", self.0))
    }

    pub fn paragraph(text: &str) -> Self {
        Self::text(text).inside("p")
    }

    pub fn note(text: &str) -> Self {
        Self::text(text).inside("p class=\"note\"")
    }

    pub fn failure(text: &str) -> Self {
        Self::text(text).inside("p class=\"failure\"")
    }

    pub fn command_line(line: &str) -> Self {
        Self::text(line).inside("code")
    }

    /// It scrolls sideways where the screen is too narrow.
    pub fn table(table: &Table) -> Self {
        Self(table.html()).inside("div class=\"wide\"")
    }

    /// Its text wraps, also between an op and its kernel. On a phone each row becomes a list, whose
    /// labels the style sheet takes from the variables `--h1`, `--h2` and so on.
    pub fn prose_table(table: &Table) -> Self {
        let mut labels = String::new();
        for (number, title) in (1..).zip(table.header()) {
            let _ = write!(labels, "--h{number}:'{}';", escape_html(title));
        }
        let rows = table.html().replace('[', "<wbr>[");
        Self(format!(
            "<div class=\"wide prose\" style=\"{labels}\">{rows}</div>\n"
        ))
    }

    pub fn figure(caption: &str, content: Self) -> Self {
        Self::from_iter([Self::text(caption).inside("figcaption"), content]).inside("figure")
    }

    pub fn details(summary: &str, is_open: bool, content: Self) -> Self {
        let start = if is_open { "details open" } else { "details" };
        Self::from_iter([Self::text(summary).inside("summary"), content]).inside(start)
    }

    /// Takes colours and their names.
    pub fn legend<'a>(entries: impl IntoIterator<Item = (&'static str, &'a str)>) -> Self {
        let mut legend = String::new();
        for (color, name) in entries {
            let name = escape_html(name);
            let _ = write!(
                legend,
                "<span><i style=\"background:{color}\"></i>{name}</span> "
            );
        }
        Self(legend).inside("div class=\"legend\"")
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl AddAssign for Html {
    fn add_assign(&mut self, other: Self) {
        self.0 += &other.0;
    }
}

impl FromIterator<Html> for Html {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.0).collect())
    }
}

/// A heading with what stands under it, and an entry of the table of contents.
pub struct Section {
    pub title: String,
    pub body: Html,
}

impl Section {
    pub fn new(title: impl Into<String>, body: Html) -> Self {
        Self {
            title: title.into(),
            body,
        }
    }
}

/// The whole document: the conclusion, a table of contents, and the sections that are not empty.
pub fn page(conclusion: Html, mut sections: Vec<Section>) -> String {
    sections.retain(|section| !section.body.is_empty());
    let mut contents = String::new();
    let mut body = String::new();
    for (number, section) in (1..).zip(sections) {
        let title = escape_html(&section.title);
        let _ = writeln!(contents, "<li><a href=\"#s{number}\">{title}</a></li>");
        let _ = writeln!(
            body,
            "<h2 id=\"s{number}\">{title}</h2>\n{}",
            section.body.0
        );
    }
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Kernel report</title>
<style>
{style}</style>
<h1>Kernel report</h1>
<section id="conclusion">
{conclusion}</section>
<nav aria-label="Contents"><ol>
{contents}</ol></nav>
{body}</html>
"#,
        style = include_str!("style.css"),
        conclusion = conclusion.0,
    )
}
