//! Tasks and cases as entities.

use std::any::{Any, TypeId};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Case, Components, Error, Result, Status, Task, World,
    app::components::{decode, encode},
};

/// A task or one of its cases, by its place in this process's [`World::tasks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Entity {
    task: usize,
    case: Option<usize>,
}

impl Entity {
    /// The task of a case. A task is its own.
    pub fn task(self) -> Self {
        Self { case: None, ..self }
    }
}

impl World {
    /// A copy of an entity's component. A case's [`Status`] counts as one.
    pub fn component<T: DeserializeOwned + 'static>(&self, entity: Entity) -> Result<Option<T>> {
        match self.case_of(entity)? {
            Some(case) if is_status::<T>() => decode(&encode(&case.status)?).map(Some),
            _ => self.components_of(entity)?.try_get(),
        }
    }

    /// Gives an entity a copy of `component`, in place of an earlier one of its type.
    pub fn insert_component<T: Serialize + 'static>(
        &mut self,
        entity: Entity,
        component: &T,
    ) -> Result<()> {
        let Some(status) = (component as &dyn Any).downcast_ref::<Status>() else {
            return self.components_of_mut(entity)?.insert(component);
        };
        let case = self.case_of_mut(entity)?;
        let case = case.ok_or_else(|| Error::failure("only a case has a Status, not a task"))?;
        case.status = status.clone();
        Ok(())
    }

    /// As [`attempt`](Self::attempt), for an entity. Unless it is a case of the current task, the
    /// result is `None`.
    pub fn attempt_on<T>(
        &mut self,
        case: Entity,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<T> {
        self.attempt(self.index_in_current_task(case)?, work)
    }

    /// The same, and a failure names the circumstance, such as `in the regime large`.
    pub(crate) fn attempt_in<T>(
        &mut self,
        circumstance: &str,
        case: Entity,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<T> {
        self.attempt_case(self.index_in_current_task(case)?, Some(circumstance), work)
    }

    /// As [`can_attempt`](Self::can_attempt), for an entity.
    pub fn can_attempt_on(&self, case: Entity) -> bool {
        let index = self.index_in_current_task(case);
        index.is_some_and(|index| self.can_attempt(index))
    }

    fn index_in_current_task(&self, entity: Entity) -> Option<usize> {
        entity.case.filter(|_| self.current == Some(entity.task))
    }

    /// The current task, or every task outside the per-task stages, each followed by its cases.
    pub(super) fn entities(&self) -> Vec<Entity> {
        let mut entities = Vec::new();
        for (task, Task { cases, .. }) in self.tasks.iter().enumerate() {
            if self.current.is_none_or(|current| current == task) {
                let places = [None].into_iter().chain((0..cases.len()).map(Some));
                entities.extend(places.map(|case| Entity { task, case }));
            }
        }
        entities
    }

    /// The entities after this one move up.
    pub(super) fn despawn(&mut self, entity: Entity) -> Result<()> {
        if self.current.is_some() {
            return Err(Error::failure(
                "a task or case cannot be despawned while tasks run; do it at Plan, or insert Status::Skipped",
            ));
        }
        self.case_of(entity)?;
        match entity.case {
            Some(case) => drop(self.tasks[entity.task].cases.remove(case)),
            None => drop(self.tasks.remove(entity.task)),
        }
        Ok(())
    }

    pub(super) fn has_component<T: 'static>(&self, entity: Entity) -> Result<bool> {
        let is_case = entity.case.is_some();
        let wanted = TypeId::of::<T>();
        if wanted == TypeId::of::<Task>() {
            return Ok(!is_case);
        }
        if wanted == TypeId::of::<Case>() || is_status::<T>() {
            return Ok(is_case);
        }
        Ok(self.components_of(entity)?.contains::<T>())
    }

    /// `None` for a case.
    pub(super) fn task_of(&self, entity: Entity) -> Result<Option<&Task>> {
        let task = self.tasks.get(entity.task).ok_or_else(despawned)?;
        Ok(entity.case.is_none().then_some(task))
    }

    /// `None` for a task.
    pub(super) fn case_of(&self, entity: Entity) -> Result<Option<&Case>> {
        let task = self.tasks.get(entity.task).ok_or_else(despawned)?;
        let case = |index: usize| task.cases.get(index).ok_or_else(despawned);
        entity.case.map(case).transpose()
    }

    fn case_of_mut(&mut self, entity: Entity) -> Result<Option<&mut Case>> {
        let task = self.tasks.get_mut(entity.task).ok_or_else(despawned)?;
        let case = entity.case.map(|index| task.cases.get_mut(index));
        case.map(|case| case.ok_or_else(despawned)).transpose()
    }

    fn components_of(&self, entity: Entity) -> Result<&Components> {
        Ok(match self.case_of(entity)? {
            Some(case) => &case.components,
            None => &self.tasks[entity.task].components,
        })
    }

    pub(super) fn components_of_mut(&mut self, entity: Entity) -> Result<&mut Components> {
        self.case_of(entity)?;
        let task = &mut self.tasks[entity.task];
        Ok(match entity.case {
            Some(case) => &mut task.cases[case].components,
            None => &mut task.components,
        })
    }
}

fn is_status<T: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<Status>()
}

fn despawned() -> Error {
    Error::failure("a system uses a task or case that no longer exists")
}
