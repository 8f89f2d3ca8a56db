//! `cargo xtask`: the workspace's own commands.

mod bench;
mod ci;
mod compat;
mod dist;
mod llama;
mod ptx;
mod toolchain;

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = None)]
enum Task {
    /// Build the benchmark in release and run it. `--with PATH` also links the kernels of that crate
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Build the Llama example in release and run it
    #[command(disable_help_flag = true)]
    Llama {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Compile the .cu sources to PTX, and report registers and spills
    Ptx(ptx::Args),
    /// Gather the benchmark, examples and GPU tests for a host that has no Rust
    Dist(dist::Args),
    /// Check that the API, programs and sample files of each release still work
    Compat,
    /// Run every check that CI runs
    Ci,
}

fn main() -> ExitCode {
    let (outcome, failure) = match Task::parse() {
        Task::Bench { args } => (bench::run(args), 2),
        Task::Llama { args } => (llama::run(args), 2),
        Task::Ptx(args) => (ptx::run(&args), 1),
        Task::Dist(args) => (dist::run(&args), 1),
        Task::Compat => (compat::run(), 1),
        Task::Ci => (ci::run(), 1),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            failure.into()
        },
        |()| ExitCode::SUCCESS,
    )
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is inside the workspace")
}

fn target_dir() -> std::path::PathBuf {
    std::env::var_os("CARGO_TARGET_DIR")
        .and_then(|dir| std::path::absolute(dir).ok())
        .unwrap_or_else(|| root().join("target"))
}

/// Cargo in the workspace's root, with arguments that hold no spaces.
fn cargo(args: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command
        .current_dir(root())
        .env("CARGO_TARGET_DIR", target_dir())
        .args(args.split_whitespace());
    command
}

fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{} failed ({status})", describe(command));
    Ok(())
}

/// Runs the command and returns its standard output.
fn output_of(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(std::process::Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start {command:?}"))?;
    ensure!(
        output.status.success(),
        "{} failed ({})",
        describe(command),
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program())
        .file_name()
        .unwrap_or_default();
    let words: Vec<_> = [program]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .collect();
    format!("`{}`", words.join(" "))
}

/// Runs a cargo build, and returns cargo's message about each executable.
fn build_executables(command: &mut Command) -> Result<Vec<serde_json::Value>> {
    let messages = output_of(command.arg("--message-format=json-render-diagnostics"))?;
    let messages = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    Ok(messages
        .filter(|message| message["executable"].is_string())
        .collect())
}

/// Builds a program and runs it in our place, so that signals and the exit status are its own.
fn build_and_become(build: &mut Command, args: Vec<OsString>) -> Result<()> {
    let built = build_executables(build)?;
    let program = built
        .last()
        .and_then(|message| message["executable"].as_str())
        .context("cargo built no executable")?;
    Err(Command::new(program).args(args).exec()).with_context(|| format!("cannot start {program}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Task, clap::Error> {
        Task::try_parse_from(["xtask"].into_iter().chain(line.split(' ')))
    }

    #[test]
    fn the_released_commands_keep_their_flags_and_defaults() -> Result<()> {
        assert!(matches!(parse("ci")?, Task::Ci));

        let passed_on = ["--help", "-h", "--with", "a"];
        let flags = passed_on.join(" ");
        let bench = parse(&format!("bench {flags}"))?;
        let llama = parse(&format!("llama {flags}"))?;
        assert!(matches!(bench, Task::Bench { args } if args == passed_on));
        assert!(matches!(llama, Task::Llama { args } if args == passed_on));

        for (line, check, folder) in [
            ("ptx", false, None),
            ("ptx --check", true, None),
            ("ptx --check kernels", true, Some(Path::new("kernels"))),
        ] {
            let Task::Ptx(args) = parse(line)? else {
                panic!("`{line}` is another command");
            };
            assert_eq!(args.check, check, "{line}");
            assert_eq!(args.folder.as_deref(), folder, "{line}");
        }

        for line in ["dist", "dist --out folder"] {
            assert!(matches!(parse(line)?, Task::Dist(_)), "{line}");
        }
        assert!(parse("dist --out").is_err());
        Ok(())
    }
}
