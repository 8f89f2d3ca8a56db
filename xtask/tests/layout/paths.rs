//! Finds the paths in Rust code. It reads tokens, so it also sees into macros and attributes.

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path. A glob is the segment `*`.
pub type Segments = Vec<String>;

/// Every path in `tokens`. `a::{b, c}` yields `a`, `a::b` and `a::c`.
pub fn paths_in(tokens: TokenStream) -> Vec<Segments> {
    let mut paths = Vec::new();
    collect(tokens, &[], &mut paths);
    paths
}

/// `prefix` is the path before the braces, if `tokens` are the list in `prefix::{…}`.
fn collect(tokens: TokenStream, prefix: &[String], paths: &mut Vec<Segments>) {
    let mut path = prefix.to_vec();
    let mut expects_segment = true;
    let mut follows_colon = false;

    for token in tokens {
        let mut is_colon = false;
        match token {
            TokenTree::Ident(name) => {
                if !expects_segment {
                    paths.push(std::mem::take(&mut path));
                }
                path.push(name.to_string());
            }
            TokenTree::Group(group) => {
                let is_list = expects_segment && group.delimiter() == Delimiter::Brace;
                let prefix = if is_list { path.as_slice() } else { &[] };
                collect(group.stream(), prefix, paths);
            }
            TokenTree::Punct(mark) => match mark.as_char() {
                ':' => is_colon = true,
                '*' if expects_segment => path.push("*".into()),
                ',' => {
                    paths.push(std::mem::replace(&mut path, prefix.to_vec()));
                    expects_segment = true;
                    continue;
                }
                _ => paths.push(std::mem::take(&mut path)),
            },
            TokenTree::Literal(_) => {}
        }
        expects_segment = is_colon && follows_colon;
        follows_colon = is_colon && !follows_colon;
    }
    paths.push(path);
}

#[test]
fn paths_are_found_wherever_they_stand() {
    for (code, expected) in [
        (
            "use crate::{a::{b, c as d}, e};",
            "crate::a::b crate::a::c crate::a crate::e",
        ),
        ("use crate::*;", "crate::*"),
        (
            "let x: crate::A<crate::B> = crate::f::<u8>();",
            "crate::A crate::B crate::f",
        ),
        (
            "macro_rules! m { () => { $crate::a::$name() } }",
            "crate::a",
        ),
        (
            "#[kernel(cost = crate::a)] pub(crate) fn f() {}",
            "crate::a",
        ),
        ("/// [`crate::A`]\nconst B: &str = \"crate::C\";", ""),
    ] {
        let found: Vec<_> = paths_in(code.parse().unwrap())
            .iter()
            .map(|path| path.join("::"))
            .filter(|path| path.starts_with("crate::"))
            .collect();
        assert_eq!(found.join(" "), expected, "{code}");
    }
}
