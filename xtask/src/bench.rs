//! `cargo xtask bench`.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::{build_and_become, cargo, output_of, root, target_dir};

pub fn run(args: Vec<OsString>) -> Result<()> {
    let (crates, args) = split_with(args)?;
    let mut build = cargo("build --release");
    if crates.is_empty() {
        build.args(["--package", "tokenspeed-bench"]);
    } else {
        build.arg("--manifest-path").arg(write_runner(&crates)?);
    }
    build_and_become(&mut build, args)
}

/// The paths given to `--with`, and all other arguments.
fn split_with(args: Vec<OsString>) -> Result<(Vec<PathBuf>, Vec<OsString>)> {
    let (mut crates, mut rest, mut args) = (Vec::new(), Vec::new(), args.into_iter());
    while let Some(arg) = args.next() {
        match arg.to_str().and_then(|arg| arg.strip_prefix("--with=")) {
            Some(path) => crates.push(path.into()),
            None if arg == "--with" => crates.push(
                args.next()
                    .context("--with needs the path of a crate")?
                    .into(),
            ),
            None => rest.push(arg),
        }
    }
    Ok((crates, rest))
}

/// Writes a crate that links the benchmark and each of `crates`, and returns its manifest.
fn write_runner(crates: &[PathBuf]) -> Result<PathBuf> {
    // A JSON string is a TOML string too.
    let mut dependencies = format!(
        "tokenspeed-bench = {{ path = {} }}\n",
        json!(root().join("tokenspeed-bench"))
    );
    let (mut main, mut patches, mut linked) =
        (String::new(), std::collections::BTreeSet::new(), Vec::new());
    for path in crates {
        let (folder, package) = package_at(path)?;
        if linked.contains(&folder) {
            continue;
        }
        dependencies += &format!(
            "linked_{} = {{ package = {}, path = {} }}\n",
            linked.len(),
            package["name"],
            json!(folder)
        );
        main += &format!("use linked_{} as _;\n", linked.len());
        patches.extend(source_of_kernel_crate(&folder, &package)?);
        linked.push(folder);
    }
    let mut manifest = format!(
        "[package]\nname = \"tokenspeed-bench-with\"\nedition = \"2024\"\n\n[dependencies]\n{dependencies}\n\
         [workspace]\n\n[profile.release]\nstrip = \"debuginfo\"\n"
    );
    for source in patches {
        manifest += &format!(
            "\n[patch.{}]\ntokenspeed-kernel = {{ path = {} }}\n",
            json!(source),
            json!(root().join("tokenspeed-kernel"))
        );
    }
    main += "\nfn main() -> std::process::ExitCode {\n    tokenspeed_bench::main()\n}\n";

    let runner = target_dir().join("bench-with");
    fs::create_dir_all(runner.join("src"))?;
    for (name, text) in [("Cargo.toml", manifest), ("src/main.rs", main)] {
        if fs::read_to_string(runner.join(name)).ok().as_ref() != Some(&text) {
            fs::write(runner.join(name), text)?;
        }
    }
    // The workspace's versions, so that what it has built is reused.
    fs::copy(root().join("Cargo.lock"), runner.join("Cargo.lock"))?;
    Ok(runner.join("Cargo.toml"))
}

fn package_at(path: &Path) -> Result<(PathBuf, Value)> {
    let given = if path.ends_with("Cargo.toml") {
        path.to_owned()
    } else {
        path.join("Cargo.toml")
    };
    let manifest = given
        .canonicalize()
        .with_context(|| format!("--with: cannot read {}", given.display()))?;
    let metadata: Value = serde_json::from_str(&output_of(
        cargo("metadata --no-deps --format-version 1 --manifest-path").arg(&manifest),
    )?)?;
    let package =
        list(&metadata["packages"]).find(|package| package["manifest_path"] == json!(manifest));
    let package = package.with_context(|| {
        format!(
            "--with: {} is a workspace; name one of its crates",
            path.display()
        )
    })?;
    let is_library = list(&package["targets"])
        .flat_map(|target| list(&target["kind"]))
        .any(|kind| kind == "lib" || kind == "rlib");
    ensure!(
        is_library,
        "--with: {} has no library to link; move its kernels to src/lib.rs",
        path.display()
    );
    Ok((manifest.with_file_name(""), package.clone()))
}

/// A second copy of `tokenspeed-kernel` would have a registry of its own, which the benchmark cannot
/// see. Returns the source to patch, if the crate takes it from git or a registry.
fn source_of_kernel_crate(folder: &Path, package: &Value) -> Result<Option<String>> {
    let Some(dependency) =
        list(&package["dependencies"]).find(|dependency| dependency["name"] == "tokenspeed-kernel")
    else {
        return Ok(None);
    };
    if let Some(path) = dependency["path"].as_str() {
        if Path::new(path).canonicalize().ok()
            != root().join("tokenspeed-kernel").canonicalize().ok()
        {
            bail!(
                "--with: {} uses the tokenspeed-kernel at {path}; run `cargo xtask bench` in that checkout",
                folder.display()
            );
        }
        return Ok(None);
    }
    let git_url = dependency["source"]
        .as_str()
        .and_then(|source| source.strip_prefix("git+")?.split(['?', '#']).next());
    Ok(Some(git_url.unwrap_or("crates-io").into()))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_is_taken_out_in_both_spellings() {
        let args = |text: &str| text.split(' ').map(OsString::from).collect::<Vec<_>>();
        let (crates, rest) = split_with(args("list --with a --json --with=b")).unwrap();
        assert_eq!(
            (crates, rest),
            (vec!["a".into(), "b".into()], args("list --json"))
        );
        assert!(split_with(args("--with")).is_err());
    }
}
