//! Which modules of a crate use items that which others define. Re-exports are seen through.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::Item;

use crate::{
    imports::{Crate, Module},
    paths::{Segments, paths_in},
};

/// By module, as `a::b`, the others whose items it uses.
pub type Uses = BTreeMap<String, BTreeSet<String>>;

pub fn uses(krate: &Crate) -> Uses {
    let mut uses = Uses::new();
    for module in krate.modules() {
        let tokens = module.items.iter().map(Item::to_token_stream).collect();
        let used = uses.entry(module.path.join("::")).or_default();
        for path in whole_paths_in(tokens) {
            if let Some(definer) = definer(krate, module, &path)
                && definer.path != module.path
            {
                used.insert(definer.path.join("::"));
            }
        }
    }
    uses
}

/// Without the `a` that `a::{b, c}` also yields.
fn whole_paths_in(tokens: TokenStream) -> Vec<Segments> {
    let mut paths = paths_in(tokens);
    paths.dedup_by(|path, before| before.starts_with(path));
    paths
}

/// The module that defines the item which `path` names in `module`. `None` if it names no item of the crate.
fn definer<'a>(krate: &'a Crate, module: &'a Module, path: &[String]) -> Option<&'a Module> {
    let find = |path: &[String]| krate.modules().iter().find(|found| found.path == path);
    let (first, rest) = path.split_first()?;
    let next = match first.as_str() {
        "crate" => find(&[]),
        "self" => Some(module),
        "super" => find(module.path.split_last()?.1),
        // A function may share its name with a module.
        _ if rest.is_empty() => None,
        _ => find(&[module.path.as_slice(), std::slice::from_ref(first)].concat()),
    };
    if let Some(next) = next {
        return definer(krate, next, rest);
    }
    match imported_as(module, first) {
        Some(origin) => definer(krate, module, &[origin.as_slice(), rest].concat()),
        None => defines(module, first).then_some(module),
    }
}

/// The path from which `module` imports `name`.
fn imported_as(module: &Module, name: &str) -> Option<Segments> {
    let uses = module.items.iter().filter_map(|item| match item {
        Item::Use(item) => Some(item.tree.to_token_stream()),
        _ => None,
    });
    let mut paths = uses.flat_map(whole_paths_in).map(|mut path| {
        path.pop_if(|last| last == "self");
        path
    });
    paths.find(|path| path.len() > 1 && path[0] != name && path[path.len() - 1] == name)
}

fn defines(module: &Module, name: &str) -> bool {
    module.items.iter().any(|item| match item {
        Item::Const(item) => item.ident == name,
        Item::Enum(item) => item.ident == name,
        Item::Fn(item) => item.sig.ident == name,
        Item::Static(item) => item.ident == name,
        Item::Struct(item) => item.ident == name,
        Item::Trait(item) => item.ident == name,
        Item::Type(item) => item.ident == name,
        Item::Macro(item) => match &item.ident {
            Some(defined) => defined == name,
            None => paths_in(item.mac.tokens.clone()).contains(&vec![name.to_owned()]),
        },
        _ => false,
    })
}

/// The modules that lie on a circle of uses, or between two.
pub fn in_circles(mut uses: Uses) -> Uses {
    loop {
        let remaining: BTreeSet<_> = uses.keys().cloned().collect();
        let used: BTreeSet<_> = uses.values().flatten().cloned().collect();
        uses.retain(|module, its_uses| {
            its_uses.retain(|other| remaining.contains(other));
            used.contains(module) && !its_uses.is_empty()
        });
        if uses.len() == remaining.len() {
            return uses;
        }
    }
}

#[test]
fn only_a_circle_remains() {
    let edges = [("a", "b"), ("b", "c"), ("c", "b"), ("d", "e")];
    let uses = edges.map(|(from, to)| (from.into(), BTreeSet::from([to.into()])));
    assert_eq!(
        Vec::from_iter(in_circles(uses.into()).into_keys()),
        ["b", "c"]
    );
}
