//! Calling a plain function with the parameters that it names.

use std::any::type_name;

use super::params::SystemParam;
use crate::{Error, Result, World, app::world::catch};

/// A system or a run condition, with its parameters' state inside.
pub type Runnable<Out> = Box<dyn FnMut(&mut World) -> Result<Out>>;

/// A function of system parameters. `Signature` only keeps the implementations apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a system",
    note = "see the module `tokenspeed_bench::ecs` for the parameters that a system may have"
)]
pub trait SystemFunction<Signature>: 'static {
    /// Its parameters as a tuple, without a leading `&mut World`.
    type Params: SystemParam;
    /// What it returns.
    type Out;

    /// Calls it.
    fn call(
        &mut self,
        world: &mut World,
        params: <Self::Params as SystemParam>::Item<'_>,
    ) -> Self::Out;
}

/// In the signature of a function whose first parameter is `&mut World`.
pub struct Exclusive;

// The first bound on `F` infers the parameters' types; the second allows the call with one run's
// lifetime. A call would be ambiguous between them, so it goes through a function that has one.
macro_rules! function_of_params {
    ($(($Param:ident, $_unused:ident, $param:ident)),*) => {
        impl<F: 'static, Out, $($Param: SystemParam),*> SystemFunction<fn($($Param),*) -> Out> for F
        where
            for<'f> &'f mut F: FnMut($($Param),*) -> Out + FnMut($($Param::Item<'_>),*) -> Out,
        {
            type Params = ($($Param,)*);
            type Out = Out;

            fn call(&mut self, _: &mut World, params: ($($Param::Item<'_>,)*)) -> Out {
                fn spread<Out, $($Param),*>(
                    mut function: impl FnMut($($Param),*) -> Out,
                    ($($param,)*): ($($Param,)*),
                ) -> Out {
                    function($($param),*)
                }
                spread(self, params)
            }
        }

        impl<F: 'static, Out, $($Param: SystemParam),*>
            SystemFunction<(Exclusive, fn($($Param),*) -> Out)> for F
        where
            for<'f> &'f mut F: FnMut(&mut World, $($Param),*) -> Out
                + FnMut(&mut World, $($Param::Item<'_>),*) -> Out,
        {
            type Params = ($($Param,)*);
            type Out = Out;

            fn call(&mut self, world: &mut World, params: ($($Param::Item<'_>,)*)) -> Out {
                fn spread<Out, $($Param),*>(
                    mut function: impl FnMut(&mut World, $($Param),*) -> Out,
                    world: &mut World,
                    ($($param,)*): ($($Param,)*),
                ) -> Out {
                    function(world, $($param),*)
                }
                spread(self, world, params)
            }
        }
    };
}

function_of_params!();
for_each_tuple!(function_of_params);

pub fn runnable<Signature: 'static, F: SystemFunction<Signature>>(
    mut function: F,
) -> Runnable<F::Out> {
    let mut state = <F::Params as SystemParam>::State::default();
    Box::new(move |world| {
        let outcome = catch(|| {
            F::Params::acquire(&mut state, world)?;
            let params = F::Params::lend(&mut state).map_err(|absence| {
                Error::failure(format!("{} cannot run: {absence}", type_name::<F>()))
            })?;
            Ok(function.call(world, params))
        });
        let released = F::Params::release(&mut state, world);
        let applied = std::mem::take(&mut world.queue).apply(world);
        let out = outcome?;
        released.and(applied).map(|()| out)
    })
}
