//! Compiles a release's examples and test programs against today's libraries.
//!
//! This finds what cargo-semver-checks cannot see: changed types, and changed macros.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use toml::{Table, Value};

use super::{LIBRARIES, git};
use crate::{cargo, root, run, target_dir};

/// The packages that use the libraries as an application does.
const APPLICATIONS: [&str; 3] = [
    "examples/llama",
    "examples/outside-crate",
    "tokenspeed-tests",
];

pub fn check(release: &str) -> Result<()> {
    let workspace = target_dir().join("compat").join(release);
    extract(release, &workspace)?;

    edit_manifest(&workspace, adapt_workspace)?;
    for application in APPLICATIONS {
        edit_manifest(&workspace.join(application), adapt_application)?;
    }
    for library in LIBRARIES {
        edit_manifest(&workspace.join(library), |manifest| {
            adapt_library(manifest, library)
        })?;
    }

    // Today's versions, so that what the workspace has built is reused.
    fs::copy(root().join("Cargo.lock"), workspace.join("Cargo.lock"))?;

    let mut check = cargo("check --workspace --bins --examples --features llama/text");
    check.arg("--manifest-path");
    check.arg(workspace.join("Cargo.toml"));
    run(&mut check)
}

/// Extracts the applications whole, and of each library only the manifest and the examples.
fn extract(release: &str, folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)?;
    let tarball = folder.join("release.tar");

    let mut archive = git();
    archive.args(["archive", "--output"]).arg(&tarball);
    archive.args([release, "Cargo.toml"]).args(APPLICATIONS);
    for library in LIBRARIES {
        archive.arg(format!("{library}/Cargo.toml"));
        archive.arg(format!("{library}/examples"));
    }
    run(&mut archive)?;

    let mut unpack = Command::new("tar");
    unpack.current_dir(folder).arg("-xf").arg(&tarball);
    run(&mut unpack)
}

fn edit_manifest(folder: &Path, edit: impl FnOnce(&mut Table) -> Result<()>) -> Result<()> {
    let path = folder.join("Cargo.toml");
    let mut manifest: Table = fs::read_to_string(&path)?.parse()?;
    edit(&mut manifest).with_context(|| format!("cannot adapt {}", path.display()))?;
    Ok(fs::write(&path, manifest.to_string())?)
}

fn adapt_workspace(manifest: &mut Table) -> Result<()> {
    let workspace = section(manifest, "workspace")?;
    let members = [APPLICATIONS.as_slice(), &LIBRARIES].concat();
    workspace.insert("members".into(), members.into());
    use_todays_libraries(section(workspace, "dependencies")?);
    Ok(())
}

fn adapt_application(manifest: &mut Table) -> Result<()> {
    // The outside crate is a workspace of its own, and here becomes a member.
    manifest.remove("workspace");
    manifest.remove("profile");
    use_todays_libraries(section(manifest, "dependencies")?);
    Ok(())
}

/// Turns a library into a package of its examples, which depends on today's library.
fn adapt_library(manifest: &mut Table, library: &str) -> Result<()> {
    let name = format!("{library}-examples");
    section(manifest, "package")?.insert("name".into(), name.into());
    manifest.remove("features");

    let dependencies = section(manifest, "dependencies")?;
    dependencies.remove("tokenspeed-macros");
    let dependency = Table::from_iter([("path".into(), todays_path(library))]);
    dependencies.insert(library.into(), dependency.into());
    Ok(())
}

fn use_todays_libraries(dependencies: &mut Table) {
    for library in LIBRARIES {
        if let Some(Value::Table(dependency)) = dependencies.get_mut(library)
            && dependency.contains_key("path")
        {
            dependency.insert("path".into(), todays_path(library));
            dependency.remove("version");
        }
    }
}

fn todays_path(library: &str) -> Value {
    root().join(library).display().to_string().into()
}

fn section<'a>(table: &'a mut Table, name: &str) -> Result<&'a mut Table> {
    table
        .get_mut(name)
        .and_then(Value::as_table_mut)
        .with_context(|| format!("it has no table `{name}`"))
}
