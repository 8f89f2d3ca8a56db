//! The application: plugins add flags, commands and systems, and a runner calls them.

mod interrupt;
mod runner;
mod supervisor;
mod task;
mod worker;
mod world;

use std::{any::TypeId, ffi::OsString, process::ExitCode};

use clap::{ArgMatches, Command};
pub use task::{Case, Components, Status, Task};
pub(crate) use world::ReservedStdout;
pub use world::{InProcess, World};

use crate::{Result, terminal};

/// When a system runs. Within a stage, systems run in the order they were added.
///
/// `Prepare`, `Verify` and `Measure` run in a worker: the same program started again, so that a
/// crash costs one case. Only [`Components`] come back from it; resources stay where they were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Reads flags into resources. It runs in the main process and in each worker.
    Startup,
    /// Fills [`World::tasks`].
    Plan,
    /// Per task: makes its operands.
    Prepare,
    /// Per task: checks each case.
    Verify,
    /// Per task: times the cases.
    Measure,
    /// Per task, in the main process: shows its results.
    Report,
    /// Once at the end, after Ctrl-C too. Every system runs, even if an earlier one failed.
    Finish,
}

/// A feature. Any `fn(&mut App)` is one.
pub trait Plugin {
    /// Adds the feature's flags, commands and systems.
    fn build(&self, app: &mut App);
}

impl<F: Fn(&mut App)> Plugin for F {
    fn build(&self, app: &mut App) {
        self(app);
    }
}

type System = Box<dyn FnMut(&mut World) -> Result<()>>;
type AddFlags = fn(Command) -> Command;
type Handler = Box<dyn Fn(&ArgMatches) -> Result<()>>;

const EXAMPLES: &str = "\
Examples:
  tokenspeed-bench                                   every kernel, on default shapes
  tokenspeed-bench --op gemm.mm --dtype fp8 --shapes M=16,N=4096,K=4096
  tokenspeed-bench replay shapes.json --top 20       the shapes that a workload ran
  tokenspeed-bench tune shapes.json -o tuning.json   a table of the fastest kernels for them
  tokenspeed-bench --op mlp.decode --cycle-trace t.json && tokenspeed-bench summary t.json
  tokenspeed-bench --save new.json && tokenspeed-bench compare old.json new.json

Exit status: 0 on success; 1 if a kernel is wrong or fails, or nothing matches; 2 for bad usage or input.";

/// The benchmark's command line.
#[derive(Default)]
pub struct App {
    systems: Vec<(Stage, System)>,
    /// Each with the one command that it is for, if not for all.
    flags: Vec<(Option<String>, TypeId, AddFlags)>,
    /// Without a handler, a command runs the stages.
    commands: Vec<(Command, Option<Handler>)>,
}

impl App {
    /// The name of the run that has no subcommand.
    pub const DEFAULT_COMMAND: &'static str = "bench";

    /// An application with no plugins.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a plugin, or a group of them.
    pub fn add_plugins(&mut self, plugin: impl Plugin) -> &mut Self {
        plugin.build(self);
        self
    }

    /// Adds a system to a stage. An error in a per-task stage fails that task's cases, and the run goes on.
    pub fn add_system(
        &mut self,
        stage: Stage,
        system: impl FnMut(&mut World) -> Result<()> + 'static,
    ) -> &mut Self {
        self.systems.push((stage, Box::new(system)));
        self
    }

