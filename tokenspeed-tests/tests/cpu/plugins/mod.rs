//! Users' plugins, run in this process.

mod groups;
mod queries;
mod systems;

use std::{cell::RefCell, rc::Rc};

use tokenspeed_bench::{
    App, CaseResult, DefaultPlugins, Plugin, Stage,
    ecs::Res,
    plugins::{self, Results},
};

/// Two tasks, with M of 1 and 2.
const TWO_PROBLEMS: &str =
    "--device cpu --op gemm.mm --dtype fp32 --shapes M=1,N=3,K=8;M=2,N=3,K=8";

/// What systems saw, for the test to read afterwards.
struct Log<T>(Rc<RefCell<Vec<T>>>);

impl<T> Log<T> {
    /// The log, and a function that adds to it.
    fn new() -> (Self, impl Fn(T) + Clone) {
        let entries = Rc::new(RefCell::new(Vec::new()));
        let log = Self(entries.clone());
        (log, move |entry| entries.borrow_mut().push(entry))
    }

    fn entries(self) -> Vec<T> {
        self.0.take()
    }
}

/// The default plugins, printing no tables.
fn quiet_app() -> App {
    app_with(DefaultPlugins.disable(plugins::tables))
}

fn app_with(plugins: impl Plugin) -> App {
    let mut app = App::new();
    app.add_plugins(plugins);
    app
}

struct Run {
    status: u8,
    results: Vec<CaseResult>,
}

impl Run {
    /// Asserts that the run failed, and that every case has this in its reason.
    fn all_failed_with(&self, words: &str) {
        assert_eq!(self.status, 1);
        assert!(!self.results.is_empty());
        for result in &self.results {
            let reason = result.reason.as_deref().unwrap_or_default();
            assert!(reason.contains(words), "{reason:?} lacks {words:?}");
        }
    }
}

/// Runs a command with its flags on [`TWO_PROBLEMS`].
fn run(app: &mut App, command: &str) -> Run {
    let (log, record) = Log::new();
    app.add_systems(Stage::Finish, move |results: Res<Results>| {
        results.0.iter().cloned().for_each(&record);
    });
    let status = app.run_from(format!("bench {command} {TWO_PROBLEMS}").split_whitespace());
    let results = log.entries();
    Run { status, results }
}
