//! The store of resources: one value per type, which systems borrow.

use std::{
    any::{Any, TypeId, type_name},
    collections::HashMap,
    rc::Rc,
};

use crate::{Error, Result};

/// A slot is empty while a system has its value to change. Readers share the `Rc`.
#[derive(Default)]
pub(super) struct Resources(HashMap<TypeId, Option<Rc<dyn Any>>>);

impl Resources {
    pub fn insert<T: Any>(&mut self, resource: T) {
        self.0.insert(TypeId::of::<T>(), Some(Rc::new(resource)));
    }

    pub fn remove(&mut self, resource: TypeId) {
        self.0.remove(&resource);
    }

    pub fn contains<T: Any>(&self) -> bool {
        self.0.contains_key(&TypeId::of::<T>())
    }

    pub fn get<T: Any>(&self) -> Result<&T> {
        let slot = self.0.get(&TypeId::of::<T>()).ok_or_else(missing::<T>)?;
        let resource = slot.as_deref().and_then(|any| any.downcast_ref());
        resource.ok_or_else(borrowed::<T>)
    }

    pub fn get_mut<T: Any>(&mut self) -> Result<&mut T> {
        let slot = self.0.get_mut(&TypeId::of::<T>());
        let unshared = slot
            .ok_or_else(missing::<T>)?
            .as_mut()
            .and_then(Rc::get_mut);
        let resource = unshared.and_then(|any| any.downcast_mut());
        resource.ok_or_else(borrowed::<T>)
    }

    /// A handle for reading, or `None` if there is no such resource.
    pub fn share<T: Any>(&self) -> Result<Option<Rc<T>>> {
        let Some(slot) = self.0.get(&TypeId::of::<T>()) else {
            return Ok(None);
        };
        let handle = slot.clone().and_then(|any| any.downcast().ok());
        handle.map(Some).ok_or_else(borrowed::<T>)
    }

    /// Takes a resource out until it is inserted again, or `None` if there is no such resource.
    pub fn take<T: Any>(&mut self) -> Result<Option<T>> {
        let Some(slot) = self.0.get_mut(&TypeId::of::<T>()) else {
            return Ok(None);
        };
        let unshared = slot.take_if(|handle| Rc::strong_count(handle) == 1);
        let handle = unshared.and_then(|any| any.downcast().ok());
        let resource = handle.and_then(Rc::into_inner);
        resource.map(Some).ok_or_else(borrowed::<T>)
    }
}

pub(super) fn missing<T>() -> Error {
    Error::failure(format!(
        "no plugin has inserted the resource {} in this process",
        type_name::<T>()
    ))
}

fn borrowed<T>() -> Error {
    Error::failure(format!(
        "a system borrows the resource {} twice, once to change it",
        type_name::<T>()
    ))
}
