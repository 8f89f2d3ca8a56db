//! An op with its type erased.

use std::any::TypeId;

use super::{Expected, Key, Op, OperandSpec, Operands, Purpose};
use crate::{Cost, DType, Device, DeviceInfo, Error, Problem, Result, Shape};

/// The constants and functions of one [`Op`], as its kernels carry them.
#[derive(Clone, Copy, Debug)]
pub struct OpTable {
    pub(crate) family: &'static str,
    pub(crate) mode: &'static str,
    pub(crate) keys: &'static [Key],
    pub(crate) roles: &'static [&'static str],
    pub(crate) type_id: fn() -> TypeId,
    pub(crate) cost: fn(&Problem) -> Result<Cost>,
    aliases: &'static [&'static str],
    dtypes: &'static [DType],
    operands: fn(&Problem) -> Result<Vec<OperandSpec>>,
    reference: fn(&Device, &Operands) -> Result<Vec<Expected>>,
    shapes: fn(Purpose, DType, &DeviceInfo) -> Vec<Shape>,
}

impl OpTable {
    /// The table of `O`.
    pub const fn of<'a, O: Op<'a>>() -> Self {
        Self {
            family: O::FAMILY,
            mode: O::MODE,
            keys: O::KEYS,
            roles: O::ROLES,
            type_id: typeid::of::<O>,
            cost: O::cost,
            aliases: O::ALIASES,
            dtypes: O::DTYPES,
            operands: O::operands,
            reference: O::reference,
            shapes: O::shapes,
        }
    }

    /// [`Op::FAMILY`].
    pub fn family(&self) -> &'static str {
        self.family
    }

    /// [`Op::MODE`].
    pub fn mode(&self) -> &'static str {
        self.mode
    }

    /// `family.mode`.
    pub fn name(&self) -> String {
        format!("{}.{}", self.family, self.mode)
    }

    /// Whether that is its name or one of its [`Op::ALIASES`].
    pub fn is_called(&self, family: &str, mode: &str) -> bool {
        (self.family, self.mode) == (family, mode)
            || self
                .aliases
                .iter()
                .any(|alias| alias.split_once('.') == Some((family, mode)))
    }

    /// [`Op::KEYS`].
    pub fn keys(&self) -> &'static [Key] {
        self.keys
    }

    /// [`Op::DTYPES`].
    pub fn dtypes(&self) -> &'static [DType] {
        self.dtypes
    }

    /// Checks a dtype and shape, and drops options that are at their defaults. Allocates no tensor.
    pub fn problem(&self, dtype: DType, shape: &Shape) -> Result<Problem> {
        if !self.dtypes.contains(&dtype) {
            return Err(Error::unsupported(format!(
                "{} has no {dtype} form",
                self.name()
            )));
        }
        if let Some((unknown, _)) = shape
            .iter()
            .find(|(name, _)| self.keys.iter().all(|key| key.name != *name))
        {
            let known: Vec<_> = self.keys.iter().map(|key| key.name).collect();
            return Err(Error::invalid(format!(
                "{} has no key {unknown:?}; its keys are {}",
                self.name(),
                known.join(", ")
            )));
        }
        let mut problem = Problem::new(dtype, Shape::new());
        for key in self.keys {
            if let Some(value) = key.value_in(shape, &problem.shape)? {
                problem.shape.set(key.name, value);
            }
        }
        self.operands(&problem)?
            .iter()
            .try_for_each(|spec| spec.byte_len().map(drop))?;
        Ok(problem)
    }

    /// [`Op::operands`].
    pub fn operands(&self, problem: &Problem) -> Result<Vec<OperandSpec>> {
        (self.operands)(problem)
    }

    /// [`Op::reference`].
    pub fn reference(&self, device: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        (self.reference)(device, operands)
    }

    /// [`Op::cost`].
    pub fn cost(&self, problem: &Problem) -> Result<Cost> {
        (self.cost)(problem)
    }

    /// [`Op::shapes`].
    pub fn shapes(&self, purpose: Purpose, dtype: DType, device: &DeviceInfo) -> Vec<Shape> {
        (self.shapes)(purpose, dtype, device)
    }
}
