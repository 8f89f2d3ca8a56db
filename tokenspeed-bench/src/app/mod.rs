//! The application: plugins add flags, commands and systems, and a runner calls them.

mod components;
pub mod ecs;
mod group;
mod interrupt;
mod resources;
mod runner;
mod supervisor;
mod task;
mod worker;
mod world;

use std::{any::TypeId, collections::HashSet, ffi::OsString, process::ExitCode, sync::OnceLock};

use clap::{ArgMatches, Command};
pub use components::Components;
use ecs::IntoSystems;
pub use group::PluginGroup;
pub use task::{Case, Status, Task};
pub use worker::restart_timeout;
pub(crate) use world::ReservedStdout;
pub use world::{InProcess, World};

use crate::{Result, terminal};

/// The command's name, where the process's own is that of an interpreter.
static SCRIPT: OnceLock<OsString> = OnceLock::new();

/// What the user typed to start the bench.
pub(crate) fn program_name() -> OsString {
    let name = SCRIPT.get().cloned().or_else(|| std::env::args_os().next());
    name.unwrap_or_default()
}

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
type Handler = Box<dyn Fn(&ArgMatches) -> Result<()>>;

const EXIT_STATUS_HELP: &str = "Exit status: 0 on success; 1 if a kernel is wrong or fails, or \
                                nothing matches; 2 for bad usage or input.";

/// A struct of flags.
#[derive(Clone, Copy)]
struct FlagSet {
    id: TypeId,
    add_to_command: fn(Command) -> Command,
    insert_as_resource: fn(&mut World) -> Result<()>,
}

impl FlagSet {
    fn of<F: clap::Args + 'static>() -> Self {
        Self {
            id: TypeId::of::<F>(),
            add_to_command: F::augment_args,
            insert_as_resource: |world| world.flags::<F>().map(|flags| world.insert(flags)),
        }
    }
}

/// The benchmark's command line.
#[derive(Default)]
pub struct App {
    systems: Vec<(Stage, System)>,
    /// Each with the one command that it is for, if not for all.
    flags: Vec<(Option<String>, FlagSet)>,
    /// Without a handler, a command runs the stages.
    commands: Vec<(Command, Option<Handler>)>,
    examples: Vec<String>,
    /// The plugins of [`App::add_plugin_once`].
    shared_plugins: HashSet<TypeId>,
    /// What was wrong in the calls that built it. They have no result, so `run` reports it.
    mistakes: Vec<String>,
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

    /// Adds a plugin that several others need, unless an earlier call has.
    pub fn add_plugin_once<P: Plugin + 'static>(&mut self, plugin: P) -> &mut Self {
        if self.shared_plugins.insert(TypeId::of::<P>()) {
            plugin.build(self);
        }
        self
    }

    /// Adds a [function of system parameters](ecs) to a stage, or a tuple of them. An error in a
    /// per-task stage fails that task's cases, and the run goes on.
    pub fn add_systems<Marker>(
        &mut self,
        stage: Stage,
        systems: impl IntoSystems<Marker>,
    ) -> &mut Self {
        let systems = systems.into_systems().into_runnables();
        self.systems.extend(systems.map(|system| (stage, system)));
        self
    }

    /// As [`add_systems`](Self::add_systems), for one function of the world alone.
    pub fn add_system(
        &mut self,
        stage: Stage,
        system: impl FnMut(&mut World) -> Result<()> + 'static,
    ) -> &mut Self {
        self.systems.push((stage, Box::new(system)));
        self
    }

    /// Adds flags to every command that runs the stages. Systems read them as the resource `F`.
    pub fn add_flags<F: clap::Args + 'static>(&mut self) -> &mut Self {
        self.flags.push((None, FlagSet::of::<F>()));
        self
    }

    /// Adds flags to one command that runs the stages.
    pub fn add_flags_to<F: clap::Args + 'static>(&mut self, command: &str) -> &mut Self {
        self.flags.push((Some(command.into()), FlagSet::of::<F>()));
        self
    }

    /// Adds a subcommand that runs the stages. Systems tell it by [`ecs::in_command`].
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

    /// Adds a line to the examples in `--help`.
    pub(crate) fn add_example(&mut self, line: &str) -> &mut Self {
        self.examples.push(line.into());
        self
    }

    /// Runs the process's command line. Call it early in `main`: a worker starts there too.
    pub fn run(&mut self) -> ExitCode {
        let args: Vec<_> = std::env::args_os().collect();
        self.dispatch(&args, Some(&args)).into()
    }

    /// As [`run`](Self::run), in an interpreter that has loaded the bench as a library. `script` is how
    /// to start it again in a shell, and a worker is started with the interpreter's own `process_args`.
    #[doc(hidden)]
    pub fn run_in_interpreter(
        &mut self,
        script: OsString,
        args: &[OsString],
        process_args: &[OsString],
    ) -> u8 {
        SCRIPT.get_or_init(|| script);
        self.dispatch(args, Some(process_args))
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
        let args: Vec<_> = args.into_iter().map(Into::into).collect();
        self.dispatch(&args, None)
    }

    /// Each set once, however often it was added.
    fn flags_of(&self, command: &str) -> Vec<FlagSet> {
        let added = self
            .flags
            .iter()
            .filter(|(only, _)| only.as_ref().is_none_or(|only| only == command))
            .map(|(_, set)| *set);
        let mut seen = HashSet::new();
        added
            .chain([FlagSet::of::<runner::Flags>()])
            .filter(|set| seen.insert(set.id))
            .collect()
    }

    fn after_help(&self) -> String {
        if self.examples.is_empty() {
            return EXIT_STATUS_HELP.into();
        }
        let examples = self.examples.join("\n  ");
        format!("Examples:\n  {examples}\n\n{EXIT_STATUS_HELP}")
    }

    fn run_stages(
        &mut self,
        command: &str,
        matches: &ArgMatches,
        worker_args: Option<&[OsString]>,
    ) -> Result<u8> {
        let flag_sets = self.flags_of(command);
        let flag_types = flag_sets.iter().map(|set| set.id).collect();
        let mut world = World::new(command, matches.clone(), flag_types);
        for set in flag_sets {
            (set.insert_as_resource)(&mut world)?;
        }
        runner::run(&mut self.systems, world, worker_args)
    }

    fn with_run_flags(&self, name: &str, command: Command) -> Command {
        let about = command.get_about().cloned().unwrap_or_default();
        let command = self.flags_of(name).iter().fold(command, |command, set| {
            (set.add_to_command)(command.next_help_heading(None))
        });
        command
            .about(about)
            .long_about(None)
            .args_override_self(true)
    }

    fn dispatch(&mut self, args: &[OsString], worker_args: Option<&[OsString]>) -> u8 {
        if !self.mistakes.is_empty() {
            let error = crate::Error::usage(self.mistakes.join("; "));
            terminal::remark("error", &error);
            return error.exit_status();
        }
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
        let matches = match root
            .after_help(self.after_help())
            .try_get_matches_from(args)
        {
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
            _ => self.run_stages(name, matches, worker_args),
        };
        outcome.unwrap_or_else(|error| {
            terminal::remark("error", &error);
            error.exit_status()
        })
    }
}
