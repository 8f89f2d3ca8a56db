//! Entities, components and queries.

use serde::{Deserialize, Serialize};
use tokenspeed_bench::{
    Case, Error, Outcome, Result, Stage, Status, Task, Verdict, World,
    ecs::{Active, Commands, Entity, Query, Single, With, Without},
};

use super::{Log, quiet_app, run};

const KERNEL: &str = "cpu_dot_mm";

#[derive(Serialize, Deserialize)]
struct Count(usize);

/// It is written without its field, and so cannot be read.
#[derive(Serialize, Deserialize)]
struct Undecodable {
    #[serde(skip_serializing)]
    _field: u8,
}

fn rows(task: &Task) -> usize {
    task.problem.shape.size("M").unwrap()
}

fn count_on_one_kernel(cases: Query<(Entity, &Case)>, tasks: Query<&Task>, mut commands: Commands) {
    for (entity, case) in &cases {
        if case.kernel.name() == KERNEL {
            let task = tasks.get(entity.task()).unwrap();
            commands.entity(entity).insert(Count(rows(task)));
        }
    }
}

#[test]
fn a_query_sees_the_current_task_or_else_all() {
    let (log, record) = Log::new();
    let look = move |tasks: Query<&Task>| record(Vec::from_iter(tasks.iter().map(rows)));
    let mut app = quiet_app();
    for stage in [Stage::Startup, Stage::Plan, Stage::Report, Stage::Finish] {
        app.add_systems(stage, look.clone());
    }
    assert_eq!(run(&mut app, "verify").status, 0);
    assert_eq!(log.entries(), [&[][..], &[1, 2], &[1], &[2], &[1, 2]]);
}

#[test]
fn changes_through_a_query_reach_the_released_storage() {
    let (log, record) = Log::new();
    let mut app = quiet_app();
    app.add_systems(Stage::Plan, count_on_one_kernel)
        .add_systems(
            Stage::Verify,
            |mut counts: Query<(&mut Count, &Verdict)>| {
                for (count, _) in &mut counts {
                    count.0 *= 10;
                }
            },
        )
        .add_system(Stage::Report, move |world| {
            for case in &world.task()?.cases {
                if let Some(Count(count)) = case.components.get() {
                    record((case.kernel.name(), count));
                }
            }
            Ok(())
        });
    assert_eq!(run(&mut app, "verify").status, 0);
    assert_eq!(log.entries(), [(KERNEL, 10), (KERNEL, 20)]);
}

#[test]
fn filters_and_options_choose_the_entities() {
    fn remove_the_first(counts: Query<(Entity, &Count)>, mut commands: Commands) {
        let (first, _) = counts.iter().next().unwrap();
        commands.entity(first).remove::<Count>();
    }
    let (log, record) = Log::new();
    let look = move |all: Query<Option<&Count>>,
                     tasks: Query<Entity, With<Task>>,
                     with: Query<&Case, With<Count>>,
                     without: Query<Entity, (With<Case>, Without<Count>)>| {
        assert_eq!(all.len(), tasks.len() + with.len() + without.len());
        record((all.iter().flatten().count(), tasks.len(), with.len()));
    };
    let mut app = quiet_app();
    app.add_systems(
        Stage::Plan,
        (count_on_one_kernel, look.clone(), remove_the_first, look),
    );
    assert_eq!(run(&mut app, "verify").status, 0);
    assert_eq!(log.entries(), [(2, 2, 2), (1, 2, 1)]);
}

#[test]
fn a_status_skips_a_case() {
    fn skip_counted(mut statuses: Query<&mut Status, With<Count>>) {
        for status in &mut statuses {
            *status = Status::Skipped("not today".into());
        }
    }
    let none_is_active = |active: Query<&Count, Active>| assert!(active.is_empty());
    let mut app = quiet_app();
    app.add_systems(
        Stage::Plan,
        (count_on_one_kernel, skip_counted, none_is_active),
    );
    let finished = run(&mut app, "verify");
    assert_eq!(finished.status, 0);
    let results = finished.results.iter();
    let skipped = results.filter(|result| result.reason.as_deref() == Some("not today"));
    assert_eq!(
        Vec::from_iter(skipped.map(|result| &result.kernel)),
        [KERNEL; 2]
    );
}

