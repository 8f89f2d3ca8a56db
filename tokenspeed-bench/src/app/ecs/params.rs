//! How a system gets its parameters, and those that are not about entities.

use std::{
    any::Any,
    ops::{Deref, DerefMut},
    rc::Rc,
};

use tokenspeed_kernel::Device;

use crate::{Result, World, app::resources::missing};

/// A parameter borrows from its `State`, not from the world, so a system can have the world too.
pub trait SystemParam {
    /// Each system keeps one for each of its parameters.
    type State: Default + 'static;
    /// The parameter with the lifetime of one run.
    type Item<'a>;

    /// Fills the state before a run.
    fn acquire(state: &mut Self::State, world: &mut World) -> Result<()>;

    /// An error here means only that the world has no such thing.
    fn lend(state: &mut Self::State) -> Result<Self::Item<'_>>;

    /// Gives back what was acquired, and the changes. It is called after every failure too.
    fn release(state: &mut Self::State, world: &mut World) -> Result<()>;
}

/// A resource, or the values of flags that were added to the command.
pub struct Res<'a, T>(&'a T);

impl<T> Deref for Res<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

impl<T: Any> SystemParam for Res<'_, T> {
    type State = Option<Rc<T>>;
    type Item<'a> = Res<'a, T>;

    fn acquire(state: &mut Self::State, world: &mut World) -> Result<()> {
        *state = world.resources.share()?;
        Ok(())
    }

    fn lend(state: &mut Self::State) -> Result<Res<'_, T>> {
        state.as_deref().map(Res).ok_or_else(missing::<T>)
    }

    fn release(state: &mut Self::State, _: &mut World) -> Result<()> {
        *state = None;
        Ok(())
    }
}

/// A resource to change.
pub struct ResMut<'a, T>(&'a mut T);

impl<T> Deref for ResMut<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

impl<T> DerefMut for ResMut<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0
    }
}

impl<T: Any> SystemParam for ResMut<'_, T> {
    type State = Option<T>;
    type Item<'a> = ResMut<'a, T>;

    fn acquire(state: &mut Self::State, world: &mut World) -> Result<()> {
        *state = world.resources.take()?;
        Ok(())
    }

    fn lend(state: &mut Self::State) -> Result<ResMut<'_, T>> {
        state.as_mut().map(ResMut).ok_or_else(missing::<T>)
    }

    fn release(state: &mut Self::State, world: &mut World) -> Result<()> {
        if let Some(resource) = state.take() {
            world.insert(resource);
        }
        Ok(())
    }
}

/// A value of this system alone. It starts as its default in each process.
pub struct Local<'a, T>(&'a mut T);

impl<T> Deref for Local<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

impl<T> DerefMut for Local<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0
    }
}

impl<T: Default + 'static> SystemParam for Local<'_, T> {
    type State = T;
    type Item<'a> = Local<'a, T>;

    fn acquire(_: &mut T, _: &mut World) -> Result<()> {
        Ok(())
    }

    fn lend(state: &mut T) -> Result<Local<'_, T>> {
        Ok(Local(state))
    }

    fn release(_: &mut T, _: &mut World) -> Result<()> {
        Ok(())
    }
}

impl SystemParam for Device {
    type State = Option<Device>;
    type Item<'a> = Device;

    fn acquire(state: &mut Self::State, world: &mut World) -> Result<()> {
        *state = Some(world.device()?);
        Ok(())
    }

    fn lend(state: &mut Self::State) -> Result<Device> {
        state.clone().ok_or_else(missing::<Device>)
    }

    fn release(state: &mut Self::State, _: &mut World) -> Result<()> {
        *state = None;
        Ok(())
    }
}

impl<P: SystemParam> SystemParam for Option<P> {
    type State = P::State;
    type Item<'a> = Option<P::Item<'a>>;

    fn acquire(state: &mut P::State, world: &mut World) -> Result<()> {
        P::acquire(state, world)
    }

    fn lend(state: &mut P::State) -> Result<Self::Item<'_>> {
        Ok(P::lend(state).ok())
    }

    fn release(state: &mut P::State, world: &mut World) -> Result<()> {
        P::release(state, world)
    }
}

macro_rules! tuple_of_params {
    ($(($Param:ident, $_unused:ident, $state:ident)),*) => {
        #[allow(unused_variables, reason = "the empty tuple has no use for the world")]
        impl<$($Param: SystemParam),*> SystemParam for ($($Param,)*) {
            type State = ($($Param::State,)*);
            type Item<'a> = ($($Param::Item<'a>,)*);

            fn acquire(($($state,)*): &mut Self::State, world: &mut World) -> Result<()> {
                $($Param::acquire($state, world)?;)*
                Ok(())
            }

            fn lend(($($state,)*): &mut Self::State) -> Result<Self::Item<'_>> {
                Ok(($($Param::lend($state)?,)*))
            }

            fn release(($($state,)*): &mut Self::State, world: &mut World) -> Result<()> {
                Ok(())$(.and($Param::release($state, world)))*
            }
        }
    };
}

tuple_of_params!();
for_each_tuple!(tuple_of_params);
