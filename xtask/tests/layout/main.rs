//! Each part of the source tree imports only what lies below it, and holds no generated file.

mod imports;
mod modules;
mod paths;

use std::path::Path;

use imports::{Crate, ROOT};
use walkdir::{DirEntry, WalkDir};

/// The top-level modules of `tokenspeed-kernel`, from the bottom.
/// A module may import those of its own layer and of the layers before it.
const KERNEL_LAYERS: &[&[&str]] = &[
    &[
        "dtype", "shape", "call", "error", "rank", "output", "fork", "intern", "loader", "sync",
    ],
    &["cuda"],
    &["device"],
    &["tensor"],
    &["recording"],
    &["op"],
    &["registry"],
    &["selection"],
    &["launch"],
    &["ops"],
    &["__private", ROOT],
];

const GENERATED_SUFFIXES: [&str; 2] = [".ptx", ".ptx.gz"];

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn layer_of(part: &str) -> usize {
    KERNEL_LAYERS
        .iter()
        .position(|layer| layer.contains(&part))
        .unwrap_or_else(|| panic!("the module `{part}` has no place in KERNEL_LAYERS"))
}

#[track_caller]
fn assert_none(problem: &str, offenders: impl Iterator<Item = impl ToString>) {
    let lines: Vec<_> = offenders.map(|offender| offender.to_string()).collect();
    assert!(lines.is_empty(), "{problem}:\n{}", lines.join("\n"));
}

#[test]
fn each_part_of_the_kernel_crate_imports_only_what_lies_below_it() {
    let kernel = Crate::read(&workspace().join("tokenspeed-kernel"));
    for part in kernel.parts() {
        layer_of(part);
    }

    let imports = kernel.imports().into_iter();
    let upward = imports.filter(|import| layer_of(&import.imported) > layer_of(&import.importer));
    assert_none("these imports point upward", upward);
}

#[test]
fn each_recorder_depends_on_the_core_alone_and_no_files_on_each_other() {
    let kernel = Crate::read(&workspace().join("tokenspeed-kernel"));
    let mut uses = modules::uses(&kernel);
    uses.retain(|module, _| module.starts_with("recording"));
    assert!(uses["recording::api::scope"].contains("recording::profiling::threads"));

    let folder_of = |module: &str| {
        let inside = module.strip_prefix("recording::")?;
        inside.split("::").next().map(String::from)
    };
    let mut sideways = Vec::new();
    for (module, used) in &uses {
        let Some(own) = folder_of(module).filter(|own| own != "api" && own != "megakernel") else {
            continue;
        };
        let others = used.iter().filter_map(|used| folder_of(used));
        let others = others.filter(|other| *other != own && other != "core");
        sideways.extend(others.map(|other| format!("{module} uses {other}")));
    }
    assert_none("these depend on more than the core", sideways.iter());

    let circles = modules::in_circles(uses).into_iter();
    let circles = circles.map(|(module, used)| format!("{module} uses {used:?}"));
    assert_none("these use one another", circles);
}

#[test]
fn the_app_of_the_bench_imports_no_plugin() {
    let bench = Crate::read(&workspace().join("tokenspeed-bench"));
    assert!(bench.parts().contains("app"));
    assert!(bench.parts().contains("plugins"));

    // Verdicts, timings and results belong to plugins too.
    let below_the_app = ["app", "error", "flag_values", "gpu", "stdio", "terminal"];
    let imports = bench.imports().into_iter();
    let of_plugins = imports
        .filter(|import| import.importer == "app")
        .filter(|import| !below_the_app.contains(&import.imported.as_str()));
    assert_none("the app imports plugins", of_plugins);
}

#[test]
fn no_source_folder_holds_a_generated_file() {
    let is_build_folder = |entry: &DirEntry| entry.depth() > 0 && entry.file_name() == "target";
    let entries = WalkDir::new(workspace())
        .into_iter()
        .filter_entry(|entry| !is_build_folder(entry));

    let mut generated = Vec::new();
    for entry in entries.map(Result::unwrap) {
        let path = entry.path().strip_prefix(workspace()).unwrap();
        let name = entry.file_name().to_string_lossy();
        let is_in_sources = path.iter().any(|folder| folder == "src");
        let is_generated = GENERATED_SUFFIXES.iter().any(|end| name.ends_with(end));
        if is_in_sources && is_generated {
            generated.push(path.display().to_string());
        }
    }
    assert_none("these files are generated", generated.iter());
}
