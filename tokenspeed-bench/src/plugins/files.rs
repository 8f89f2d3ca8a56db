//! `--save` and `--export`.

use std::path::{Path, PathBuf};

use tokenspeed_kernel::{Rank, output::path_for_rank};

use super::{Results, VERIFY, results, shard::Shard};
use crate::{
    App, Error, Result, Stage, World,
    ecs::Res,
    files::{self, export, save::Save},
    terminal,
};

#[derive(clap::Args)]
#[group(id = "result-files")]
#[command(next_help_heading = "Files")]
struct Flags {
    /// Write the results with their samples and environment, for compare, merge and report
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write the results in the format of Python tokenspeed
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
}

/// The resource that lists the files which a run reads or writes, so that no output replaces one.
#[derive(Default)]
pub(super) struct InputFiles(pub Vec<PathBuf>);

/// Refuses an output that cannot be written, or that the run already reads or writes.
pub(super) fn claim_output(world: &mut World, path: PathBuf) -> Result<()> {
    let mut taken = world
        .get::<InputFiles>()
        .map(|inputs| inputs.0.clone())
        .unwrap_or_default();
    files::check_output(&path, &taken)?;
    taken.push(path);
    world.insert(InputFiles(taken));
    Ok(())
}

/// Without a launcher, `{rank}` in an output's path is the shard.
pub(super) fn with_shard(world: &World, path: &Path) -> PathBuf {
    let shard = world
        .get::<Shard>()
        .ok()
        .filter(|_| Rank::from_env().is_none());
    shard
        .zip(path.to_str())
        .map_or(path.into(), |(shard, text)| {
            text.replace("{rank}", &shard.index.to_string()).into()
        })
}

/// Where this process writes an output. Under a launcher each has files of its own.
pub(super) fn own_path(world: &World, path: &Path) -> PathBuf {
    path_for_rank(
        &with_shard(world, path),
        Rank::from_env().map(|rank| rank.index),
    )
}

/// Checks the output paths before the run, and writes them after it.
pub fn result_files(app: &mut App) {
    app.add_plugins(results)
        .add_flags::<Flags>()
        .add_example(
            "tokenspeed-bench --save new.json && tokenspeed-bench compare old.json new.json",
        )
        .add_systems(Stage::Plan, claim_paths)
        .add_systems(Stage::Finish, write);
}

fn claim_paths(world: &mut World, flags: Res<Flags>) -> Result<()> {
    if world.command() == VERIFY && flags.export.is_some() {
        return Err(Error::usage(
            "an export needs times, which verify does not take; use --save",
        ));
    }
    let mut paths = flags.save.iter().chain(&flags.export);
    paths.try_for_each(|path| claim_output(world, own_path(world, path)))
}

fn write(world: &mut World, flags: Res<Flags>, results: Res<Results>) -> Result<()> {
    let results = results.0.as_slice();
    if results.is_empty() && world.is_interrupted() {
        // An earlier run's file is worth more than an empty one.
        return Ok(());
    }
    let saved = flags.save.as_ref().map_or(Ok(()), |path| {
        files::write_json(&own_path(world, path), &Save::of(results))
    });
    let exported = flags.export.as_ref().map_or(Ok(()), |path| {
        files::write_json(&own_path(world, path), &export::of(results))
    });
    saved.and(exported).inspect_err(|_| rescue(results))
}

/// The disk filled up or went away during the run.
fn rescue(results: &[crate::CaseResult]) {
    let kept = tempfile::Builder::new()
        .prefix("tokenspeed-bench-")
        .suffix(".json")
        .tempfile()
        .ok()
        .and_then(|file| file.into_temp_path().keep().ok());
    if let Some(path) = kept.filter(|path| files::write_json(path, &Save::of(results)).is_ok()) {
        terminal::remark(
            "note",
            format_args!("the results are saved in {}", path.display()),
        );
    }
}
