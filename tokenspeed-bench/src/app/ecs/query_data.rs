//! What a query can ask of an entity.

use std::marker::PhantomData;

use serde::{Serialize, de::DeserializeOwned};

use super::Entity;
use crate::{Case, Result, Status, Task, World, app::components::encode};

/// What `&T` can read: a serde type, or the [`Task`] or [`Case`] itself.
pub trait Component: Sized + 'static {
    /// A copy, if the entity has one.
    fn read(world: &World, entity: Entity) -> Result<Option<Self>>;
}

impl<T: DeserializeOwned + 'static> Component for T {
    fn read(world: &World, entity: Entity) -> Result<Option<T>> {
        world.component(entity)
    }
}

impl Component for Task {
    fn read(world: &World, entity: Entity) -> Result<Option<Task>> {
        Ok(world.task_of(entity)?.cloned())
    }
}

impl Component for Case {
    fn read(world: &World, entity: Entity) -> Result<Option<Case>> {
        Ok(world.case_of(entity)?.cloned())
    }
}

/// Components are stored serialised, so a query decodes a row for each entity and lends from that.
pub trait QueryData {
    /// The decoded values of one entity.
    type Row: 'static;
    /// What the system sees of them.
    type Item<'a>;

    /// `None` if the entity does not match.
    fn read(world: &World, entity: Entity) -> Result<Option<Self::Row>>;

    /// Lends a row.
    fn item_mut(row: &mut Self::Row) -> Self::Item<'_>;

    /// Stores what the system has changed.
    fn write_back(_row: Self::Row, _world: &mut World, _entity: Entity) -> Result<()> {
        Ok(())
    }
}

/// Data with no `&mut` in it.
#[diagnostic::on_unimplemented(
    message = "the query of `{Self}` can change components",
    note = "use `iter_mut`, `get_mut` or `&mut query`"
)]
pub trait ReadOnlyData: QueryData {
    /// Lends a row.
    fn item(row: &Self::Row) -> Self::Item<'_>;
}

impl QueryData for Entity {
    type Row = Entity;
    type Item<'a> = Entity;

    fn read(_: &World, entity: Entity) -> Result<Option<Entity>> {
        Ok(Some(entity))
    }

    fn item_mut(row: &mut Entity) -> Entity {
        *row
    }
}

impl ReadOnlyData for Entity {
    fn item(row: &Entity) -> Entity {
        *row
    }
}

impl<T: Component> QueryData for &T {
    type Row = T;
    type Item<'a> = &'a T;

    fn read(world: &World, entity: Entity) -> Result<Option<T>> {
        T::read(world, entity)
    }

    fn item_mut(row: &mut T) -> &T {
        row
    }
}

impl<T: Component> ReadOnlyData for &T {
    fn item(row: &T) -> &T {
        row
    }
}

/// A component that the system may change.
pub struct Draft<T> {
    value: T,
    /// An unchanged value is not written back, as the world may have a newer one.
    original: Vec<u8>,
}

impl<T: Serialize + DeserializeOwned + 'static> QueryData for &mut T {
    type Row = Draft<T>;
    type Item<'a> = &'a mut T;

    fn read(world: &World, entity: Entity) -> Result<Option<Draft<T>>> {
        let Some(value) = world.component(entity)? else {
            return Ok(None);
        };
        let original = encode(&value)?;
        Ok(Some(Draft { value, original }))
    }

    fn item_mut(row: &mut Draft<T>) -> &mut T {
        &mut row.value
    }

    fn write_back(row: Draft<T>, world: &mut World, entity: Entity) -> Result<()> {
        if encode(&row.value)? == row.original {
            return Ok(());
        }
        world.insert_component(entity, &row.value)
    }
}

impl<D: QueryData> QueryData for Option<D> {
    type Row = Option<D::Row>;
    type Item<'a> = Option<D::Item<'a>>;

    fn read(world: &World, entity: Entity) -> Result<Option<Self::Row>> {
        D::read(world, entity).map(Some)
    }

    fn item_mut(row: &mut Self::Row) -> Self::Item<'_> {
        row.as_mut().map(D::item_mut)
    }

    fn write_back(row: Self::Row, world: &mut World, entity: Entity) -> Result<()> {
        row.map_or(Ok(()), |row| D::write_back(row, world, entity))
    }
}

impl<D: ReadOnlyData> ReadOnlyData for Option<D> {
    fn item(row: &Self::Row) -> Self::Item<'_> {
        row.as_ref().map(D::item)
    }
}

/// A test of an entity that decodes nothing.
pub trait QueryFilter {
    /// Whether the entity passes.
    fn passes(world: &World, entity: Entity) -> Result<bool>;
}

/// Keeps the entities that have a `T`. `With<Task>` keeps tasks, and `With<Case>` cases.
pub struct With<T>(PhantomData<T>);

/// Keeps the entities that have no `T`.
pub struct Without<T>(PhantomData<T>);

/// Keeps the cases that were neither skipped nor have failed to run. Wrong ones are among them.
pub struct Active;

impl QueryFilter for () {
    fn passes(_: &World, _: Entity) -> Result<bool> {
        Ok(true)
    }
}

impl<T: Component> QueryFilter for With<T> {
    fn passes(world: &World, entity: Entity) -> Result<bool> {
        world.has_component::<T>(entity)
    }
}

impl<T: Component> QueryFilter for Without<T> {
    fn passes(world: &World, entity: Entity) -> Result<bool> {
        Ok(!world.has_component::<T>(entity)?)
    }
}

impl QueryFilter for Active {
    fn passes(world: &World, entity: Entity) -> Result<bool> {
        let case = world.case_of(entity)?;
        Ok(case.is_some_and(|case| case.status == Status::Active))
    }
}

macro_rules! tuple_of_terms {
    ($(($Term:ident, $_unused:ident, $row:ident)),*) => {
        impl<$($Term: QueryData),*> QueryData for ($($Term,)*) {
            type Row = ($($Term::Row,)*);
            type Item<'a> = ($($Term::Item<'a>,)*);

            fn read(world: &World, entity: Entity) -> Result<Option<Self::Row>> {
                $(let Some($row) = $Term::read(world, entity)? else {
                    return Ok(None);
                };)*
                Ok(Some(($($row,)*)))
            }

            fn item_mut(($($row,)*): &mut Self::Row) -> Self::Item<'_> {
                ($($Term::item_mut($row),)*)
            }

            fn write_back(($($row,)*): Self::Row, world: &mut World, entity: Entity) -> Result<()> {
                $($Term::write_back($row, world, entity)?;)*
                Ok(())
            }
        }

        impl<$($Term: ReadOnlyData),*> ReadOnlyData for ($($Term,)*) {
            fn item(($($row,)*): &Self::Row) -> Self::Item<'_> {
                ($($Term::item($row),)*)
            }
        }

        impl<$($Term: QueryFilter),*> QueryFilter for ($($Term,)*) {
            fn passes(world: &World, entity: Entity) -> Result<bool> {
                $(if !$Term::passes(world, entity)? {
                    return Ok(false);
                })*
                Ok(true)
            }
        }
    };
}

for_each_tuple!(tuple_of_terms);
