//! Changes to the world that wait for the end of a system.

use std::{any::Any, collections::BTreeSet};

use serde::Serialize;

use super::{Entity, params::SystemParam};
use crate::{Error, Result, Task, World};

type Change = Box<dyn FnOnce(&mut World) -> Result<()>>;

/// Changes to entities and resources. They are made in order when the system returns.
pub struct Commands<'a>(&'a mut Queue);

impl Commands<'_> {
    /// Adds a task with its cases to the end of the run. Only [`Plan`](crate::Stage::Plan) may.
    pub fn spawn(&mut self, task: Task) {
        self.push(move |world| {
            if world.current.is_some() {
                return Err(Error::failure(
                    "a task cannot be spawned while tasks run; do it at Plan",
                ));
            }
            world.tasks.push(task);
            Ok(())
        });
    }

    /// Changes to one task or case.
    pub fn entity(&mut self, entity: Entity) -> EntityCommands<'_> {
        let commands = Commands(self.0);
        EntityCommands { commands, entity }
    }

    /// Stores the one resource of type `T`.
    pub fn insert_resource<T: Any>(&mut self, resource: T) {
        self.push(move |world| {
            world.insert(resource);
            Ok(())
        });
    }

    /// Stores a resource until the current task ends.
    pub fn insert_task_resource<T: Any>(&mut self, resource: T) {
        self.push(move |world| {
            world.insert_for_task(resource);
            Ok(())
        });
    }

    fn push(&mut self, change: impl FnOnce(&mut World) -> Result<()> + 'static) {
        self.0.changes.push(Box::new(change));
    }
}

/// What [`Commands::entity`] returns.
pub struct EntityCommands<'a> {
    commands: Commands<'a>,
    entity: Entity,
}

impl EntityCommands<'_> {
    /// Adds or replaces a component. A [`Status`](crate::Status) skips or fails a case.
    pub fn insert<T: Serialize + 'static>(&mut self, component: T) -> &mut Self {
        let entity = self.entity;
        self.commands
            .push(move |world| world.insert_component(entity, &component));
        self
    }

    /// Drops a component, if the entity has it.
    pub fn remove<T: 'static>(&mut self) -> &mut Self {
        let entity = self.entity;
        self.commands.push(move |world| {
            world.components_of_mut(entity)?.remove::<T>();
            Ok(())
        });
        self
    }

    /// Takes the task or case out of the run. Only [`Plan`](crate::Stage::Plan) may.
    ///
    /// Later entities move up, so an [`Entity`] from before is then another one's.
    pub fn despawn(&mut self) {
        self.commands.0.despawns.insert(self.entity);
    }
}

impl SystemParam for Commands<'_> {
    type State = Queue;
    type Item<'a> = Commands<'a>;

    fn acquire(_: &mut Queue, _: &mut World) -> Result<()> {
        Ok(())
    }

    fn lend(queue: &mut Queue) -> Result<Commands<'_>> {
        Ok(Commands(queue))
    }

    fn release(queue: &mut Queue, world: &mut World) -> Result<()> {
        world.queue.changes.append(&mut queue.changes);
        world.queue.despawns.append(&mut queue.despawns);
        Ok(())
    }
}

/// The commands that have not been applied.
#[derive(Default)]
pub struct Queue {
    changes: Vec<Change>,
    despawns: BTreeSet<Entity>,
}

impl Queue {
    /// Runs after every parameter is released, so that nothing is written back over a command.
    pub(super) fn apply(self, world: &mut World) -> Result<()> {
        for change in self.changes {
            change(world)?;
        }
        // From the last, so that no entity moves before its turn.
        let mut despawns = self.despawns.into_iter().rev();
        despawns.try_for_each(|entity| world.despawn(entity))
    }
}
