//! A profile by its scopes.

use rustc_hash::FxHashMap;

use super::call_tree::{CallTree, NodeId, Role};

/// A user's scope, a kernel at all its shapes, or device work outside any kernel's scope. The tree
/// is at most 200 levels deep.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub name: String,
    /// False for a user's scope.
    pub is_kernel: bool,
    /// 0 where the profile does not count them, as in Proton's trees.
    pub calls: u64,
    /// Kernels' time, without the children's. A user's scope has some only inside a kernel.
    pub own_ns: f64,
    pub total_ns: f64,
    /// The GPU's idle time before work that this scope itself launched. It is no part of `own_ns`.
    pub idle_ns: f64,
    pub total_idle_ns: f64,
    /// The parts of those two that are start-up.
    pub start_up_ns: f64,
    pub total_start_up_ns: f64,
    /// In a host's profile, the scope's own time outside all kernels. It is no part of `own_ns`.
    pub outside_ns: f64,
    pub total_outside_ns: f64,
    /// The longest first.
    pub children: Vec<Scope>,
}

impl Scope {
    pub(super) fn of(tree: &CallTree) -> Self {
        let labels = tree.final_labels();
        let owners = tree.owners(|_| false);
        // Each with its parent's position.
        let mut scopes = vec![(0, Self::new("ROOT", false))];
        let mut by_name = FxHashMap::default();
        let mut position_of_node = vec![0];
        for ((id, node), usage) in (0 as NodeId..).zip(&tree.nodes).zip(tree.usages()).skip(1) {
            let label = &labels[node.label as usize];
            let owner = owners[id as usize];
            let parent = position_of_node[node.parent as usize];
            let is_in_kernel = label.role == Role::Work && owner != Some(id);
            let is_kernel = label.role != Role::Scope;
            let position = if is_in_kernel {
                parent
            } else {
                let key = (parent, is_kernel, label.name.as_str());
                *by_name.entry(key).or_insert_with(|| {
                    scopes.push((parent, Self::new(&label.name, is_kernel)));
                    scopes.len() - 1
                })
            };
            position_of_node.push(position);

            let scope = &mut scopes[position].1;
            if !is_in_kernel {
                scope.calls = scope.calls.saturating_add(usage.calls);
            }
            scope.idle_ns += usage.idle_ns;
            scope.start_up_ns += usage.start_up_ns;
            match owner {
                Some(_) => scope.own_ns += usage.time_ns,
                None => scope.outside_ns += usage.time_ns,
            }
        }

        // Children come after their parent, so each is complete when its turn comes.
        while let Some((parent, mut scope)) = scopes.pop() {
            scope.add_up();
            match scopes.get_mut(parent) {
                Some(_) if scope.is_empty() => {}
                Some((_, parent)) => parent.children.push(scope),
                None => return scope,
            }
        }
        Self::default()
    }

    fn new(name: &str, is_kernel: bool) -> Self {
        Self {
            name: name.into(),
            is_kernel,
            ..Self::default()
        }
    }

    fn is_empty(&self) -> bool {
        self.calls == 0 && self.total_ns + self.total_outside_ns == 0.0 && self.children.is_empty()
    }

    fn add_up(&mut self) {
        self.total_ns = self.own_ns;
        self.total_idle_ns = self.idle_ns;
        self.total_start_up_ns = self.start_up_ns;
        self.total_outside_ns = self.outside_ns;
        for child in &self.children {
            self.total_ns += child.total_ns;
            self.total_idle_ns += child.total_idle_ns;
            self.total_start_up_ns += child.total_start_up_ns;
            self.total_outside_ns += child.total_outside_ns;
        }
        self.children.reverse();
        self.children
            .sort_by(|a, b| b.total_ns.total_cmp(&a.total_ns));
    }
}
