//! Gathering the results of the run.

use tokenspeed_kernel::DeviceInfo;

use crate::{
    App, CaseResult, Stage, Task,
    ecs::{Commands, Res, ResMut, Single},
};

/// The resource with the results of the tasks that have been reported so far.
#[derive(Debug, Default)]
pub struct Results(pub Vec<CaseResult>);

/// Gathers [`Results`] at `Report`. A plugin that reads them adds this one, if it is missing.
pub fn results(app: &mut App) {
    app.add_plugin_once(|app: &mut App| {
        app.add_systems(Stage::Startup, start)
            .add_systems(Stage::Report, gather);
    });
}

fn start(mut commands: Commands) {
    commands.insert_resource(Results::default());
}

fn gather(task: Single<&Task>, device: Res<DeviceInfo>, mut results: ResMut<Results>) {
    results.0.extend(CaseResult::of_task(&task, &device));
}