#[test]
fn an_unchanged_copy_does_not_undo_a_failure() {
    fn fail_each(world: &mut World, mut cases: Query<(Entity, &mut Status)>) {
        for (entity, _) in &mut cases {
            world.attempt_on(entity, |_| Err::<(), _>(Error::failure("on purpose")));
        }
    }
    let mut app = quiet_app();
    app.add_systems(Stage::Verify, fail_each);
    run(&mut app, "verify").all_failed_with("on purpose");
}

#[test]
fn tasks_and_cases_are_spawned_and_despawned_at_plan() {
    fn move_first_task_to_the_end(tasks: Query<(Entity, &Task)>, mut commands: Commands) {
        let (entity, task) = tasks.iter().next().unwrap();
        commands.entity(entity).despawn();
        commands.spawn(task.clone());
    }
    fn keep_counted(others: Query<Entity, (With<Case>, Without<Count>)>, mut commands: Commands) {
        for entity in &others {
            commands.entity(entity).despawn();
        }
    }
    let mut app = quiet_app();
    app.add_systems(
        Stage::Plan,
        (
            count_on_one_kernel,
            move_first_task_to_the_end,
            keep_counted,
        ),
    );
    let results = run(&mut app, "verify").results;
    let cases = results.iter().map(|result| {
        let rows = result.shape.size("M").unwrap();
        (result.kernel.as_str(), rows, result.outcome)
    });
    assert_eq!(
        Vec::from_iter(cases),
        [(KERNEL, 2, Outcome::Passed), (KERNEL, 1, Outcome::Passed)]
    );

    let mut app = quiet_app();
    app.add_systems(Stage::Verify, keep_counted);
    run(&mut app, "verify").all_failed_with("cannot be despawned while tasks run");
    let mut app = quiet_app();
    app.add_systems(Stage::Verify, move_first_task_to_the_end);
    run(&mut app, "verify").all_failed_with("cannot be spawned while tasks run");
}

#[test]
fn a_single_needs_exactly_one() {
    let mut app = quiet_app();
    app.add_systems(Stage::Verify, |_: Single<&Count>| {});
    run(&mut app, "verify").all_failed_with("Count, and there are 0");

    let (log, record) = Log::new();
    let look = move |task: Option<Single<&Task>>| record(task.map(|task| rows(&task)));
    let mut app = quiet_app();
    app.add_systems(Stage::Plan, look.clone())
        .add_systems(Stage::Report, look);
    assert_eq!(run(&mut app, "verify").status, 0);
    assert_eq!(log.entries(), [None, Some(1), Some(2)]);
}

#[test]
fn a_component_that_does_not_decode_is_an_error_however_it_is_read() {
    fn spoil(task: Single<Entity, With<Task>>, mut commands: Commands) {
        commands.entity(*task).insert(Undecodable { _field: 1 });
    }
    fn by_get(world: &mut World) -> Result<()> {
        world.task()?.components.get::<Undecodable>();
        Ok(())
    }
    let spoilt_app = || {
        let mut app = quiet_app();
        app.add_systems(Stage::Prepare, spoil);
        app
    };
    for app in [
        spoilt_app().add_systems(Stage::Verify, |_: Query<&Undecodable>| {}),
        spoilt_app().add_systems(Stage::Verify, |_: Query<Option<&mut Undecodable>>| {}),
        spoilt_app().add_systems(Stage::Verify, |_: Option<Single<&Undecodable>>| {}),
        spoilt_app().add_system(Stage::Verify, by_get),
    ] {
        run(app, "verify")
            .all_failed_with("cannot decode the component cpu::plugins::queries::Undecodable");
    }
    assert_eq!(
        run(
            spoilt_app().add_system(Stage::Finish, |world| {
                world.tasks[0].components.get::<Undecodable>();
                Ok(())
            }),
            "verify"
        )
        .status,
        1
    );
}

#[test]
fn a_verdict_that_does_not_decode_is_not_taken_for_none() {
    fn spoil_verdicts(world: &mut World) -> Result<()> {
        let garbage = serde_json::json!({ std::any::type_name::<Verdict>(): [1] });
        for case in &mut world.task_mut()?.cases {
            case.components = serde_json::from_value(garbage.clone()).unwrap();
        }
        Ok(())
    }
    // Timing reads it next after `Verify`, and the results after `Measure`.
    for stage in [Stage::Verify, Stage::Measure] {
        let mut app = quiet_app();
        app.add_system(stage, spoil_verdicts);
        run(&mut app, "--bench-iters 3").all_failed_with("cannot decode the component");
    }
}
