//! Which top-level modules of a crate, its parts, import which. Test code does not count.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::{Path, PathBuf},
};

use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::{
    Attribute, Item, ItemMod, UseTree,
    parse::{ParseStream, Parser},
    visit_mut::{self, VisitMut},
};

use crate::paths::{Segments, paths_in};

/// The part that `lib.rs` itself is.
pub const ROOT: &str = "lib.rs";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Import {
    file: PathBuf,
    path: String,
    pub importer: String,
    pub imported: String,
}

impl fmt::Display for Import {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let file = self.file.display();
        write!(formatter, "{file}: {}, of {}", self.path, self.imported)
    }
}

pub struct Module {
    /// Its path below the crate's root.
    pub path: Segments,
    file: PathBuf,
    /// Its items, without its submodules.
    pub items: Vec<Item>,
}

impl Module {
    fn part(&self) -> &str {
        self.path.first().map_or(ROOT, String::as_str)
    }
}

pub struct Crate {
    /// The name by which its own code may also reach its root.
    name: String,
    modules: Vec<Module>,
}

impl Crate {
    pub fn read(folder: &Path) -> Self {
        let package = folder.file_name().unwrap().to_string_lossy();
        let mut this = Self {
            name: package.replace('-', "_"),
            modules: Vec::new(),
        };
        let sources = folder.join("src");
        let file = sources.join(ROOT);
        this.add_module(Vec::new(), &file, &sources, items_of(&file));
        this
    }

    /// `folder` holds the files of the module's submodules.
    fn add_module(&mut self, path: Segments, file: &Path, folder: &Path, items: Vec<Item>) {
        let mut own_items = Vec::new();
        for item in items {
            let Item::Mod(child) = item else {
                own_items.push(item);
                continue;
            };
            let name = child.ident.to_string();
            let child_folder = folder.join(&name);
            let child_path = [path.as_slice(), &[name]].concat();
            if let Some((_, items)) = child.content {
                self.add_module(child_path, file, &child_folder, items);
            } else {
                let child_file = file_of(&child, file, &child_folder);
                let items = items_of(&child_file);
                self.add_module(child_path, &child_file, &child_folder, items);
            }
        }
        self.modules.push(Module {
            path,
            file: file.into(),
            items: own_items,
        });
    }

    pub fn modules(&self) -> &[Module] {
        &self.modules
    }

    pub fn parts(&self) -> BTreeSet<&str> {
        self.modules.iter().map(Module::part).collect()
    }

    pub fn imports(&self) -> BTreeSet<Import> {
        let origins = self.origins();
        let parts = self.parts();

        let mut imports = BTreeSet::new();
        for module in &self.modules {
            let tokens = module.items.iter().map(Item::to_token_stream).collect();
            for path in paths_in(tokens) {
                let Some(name) = self.name_in_root(&path, module) else {
                    continue;
                };
                // A glob, or an item that `lib.rs` defines, has no other origin.
                let origin = origins.get(&name).map_or(ROOT, String::as_str);
                let is_of_another_crate = !parts.contains(origin);
                if is_of_another_crate {
                    continue;
                }
                imports.insert(Import {
                    file: module.file.clone(),
                    path: path.join("::"),
                    importer: module.part().into(),
                    imported: origin.into(),
                });
            }
        }
        imports
    }

    /// The name in the crate's root through which `path` leads, if it starts at `crate` or `super`.
    fn name_in_root(&self, path: &[String], module: &Module) -> Option<String> {
        let first = path.first()?;
        if first == "crate" || *first == self.name {
            return path.get(1).cloned();
        }
        let levels_up = path.iter().take_while(|name| *name == "super").count();
        let reaches_root = levels_up > 0 && levels_up == module.path.len();
        path.get(levels_up).filter(|_| reaches_root).cloned()
    }

