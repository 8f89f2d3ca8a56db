//! The keys that an op's shapes have.

use crate::{Error, Result, Shape, Value};

/// One key of an op's shapes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Key {
    /// Its name.
    pub name: &'static str,
    /// What its values are.
    pub kind: KeyKind,
    /// Other names that files may use.
    pub aliases: &'static [&'static str],
    /// Aliases under which a capture records only an upper bound of the value.
    pub bounds: &'static [&'static str],
    default: Option<fn(&Shape) -> Option<usize>>,
    is_option: bool,
}

/// The values that a [`Key`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyKind {
    /// A positive integer that every shape must have.
    Size,
    /// An option, off unless given.
    Flag,
    /// An option with named values. The first is the default.
    Choice(&'static [&'static str]),
    /// An option that is a positive integer, absent unless given.
    OptionalSize,
    /// A size that other tools record, of which the op has only this value. Problems leave it out.
    Fixed(usize),
}

impl Key {
    /// A required size.
    pub const fn size(name: &'static str) -> Self {
        Self {
            name,
            kind: KeyKind::Size,
            aliases: &[],
            bounds: &[],
            default: None,
            is_option: false,
        }
    }

    /// An option that is on or off. A kernel must declare that it `supports` it.
    pub const fn flag(name: &'static str) -> Self {
        Self {
            kind: KeyKind::Flag,
            is_option: true,
            ..Self::size(name)
        }
    }

    /// An option with named values. A kernel must declare that it `supports` any but the first.
    pub const fn choice(name: &'static str, choices: &'static [&'static str]) -> Self {
        Self {
            kind: KeyKind::Choice(choices),
            ..Self::flag(name)
        }
    }

    /// An option that is a positive integer. A kernel must declare that it `supports` it.
    pub const fn optional_size(name: &'static str) -> Self {
        Self {
            kind: KeyKind::OptionalSize,
            ..Self::flag(name)
        }
    }

    /// A size that may only be `value`, so that a record with another is not replayed as if it had none.
    pub const fn fixed(name: &'static str, value: usize) -> Self {
        Self {
            kind: KeyKind::Fixed(value),
            ..Self::size(name)
        }
    }

    /// The size, which may be left out: `default` then works it out from the keys before it.
    #[must_use]
    pub const fn default_to(self, default: fn(&Shape) -> Option<usize>) -> Self {
        Self {
            default: Some(default),
            ..self
        }
    }

    /// The option, which only changes the values of generated inputs, so every kernel must take it.
    #[must_use]
    pub const fn of_inputs(self) -> Self {
        Self {
            is_option: false,
            ..self
        }
    }

    /// The key with other accepted names.
    #[must_use]
    pub const fn aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    /// The key with names that stand for its maximum, such as `max_seqlen` for a length.
    #[must_use]
    pub const fn bounds(self, bounds: &'static [&'static str]) -> Self {
        Self { bounds, ..self }
    }

    /// The key under another name.
    #[doc(hidden)]
    #[must_use]
    pub const fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// Whether a kernel must opt in to this key.
    pub const fn is_option(&self) -> bool {
        self.is_option
    }

    /// Its checked value in `shape`; `None` for an option at its default.
    pub(super) fn value_in(&self, shape: &Shape, earlier: &Shape) -> Result<Option<Value>> {
        let name = self.name;
        if let (None, Some(default)) = (
            shape.get(name),
            self.default.and_then(|default| default(earlier)),
        ) {
            return Ok(Some(default.into()));
        }
        match (self.kind, shape.get(name)) {
            (KeyKind::Size, _) | (KeyKind::OptionalSize, Some(_)) => {
                Ok(Some(shape.size(name)?.into()))
            }
            (_, None) | (KeyKind::Flag, Some(Value::Flag(false))) => Ok(None),
            (KeyKind::Fixed(only), Some(value)) if value == only.into() => Ok(None),
            (KeyKind::Fixed(only), Some(value)) => Err(Error::unsupported(format!(
                "{name} must be {only}, not {value}"
            ))),
            (KeyKind::Flag, on @ Some(Value::Flag(true))) => Ok(on),
            (KeyKind::Flag, Some(other)) => Err(Error::invalid(format!(
                "{name} must be true or false, not {other}"
            ))),
            (KeyKind::Choice(choices), Some(value)) => {
                match choices.iter().position(|&choice| value == choice.into()) {
                    Some(index) => Ok((index > 0).then_some(value)),
                    None => Err(Error::invalid(format!(
                        "{name} must be one of {}, not {value}",
                        choices.join(", ")
                    ))),
                }
            }
        }
    }
}
