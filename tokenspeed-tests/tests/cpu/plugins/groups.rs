//! Editing the default plugins, and adding commands.

use tokenspeed_bench::{
    App, DefaultPlugins, Outcome, Plugin, Stage, Timing, Verdict,
    ecs::{Entity, Query, With},
    plugins,
};

use super::{Log, TWO_PROBLEMS, app_with, quiet_app, run};
use crate::support::Sandbox;

#[test]
fn a_disabled_plugin_takes_its_systems_and_flags_along() {
    let untimed = || {
        app_with(
            DefaultPlugins
                .disable(plugins::tables)
                .disable(plugins::timing),
        )
    };
    let finished = run(&mut untimed(), "");
    assert_eq!(finished.status, 0);
    assert!(!finished.results.is_empty());
    for result in finished.results {
        assert_eq!((result.outcome, result.timing), (Outcome::Passed, None));
    }
    assert_eq!(run(&mut untimed(), "--bench-iters 3").status, 2);
}

#[test]
fn plugins_run_where_they_were_put() {
    let (log, record) = Log::new();
    let probe = |name: &'static str| {
        let record = record.clone();
        move |app: &mut App| {
            let record = record.clone();
            let look =
                move |judged: Query<Entity, With<Verdict>>| record((name, !judged.is_empty()));
            app.add_systems(Stage::Verify, look);
        }
    };
    let group = DefaultPlugins
        .replace(plugins::tables, probe("for the tables"))
        .add_after(plugins::verify, probe("after"))
        .add_before(plugins::verify, probe("before"))
        .add_after(plugins::tables, probe("after the tables"));
    assert_eq!(run(&mut app_with(group), "verify").status, 0);

    let one_task = [
        ("before", false),
        ("after", true),
        ("for the tables", true),
        ("after the tables", true),
    ];
    assert_eq!(log.entries(), one_task.repeat(2));
}

#[test]
fn naming_a_plugin_that_is_not_in_the_group_stops_the_run() {
    fn stranger(_: &mut App) {}
    for group in [
        DefaultPlugins.disable(stranger),
        DefaultPlugins.add_before(stranger, plugins::list),
        DefaultPlugins.add_after(stranger, plugins::list),
        DefaultPlugins.replace(stranger, plugins::list),
    ] {
        let finished = run(&mut app_with(group), "verify");
        assert_eq!((finished.status, finished.results.len()), (2, 0));
    }
}

#[test]
fn files_are_written_and_replayed_without_the_tables() {
    let sandbox = Sandbox::new();
    let save = sandbox.path("save.json");
    let finished = run(
        &mut quiet_app(),
        &format!("verify --save {}", save.display()),
    );
    let saved = sandbox.json("save.json")["results"]
        .as_array()
        .unwrap()
        .len();
    assert_eq!((finished.status, saved), (0, finished.results.len()));

    let capture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/capture.json");
    let flags = "--device cpu --top 1 --bench-iters 1 --warmup-iters 1".split(' ');
    let args = ["bench", "replay", capture].into_iter().chain(flags);
    assert_eq!(quiet_app().run_from(args), 0);
}

#[test]
fn a_set_of_ones_own_gathers_each_result_once() {
    let own_set = |app: &mut App| {
        use plugins::{device, exit_status, inputs, plan, result_files, tables, verify};
        for plugin in [
            device,
            plan,
            inputs,
            verify,
            tables,
            result_files,
            exit_status,
        ] {
            plugin.build(app);
        }
    };
    let own = run(&mut app_with(own_set), "verify");
    assert_eq!(own.status, 0);
    assert_eq!(
        own.results.len(),
        run(&mut quiet_app(), "verify").results.len()
    );
}

#[test]
fn a_users_command_is_planned_and_timed_when_it_asks() {
    let racing = || {
        let mut app = quiet_app();
        app.add_run_command("race", "Race")
            .add_plugins(plugins::plan_for("race"));
        app
    };
    let samples = |timing: Option<Timing>| timing.map(|timing| timing.samples_us.len());

    let untimed = run(&mut racing(), "race");
    let mut app = racing();
    app.add_plugins(plugins::timing_for("race"));
    let timed = run(&mut app, "race --bench-iters 7");
    for (finished, expected) in [(untimed, None), (timed, Some(7))] {
        assert_eq!(finished.status, 0);
        assert!(finished.results.len() >= TWO_PROBLEMS.split(';').count());
        for result in finished.results {
            assert_eq!(result.outcome, Outcome::Passed);
            assert_eq!(samples(result.timing), expected);
        }
    }
}