    /// For each name in the crate's root, the part or the other crate that it comes from.
    fn origins(&self) -> BTreeMap<String, String> {
        let parts = self.parts();
        let mut names = Vec::new();
        for module in &self.modules {
            for item in &module.items {
                match item {
                    Item::Use(item) if module.part() == ROOT => {
                        add_used_names(&item.tree, None, &mut names);
                    }
                    Item::Macro(item) if attribute(&item.attrs, "macro_export").is_some() => {
                        let name = item.ident.as_ref().unwrap();
                        names.push((name.to_string(), module.part().into()));
                    }
                    _ => {}
                }
            }
        }
        names.extend(parts.iter().map(|&part| (part.into(), part.into())));

        // A function of ours may share its name with another crate's macro. The last entry wins.
        names.sort_by_key(|(_, origin)| parts.contains(origin.as_str()));
        names.into_iter().collect()
    }
}

/// Adds each name that `tree` binds, with the first segment of its path.
fn add_used_names(tree: &UseTree, origin: Option<&syn::Ident>, names: &mut Vec<(String, String)>) {
    let mut add = |name: &syn::Ident, item| {
        names.push((name.to_string(), origin.unwrap_or(item).to_string()));
    };
    match tree {
        UseTree::Name(used) => add(&used.ident, &used.ident),
        UseTree::Rename(used) => add(&used.rename, &used.ident),
        UseTree::Path(path) if path.ident == "crate" || path.ident == "self" => {
            add_used_names(&path.tree, None, names);
        }
        UseTree::Path(path) => add_used_names(&path.tree, origin.or(Some(&path.ident)), names),
        UseTree::Group(group) => {
            for tree in &group.items {
                add_used_names(tree, origin, names);
            }
        }
        UseTree::Glob(_) => {}
    }
}

fn attribute<'a>(attributes: &'a [Attribute], name: &str) -> Option<&'a Attribute> {
    attributes.iter().find(|found| found.path().is_ident(name))
}

/// The file of a module that `parent_file` declares.
fn file_of(module: &ItemMod, parent_file: &Path, folder: &Path) -> PathBuf {
    if let Some(path) = attribute(&module.attrs, "path") {
        let literal = &path.meta.require_name_value().unwrap().value;
        let name: syn::LitStr = syn::parse_quote!(#literal);
        return parent_file.with_file_name(name.value());
    }
    let beside_folder = folder.with_extension("rs");
    if beside_folder.exists() {
        beside_folder
    } else {
        folder.join("mod.rs")
    }
}

fn items_of(file: &Path) -> Vec<Item> {
    let name = file.display();
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{name}: {error}"));
    let mut syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
    RemoveTestCode.visit_file_mut(&mut syntax);
    syntax.items
}

struct RemoveTestCode;

impl VisitMut for RemoveTestCode {
    fn visit_file_mut(&mut self, file: &mut syn::File) {
        file.items.retain(|item| !is_test_code(item));
        visit_mut::visit_file_mut(self, file);
    }

    fn visit_item_mod_mut(&mut self, module: &mut ItemMod) {
        if let Some((_, items)) = &mut module.content {
            items.retain(|item| !is_test_code(item));
        }
        visit_mut::visit_item_mod_mut(self, module);
    }

    fn visit_item_impl_mut(&mut self, block: &mut syn::ItemImpl) {
        block.items.retain(|item| !is_test_code(item));
        visit_mut::visit_item_impl_mut(self, block);
    }

    fn visit_block_mut(&mut self, block: &mut syn::Block) {
        block.stmts.retain(|statement| !is_test_code(statement));
        visit_mut::visit_block_mut(self, block);
    }
}

/// Whether it has `#[cfg(test)]` or `#[cfg(all(test, …))]`.
fn is_test_code(node: &impl ToTokens) -> bool {
    let leading_attributes = |input: ParseStream| {
        let attributes = Attribute::parse_outer(input)?;
        input.parse::<TokenStream>()?;
        Ok(attributes)
    };
    let attributes = leading_attributes.parse2(node.to_token_stream()).unwrap();
    attributes.iter().any(|attribute| {
        let text = attribute
            .meta
            .to_token_stream()
            .to_string()
            .replace(' ', "");
        text == "cfg(test)" || text.starts_with("cfg(all(test,")
    })
}
