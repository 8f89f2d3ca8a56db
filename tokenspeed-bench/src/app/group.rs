//! Lists of plugins that a program can edit before it adds them.

use std::any::{TypeId, type_name};

use super::{App, Plugin};

/// Plugins in an order. A plugin is named by passing its function, as in `plugins::tables`.
///
/// Naming one that is not in the group is an error when the [`App`] runs.
#[derive(Default)]
#[must_use]
pub struct PluginGroup {
    members: Vec<Member>,
    unknown: Vec<&'static str>,
}

struct Member {
    id: TypeId,
    /// A disabled member keeps its place, so that others can still be put beside it.
    plugin: Option<Box<dyn Plugin>>,
}

impl Member {
    fn new<P: Plugin + 'static>(plugin: P) -> Self {
        Self {
            id: TypeId::of::<P>(),
            plugin: Some(Box::new(plugin)),
        }
    }
}

impl PluginGroup {
    /// A group with no plugins.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `plugin` at the end.
    pub fn then(mut self, plugin: impl Plugin + 'static) -> Self {
        self.members.push(Member::new(plugin));
        self
    }

    /// Leaves out a plugin, with its flags, commands and systems.
    pub fn disable<P: Plugin + 'static>(mut self, _plugin: P) -> Self {
        if let Some(index) = self.find::<P>() {
            self.members[index].plugin = None;
        }
        self
    }

    /// Adds `plugin` so that, within each stage, its systems run just before those of the first.
    pub fn add_before<P: Plugin + 'static>(
        mut self,
        _next: P,
        plugin: impl Plugin + 'static,
    ) -> Self {
        if let Some(index) = self.find::<P>() {
            self.members.insert(index, Member::new(plugin));
        }
        self
    }

    /// Adds `plugin` so that, within each stage, its systems run just after those of the first.
    pub fn add_after<P: Plugin + 'static>(
        mut self,
        _previous: P,
        plugin: impl Plugin + 'static,
    ) -> Self {
        if let Some(index) = self.find::<P>() {
            self.members.insert(index + 1, Member::new(plugin));
        }
        self
    }

    /// Puts `plugin` in the place of the first.
    pub fn replace<P: Plugin + 'static>(mut self, _old: P, plugin: impl Plugin + 'static) -> Self {
        if let Some(index) = self.find::<P>() {
            self.members[index].plugin = None;
            self.members.insert(index, Member::new(plugin));
        }
        self
    }

    /// The place of a plugin. If it has none, that is noted for the error.
    fn find<P: 'static>(&mut self) -> Option<usize> {
        let is_wanted = |member: &Member| member.id == TypeId::of::<P>();
        let index = self.members.iter().position(is_wanted);
        if index.is_none() {
            self.unknown.push(type_name::<P>());
        }
        index
    }
}

impl Plugin for PluginGroup {
    fn build(&self, app: &mut App) {
        for name in &self.unknown {
            app.mistakes
                .push(format!("the plugin {name} is not in the group"));
        }
        for member in &self.members {
            if let Some(plugin) = &member.plugin {
                plugin.build(app);
            }
        }
    }
}