    /// Adds flags to every command that runs the stages. Read them with [`World::flags`].
    pub fn add_flags<F: clap::Args + 'static>(&mut self) -> &mut Self {
        self.flags.push((None, TypeId::of::<F>(), F::augment_args));
        self
    }

    /// Adds flags to one command that runs the stages.
    pub fn add_flags_to<F: clap::Args + 'static>(&mut self, command: &str) -> &mut Self {
        self.flags
            .push((Some(command.into()), TypeId::of::<F>(), F::augment_args));
        self
    }

    /// Adds a subcommand that runs the stages. Systems tell it by [`World::command`].
    pub fn add_run_command(&mut self, name: &'static str, about: &'static str) -> &mut Self {
        self.commands.push((Command::new(name).about(about), None));
        self
    }

    /// Adds a subcommand that is just this function of its own flags.
    pub fn add_command<F: clap::Args + 'static>(
        &mut self,
        name: &'static str,
        about: &'static str,
        handler: fn(F) -> Result<()>,
    ) -> &mut Self {
        let handler = move |matches: &ArgMatches| {
            handler(F::from_arg_matches(matches).map_err(crate::Error::usage)?)
        };
        self.commands.push((
            F::augment_args(Command::new(name))
                .about(about)
                .long_about(None),
            Some(Box::new(handler)),
        ));
        self
    }

    /// Runs the process's command line. Call it early in `main`: a worker starts there too.
    pub fn run(&mut self) -> ExitCode {
        self.dispatch(std::env::args_os().collect(), true).into()
    }

    /// Runs these arguments, the first of which is the program's name, all in this process.
    /// Returns the exit status.
    ///
    /// ```
    /// use tokenspeed_bench::{App, DefaultPlugins};
    /// let verify = |shape| App::new().add_plugins(DefaultPlugins).run_from(["bench", "verify", "--shapes", shape]);
    /// assert_eq!([verify("M=2,N=3,K=8"), verify("M=0,N=3,K=8")], [0, 2]);
    /// ```
    pub fn run_from(&mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
        self.dispatch(args.into_iter().map(Into::into).collect(), false)
    }

    fn flags_of(&self, command: &str) -> impl Iterator<Item = (TypeId, AddFlags)> {
        let added = self
            .flags
            .iter()
            .filter(move |(only, ..)| only.as_ref().is_none_or(|only| only == command));
        let own = (
            TypeId::of::<runner::Flags>(),
            <runner::Flags as clap::Args>::augment_args as AddFlags,
        );
        added.map(|&(_, flags, add)| (flags, add)).chain([own])
    }

    fn with_run_flags(&self, name: &str, command: Command) -> Command {
        let about = command.get_about().cloned().unwrap_or_default();
        let command = self.flags_of(name).fold(command, |command, (_, add)| {
            add(command.next_help_heading(None))
        });
        command
            .about(about)
            .long_about(None)
            .args_override_self(true)
    }

    fn dispatch(&mut self, args: Vec<OsString>, may_use_workers: bool) -> u8 {
        let root = Command::new("tokenspeed-bench")
            .about("Find, verify and time kernels")
            .version(env!("CARGO_PKG_VERSION"));
        let subcommands = self
            .commands
            .iter()
            .map(|(command, handler)| match handler {
                Some(_) => command.clone(),
                None => self.with_run_flags(command.get_name(), command.clone()),
            });
        let root = self
            .with_run_flags(Self::DEFAULT_COMMAND, root)
            .subcommands(subcommands)
            .args_conflicts_with_subcommands(true);
        let matches = match root.after_help(EXAMPLES).try_get_matches_from(&args) {
            Ok(matches) => matches,
            Err(error) => {
                let _ = error.print();
                return error.exit_code() as u8;
            }
        };
        let (name, matches) = matches
            .subcommand()
            .unwrap_or((Self::DEFAULT_COMMAND, &matches));
        let outcome = match self
            .commands
            .iter()
            .find(|(command, _)| command.get_name() == name)
        {
            Some((_, Some(handler))) => handler(matches).map(|()| 0),
            _ => {
                let world = World::new(
                    name,
                    matches.clone(),
                    self.flags_of(name).map(|(flags, _)| flags).collect(),
                );
                runner::run(&mut self.systems, world, may_use_workers.then_some(&args))
            }
        };
        outcome.unwrap_or_else(|error| {
            terminal::remark("error", &error);
            error.exit_status()
        })
    }
}
