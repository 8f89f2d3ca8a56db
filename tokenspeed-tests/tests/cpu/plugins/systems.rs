//! Resources, flags and run conditions.

use tokenspeed_bench::{
    Error, Result, Stage, Task, Workbench, World, clap,
    ecs::{Commands, IntoSystems, Local, Res, ResMut, Single, in_command, not, resource_exists},
};

use super::{Log, quiet_app, run};

struct Total(usize);

#[derive(clap::Args)]
struct StepFlag {
    #[arg(long)]
    step: usize,
}

fn start_total(mut commands: Commands) {
    commands.insert_resource(Total(0));
}

#[test]
fn flags_resources_and_locals_are_kept_between_tasks() {
    fn add(flag: Res<StepFlag>, mut total: ResMut<Total>, mut runs: Local<usize>) {
        *runs += 1;
        total.0 += flag.step * *runs;
    }
    let (log, record) = Log::new();
    let mut app = quiet_app();
    app.add_flags::<StepFlag>()
        .add_systems(Stage::Startup, start_total)
        .add_systems(
            Stage::Report,
            (add, move |total: Res<Total>| record(total.0)),
        );
    assert_eq!(run(&mut app, "verify --step 5").status, 0);
    assert_eq!(log.entries(), [5, 15]);
}

#[test]
fn a_task_resource_ends_with_its_task() {
    let (log, record) = Log::new();
    let look = move |total: Option<Res<Total>>| record(total.is_some());
    let start = |mut commands: Commands| commands.insert_task_resource(Total(0));
    let mut app = quiet_app();
    app.add_systems(Stage::Prepare, (look.clone(), start, look));
    assert_eq!(run(&mut app, "verify").status, 0);
    assert_eq!(log.entries(), [false, true, false, true]);
}

#[test]
fn a_missing_resource_names_itself_and_the_system() {
    fn needs_total(_: Res<Total>) {}
    let mut app = quiet_app();
    app.add_systems(Stage::Verify, needs_total);
    run(&mut app, "verify").all_failed_with(
        "needs_total cannot run: no plugin has inserted the resource cpu::plugins::systems::Total",
    );
}

#[test]
fn borrows_that_conflict_are_an_error_and_the_resource_survives() {
    fn through_the_world(world: &mut World, _: Res<Total>) -> Result<()> {
        world.get_mut::<Total>().map(drop)
    }
    for conflict in [
        (|_: Res<Total>, _: ResMut<Total>| {}).into_systems(),
        (|_: ResMut<Total>, _: Option<Res<Total>>| {}).into_systems(),
        (|_: ResMut<Total>, _: ResMut<Total>| {}).into_systems(),
        through_the_world.into_systems(),
    ] {
        let (log, record) = Log::new();
        let mut app = quiet_app();
        app.add_systems(Stage::Startup, start_total)
            .add_systems(Stage::Verify, conflict)
            .add_systems(Stage::Finish, move |total: ResMut<Total>| record(total.0));
        run(&mut app, "verify").all_failed_with("Total twice, once to change it");
        assert_eq!(log.entries(), [0]);
    }
}

#[test]
fn a_panic_gives_the_resource_back() {
    fn count_and_panic(mut total: ResMut<Total>) {
        total.0 += 1;
        panic!("on purpose");
    }
    let (log, record) = Log::new();
    let mut app = quiet_app();
    app.add_systems(Stage::Startup, start_total)
        .add_systems(Stage::Verify, count_and_panic)
        .add_systems(Stage::Finish, move |total: Res<Total>| record(total.0));
    run(&mut app, "verify").all_failed_with("panicked: on purpose");
    assert_eq!(log.entries(), [2]);
}

#[test]
fn conditions_decide_which_systems_run() {
    let (log, record) = Log::new();
    let say = |word: &'static str| {
        let record = record.clone();
        move || record(word)
    };
    let has_two_rows = |task: Single<&Task>| task.problem.shape.size("M").unwrap() == 2;
    let is_positive = |total: Res<Total>| total.0 > 0;
    let mut app = quiet_app();
    app.add_systems(
        Stage::Verify,
        (
            say("verify").run_if(in_command("verify")),
            say("tune").run_if(in_command("tune")),
            say("no total").run_if(not(resource_exists::<Total>)),
            // The second condition would fail if it were asked.
            say("total")
                .run_if(resource_exists::<Total>)
                .run_if(is_positive),
            (say("two"), say("rows")).run_if(has_two_rows),
        )
            .run_if(resource_exists::<Workbench>),
    );
    assert_eq!(run(&mut app, "verify").status, 0);
    assert_eq!(
        log.entries(),
        ["verify", "no total", "verify", "no total", "two", "rows"]
    );
}

#[test]
fn at_finish_an_error_does_not_stop_the_rest_of_its_tuple() {
    let (log, record) = Log::new();
    let refuse = || Err(Error::usage("on purpose"));
    let mut app = quiet_app();
    app.add_systems(
        Stage::Finish,
        (refuse, move || record("ran")).run_if(in_command("verify")),
    );
    assert_eq!(run(&mut app, "verify").status, 2);
    assert_eq!(log.entries(), ["ran"]);
}
