//! Lists of systems, and the conditions under which they run.

use std::{any::Any, cell::RefCell, rc::Rc};

use super::function::{Runnable, SystemFunction, runnable};
use crate::{Result, World};

/// What [`App::add_systems`](crate::App::add_systems) takes: a function, or a tuple of up to eight,
/// which run in that order. `Marker` is inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a system or a tuple of systems",
    note = "a system returns `()` or `Result<()>`; see the module `tokenspeed_bench::ecs` for its parameters"
)]
pub trait IntoSystems<Marker>: Sized {
    /// The systems, with their types erased.
    fn into_systems(self) -> Systems;

    /// Runs each system only if `condition`, a function of system parameters, returns true just
    /// before it. Conditions are asked in the order they were added, until one is false.
    fn run_if<Signature: 'static>(
        self,
        condition: impl SystemFunction<Signature, Out = bool>,
    ) -> Systems {
        let condition = Rc::new(RefCell::new(runnable(condition)));
        let mut systems = self.into_systems();
        for system in &mut systems.0 {
            system.conditions.push(condition.clone());
        }
        systems
    }
}

/// Systems in order, each with its run conditions.
#[must_use]
pub struct Systems(Vec<ConditionalSystem>);

impl Systems {
    pub(in crate::app) fn into_runnables(self) -> impl Iterator<Item = Runnable<()>> {
        self.0
            .into_iter()
            .map(|mut system| -> Runnable<()> { Box::new(move |world| system.run_if_due(world)) })
    }
}

struct ConditionalSystem {
    system: Runnable<()>,
    /// The systems of a tuple share theirs.
    conditions: Vec<Rc<RefCell<Runnable<bool>>>>,
}

impl ConditionalSystem {
    fn run_if_due(&mut self, world: &mut World) -> Result<()> {
        for condition in &self.conditions {
            if !condition.borrow_mut()(world)? {
                return Ok(());
            }
        }
        (self.system)(world)
    }
}

/// What a system may return.
pub trait SystemOutput: 'static {
    /// Returning nothing is success.
    fn into_result(self) -> Result<()>;
}

impl SystemOutput for () {
    fn into_result(self) -> Result<()> {
        Ok(())
    }
}

impl SystemOutput for Result<()> {
    fn into_result(self) -> Result<()> {
        self
    }
}

/// The marker of one function.
pub struct OneFunction;
/// The marker of a tuple.
pub struct Several;

impl IntoSystems<()> for Systems {
    fn into_systems(self) -> Systems {
        self
    }
}

impl<Signature: 'static, F> IntoSystems<(OneFunction, Signature)> for F
where
    F: SystemFunction<Signature, Out: SystemOutput>,
{
    fn into_systems(self) -> Systems {
        let mut function = runnable(self);
        Systems(vec![ConditionalSystem {
            system: Box::new(move |world| function(world)?.into_result()),
            conditions: Vec::new(),
        }])
    }
}

macro_rules! tuple_of_systems {
    ($(($Member:ident, $Marker:ident, $member:ident)),*) => {
        #[doc(hidden)]
        impl<$($Marker, $Member: IntoSystems<$Marker>),*> IntoSystems<(Several, $($Marker,)*)>
            for ($($Member,)*)
        {
            fn into_systems(self) -> Systems {
                let ($($member,)*) = self;
                let lists = [$($member.into_systems()),*];
                Systems(lists.into_iter().flat_map(|list| list.0).collect())
            }
        }
    };
}

for_each_tuple!(tuple_of_systems);

/// The condition that this command is running.
pub fn in_command(name: &'static str) -> impl FnMut(&mut World) -> bool {
    move |world| world.command() == name
}

/// The condition that there is a resource of type `T`, or that the command has the flags `T`.
pub fn resource_exists<T: Any>(world: &mut World) -> bool {
    world.resources.contains::<T>()
}

/// The condition that this is no worker. [`Startup`](crate::Stage::Startup) runs in both.
pub fn in_main_process(world: &mut World) -> bool {
    !world.is_worker()
}

/// The opposite of a condition.
pub fn not<Signature, F: SystemFunction<Signature, Out = bool>>(condition: F) -> Not<F> {
    Not(condition)
}

/// What [`not`] returns.
pub struct Not<F>(F);

impl<Signature, F: SystemFunction<Signature, Out = bool>> SystemFunction<Not<Signature>>
    for Not<F>
{
    type Params = F::Params;
    type Out = bool;

    fn call(
        &mut self,
        world: &mut World,
        params: <F::Params as super::params::SystemParam>::Item<'_>,
    ) -> bool {
        !self.0.call(world, params)
    }
}
