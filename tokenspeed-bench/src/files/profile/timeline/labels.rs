//! What each kind of event is in the call tree.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::files::profile::{
    Call, Clock,
    call::{is_kernel_scope, is_op_name, names_sizes},
    call_tree::{CallTree, Label, LabelId, NodeId, ROOT, Role},
    events::{Category, Site},
    operators,
};

pub struct Labels<'a> {
    pub sites: &'a [Site],
    pub clock: Option<Clock>,
    /// Names of scopes that are known to be kernels', and known not to be.
    kernels: FxHashSet<&'a str>,
    plain_scopes: FxHashSet<&'a str>,
    /// In older traces, an annotation differs from an operator only by having no namespace.
    hides_annotations: bool,
    of_hosts: FxHashMap<u32, Option<LabelId>>,
    /// By site, and whether it lies in `aten::linear`.
    of_ops: FxHashMap<(u32, bool), Option<LabelId>>,
    /// By the work's site, and that of the operator which launched it.
    of_work: FxHashMap<(u32, Option<u32>), LabelId>,
    stack_nodes: FxHashMap<u32, NodeId>,
}

impl<'a> Labels<'a> {
    pub fn new(
        sites: &'a [Site],
        is_ours: bool,
        marks_annotations: bool,
        clock: Option<Clock>,
    ) -> Self {
        let mut kernels = FxHashSet::default();
        let mut plain_scopes = FxHashSet::default();
        for site in sites.iter().filter(|site| site.category == Category::Scope) {
            if site.has_dtype {
                kernels.insert(&*site.name);
            } else if is_ours && site.metric_shape.is_none() {
                plain_scopes.insert(&*site.name);
            }
        }
        let has_namespaces = sites.iter().any(|site| site.name.starts_with("aten::"));
        let has_annotations = sites
            .iter()
            .any(|site| site.category == Category::Annotation);
        Self {
            sites,
            clock,
            kernels,
            plain_scopes,
            hides_annotations: has_namespaces && !has_annotations && !marks_annotations,
            of_hosts: FxHashMap::default(),
            of_ops: FxHashMap::default(),
            of_work: FxHashMap::default(),
            stack_nodes: FxHashMap::default(),
        }
    }

    pub fn site(&self, id: u32) -> &'a Site {
        &self.sites[id as usize]
    }

    fn is_kernel(&self, name: &str) -> bool {
        self.kernels.contains(name) || (is_kernel_scope(name) && !self.plain_scopes.contains(name))
    }

    pub fn is_annotation(&self, site: &Site) -> bool {
        let may_be_users = !site.name.contains("::") && !site.name.starts_with("triton_");
        site.category == Category::Annotation || (self.hides_annotations && may_be_users)
    }

    /// `None` for an operator in a GPU's profile, whose device work stands for it.
    pub fn of_host(&mut self, id: u32, tree: &mut CallTree) -> Option<LabelId> {
        if let Some(&known) = self.of_hosts.get(&id) {
            return known;
        }
        let site = self.site(id);
        let label = match site.category {
            Category::Scope if site.has_dtype || self.is_kernel(&site.name) => {
                Some(kernel_label(&site.name, site))
            }
            Category::Scope => Some(Label::scope(&site.name)),
            // Each step has its own number.
            _ if site.name.starts_with("ProfilerStep#") => Some(Label::scope("ProfilerStep")),
            _ if self.is_annotation(site) => Some(Label::scope(&site.name)),
            _ if self.clock == Some(Clock::Gpu) => None,
            _ => Some(Label {
                role: Role::Kernel,
                ..operator_label(&site.name, site)
            }),
        };
        let label = label.map(|label| tree.intern(label));
        self.of_hosts.insert(id, label);
        label
    }

    /// `None` unless the site is a PyTorch operator that is of the kind of one of our ops.
    pub fn of_op(&mut self, id: u32, is_in_linear: bool, tree: &mut CallTree) -> Option<LabelId> {
        let site = self.site(id);
        *self.of_ops.entry((id, is_in_linear)).or_insert_with(|| {
            let call = operators::translate(&site.name, &site.inputs, is_in_linear)?;
            Some(tree.intern(Label::op(call, &site.inputs.text())))
        })
    }

    /// `operator` is the innermost one around the launch.
    pub fn of_work(&mut self, id: u32, operator: Option<u32>, tree: &mut CallTree) -> LabelId {
        let sites = self.sites;
        *self.of_work.entry((id, operator)).or_insert_with(|| {
            let site = &sites[id as usize];
            let label = match operator {
                Some(operator) => operator_label(&site.name, &sites[operator as usize]),
                None => {
                    let mut scopes = site.stack.iter().flatten().rev();
                    let problem = scopes.find(|name| names_sizes(name));
                    Label::work(&site.name, problem.map_or("", |name| name))
                }
            };
            tree.intern(label)
        })
    }

    /// The node of the scopes that the event itself lists. Of their shapes, it can tell only one:
    /// device work has that of the innermost kernel.
    pub fn stack_node(&mut self, id: u32, tree: &mut CallTree) -> NodeId {
        if let Some(&known) = self.stack_nodes.get(&id) {
            return known;
        }
        let site = self.site(id);
        let stack = site.stack.as_deref().unwrap_or_default();
        let innermost = stack.iter().rposition(|name| self.is_kernel(name));
        let shaped = innermost
            .or(stack.iter().rposition(|name| is_op_name(name)))
            .filter(|_| site.category == Category::Work && site.has_dtype);
        let mut node = ROOT;
        for (depth, name) in stack.iter().enumerate() {
            let label = if shaped == Some(depth) {
                kernel_label(name, site)
            } else if self.is_kernel(name) {
                Label::kernel(name, Call::of_scope(name))
            } else {
                Label::scope(name)
            };
            node = tree.labelled_child(node, label);
        }
        self.stack_nodes.insert(id, node);
        node
    }
}

fn kernel_label(name: &str, site: &Site) -> Label {
    let call = Call {
        dtype: site.dtype,
        shape: site.shape.clone().or_else(|| site.metric_shape.clone()),
        ..Call::of_scope(name)
    };
    Label::kernel(name, call)
}

/// The label of `name`, which is the operator itself or work that it launched.
fn operator_label(name: &str, operator: &Site) -> Label {
    if !operator.inputs.are_recorded() {
        return Label::work(name, "");
    }
    let mut shape = operator.inputs.text();
    if name != operator.name {
        shape = format!("{} {shape}", operator.name);
    }
    let mut label = Label::work(name, shape.trim_end());
    label.call = Some(Call {
        op: operator.name.clone(),
        kernel: label.name.clone(),
        ..Call::default()
    });
    label
}
