//! Typed queries.

use std::{
    any::type_name,
    iter::Map,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    slice,
};

use super::{
    Entity,
    params::SystemParam,
    query_data::{QueryData, QueryFilter, ReadOnlyData},
};
use crate::{Error, Result, World};

type Match<D> = (Entity, <D as QueryData>::Row);

/// The data `D` of each entity that has it and passes the filter `F`, in the order of the run.
///
/// From `Prepare` to `Report` it sees the current task and its cases, and otherwise all.
///
/// `D` is [`Entity`], `&Task`, `&Case`, `&T` or `&mut T` of a component, an `Option` of one of
/// these, or a tuple. `F` is [`With`](super::With), [`Without`](super::Without),
/// [`Active`](super::Active) or a tuple.
///
/// It holds copies from the start of the system, and changes are stored when that returns. A
/// component that does not decode is an error, and the system does not run.
pub struct Query<'a, D: QueryData, F = ()> {
    matches: &'a mut [Match<D>],
    filter: PhantomData<F>,
}

impl<D: QueryData, F> Query<'_, D, F> {
    /// How many entities match.
    pub fn len(&self) -> usize {
        self.matches.len()
    }

    /// Whether no entity matches.
    pub fn is_empty(&self) -> bool {
        self.matches.is_empty()
    }

    /// The data of each entity.
    pub fn iter(&self) -> impl Iterator<Item = D::Item<'_>>
    where
        D: ReadOnlyData,
    {
        self.matches.iter().map(|(_, row)| D::item(row))
    }

    /// The data of each entity, to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = D::Item<'_>> {
        self.matches.iter_mut().map(|(_, row)| D::item_mut(row))
    }

    /// The data of one entity, if it matches.
    pub fn get(&self, entity: Entity) -> Option<D::Item<'_>>
    where
        D: ReadOnlyData,
    {
        let (_, row) = &self.matches[self.position(entity)?];
        Some(D::item(row))
    }

    /// The data of one entity to change, if it matches.
    pub fn get_mut(&mut self, entity: Entity) -> Option<D::Item<'_>> {
        let (_, row) = &mut self.matches[self.position(entity)?];
        Some(D::item_mut(row))
    }

    fn position(&self, entity: Entity) -> Option<usize> {
        let search = self.matches.binary_search_by_key(&entity, |(own, _)| *own);
        search.ok()
    }
}

impl<'q, D: ReadOnlyData, F> IntoIterator for &'q Query<'_, D, F> {
    type Item = D::Item<'q>;
    type IntoIter = Map<slice::Iter<'q, Match<D>>, fn(&'q Match<D>) -> D::Item<'q>>;

    fn into_iter(self) -> Self::IntoIter {
        self.matches.iter().map(|(_, row)| D::item(row))
    }
}

impl<'q, D: QueryData, F> IntoIterator for &'q mut Query<'_, D, F> {
    type Item = D::Item<'q>;
    type IntoIter = Map<slice::IterMut<'q, Match<D>>, fn(&'q mut Match<D>) -> D::Item<'q>>;

    fn into_iter(self) -> Self::IntoIter {
        self.matches.iter_mut().map(|(_, row)| D::item_mut(row))
    }
}

impl<D: QueryData, F: QueryFilter> SystemParam for Query<'_, D, F> {
    type State = Vec<Match<D>>;
    type Item<'a> = Query<'a, D, F>;

    fn acquire(matches: &mut Self::State, world: &mut World) -> Result<()> {
        for entity in world.entities() {
            if F::passes(world, entity)?
                && let Some(row) = D::read(world, entity)?
            {
                matches.push((entity, row));
            }
        }
        Ok(())
    }

    fn lend(matches: &mut Self::State) -> Result<Query<'_, D, F>> {
        let filter = PhantomData;
        Ok(Query { matches, filter })
    }

    fn release(matches: &mut Self::State, world: &mut World) -> Result<()> {
        matches
            .drain(..)
            .try_for_each(|(entity, row)| D::write_back(row, world, entity))
    }
}

/// The data of the one entity that a [`Query`] would match. None or several are an error.
pub struct Single<'a, D: QueryData, F = ()> {
    item: D::Item<'a>,
    filter: PhantomData<F>,
}

impl<'a, D: QueryData, F> Single<'a, D, F> {
    /// The data, to take a tuple apart.
    pub fn into_inner(self) -> D::Item<'a> {
        self.item
    }
}

impl<'a, D: QueryData, F> Deref for Single<'a, D, F> {
    type Target = D::Item<'a>;

    fn deref(&self) -> &Self::Target {
        &self.item
    }
}

impl<D: QueryData, F> DerefMut for Single<'_, D, F> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.item
    }
}

impl<D: QueryData, F: QueryFilter> SystemParam for Single<'_, D, F> {
    type State = Vec<Match<D>>;
    type Item<'a> = Single<'a, D, F>;

    fn acquire(matches: &mut Self::State, world: &mut World) -> Result<()> {
        Query::<D, F>::acquire(matches, world)
    }

    fn lend(matches: &mut Self::State) -> Result<Single<'_, D, F>> {
        match matches.as_mut_slice() {
            [(_, row)] => Ok(Single {
                item: D::item_mut(row),
                filter: PhantomData,
            }),
            others => Err(Error::failure(format!(
                "it needs exactly one entity with {}, and there are {}",
                type_name::<D>(),
                others.len()
            ))),
        }
    }

    fn release(matches: &mut Self::State, world: &mut World) -> Result<()> {
        Query::<D, F>::release(matches, world)
    }
}
