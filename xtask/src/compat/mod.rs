//! `cargo xtask compat`: what worked with a release still works.
//!
//! The released flags and variables need no git, so ordinary tests guard them.

mod programs;

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cargo, output_of, root, run as run_command};

/// The commit of each release.
const RELEASES: &[&str] = &["d7052e7"];

/// The crates whose API is public.
const LIBRARIES: [&str; 2] = ["tokenspeed-kernel", "tokenspeed-bench"];

const SAMPLES: &str = "tokenspeed-tests/tests/samples";

pub fn run() -> Result<()> {
    for release in RELEASES {
        ensure_in_clone(release)?;

        eprintln!("The sample files of {release}");
        check_samples(release)?;

        eprintln!("The programs of {release}");
        programs::check(release)
            .with_context(|| format!("cannot compile the programs of release {release}"))?;

        eprintln!("The public API of {release}");
        check_api(release)?;
    }
    Ok(())
}

fn git() -> Command {
    let mut command = Command::new("git");
    command.current_dir(root());
    command
}

fn ensure_in_clone(release: &str) -> Result<()> {
    let commit = format!("{release}^{{commit}}");
    output_of(git().args(["rev-parse", "--quiet", "--verify", &commit])).with_context(|| {
        format!("this clone lacks release {release}; run `git fetch --unshallow`, or clone in full")
    })?;
    Ok(())
}

/// Tests read the samples, which proves nothing about a release's files once they are edited.
fn check_samples(release: &str) -> Result<()> {
    const ALL_BUT_ADDED: &str = "--diff-filter=a";

    let mut diff = git();
    diff.args(["diff", "--name-status", "--no-renames", ALL_BUT_ADDED]);
    diff.args([release, "--", SAMPLES]);
    let changes = output_of(&mut diff)?;

    ensure!(
        changes.is_empty(),
        "samples of release {release} were changed or deleted; restore them, and add new files instead:\n{}",
        changes.trim_end()
    );
    Ok(())
}

fn check_api(release: &str) -> Result<()> {
    output_of(&mut cargo("semver-checks --version"))
        .context("cargo-semver-checks is missing; `.ci/run` shows how to install it")?;

    // The type is stated so that no version number can allow a breaking change.
    // Other features stay off because the `cuda-*` features exclude each other.
    let mut command = cargo("semver-checks --release-type minor --default-features");
    command.args(["--baseline-rev", release]);
    for library in LIBRARIES {
        command.args(["--package", library]);
    }
    run_command(&mut command)
}
