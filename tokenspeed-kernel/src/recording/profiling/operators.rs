//! The operators of a framework, such as PyTorch's, as nodes of the tree.
//!
//! An operator is a scope with its name, which has one child for each list of inputs.

/// One call of an operator.
#[derive(Clone, Copy)]
pub struct OperatorCall<'a> {
    /// Such as `aten::mm`.
    pub name: &'a str,
    /// Equal for two calls only if their names and inputs are.
    pub key: &'a [u64],
    /// Gives the inputs as text. It is called only for a key that is new, and must record nothing.
    pub describe: &'a dyn Fn() -> String,
    /// Whether the call may be one that the bench can replay. A tree keeps more of those apart.
    pub may_be_op: bool,
}
