//! What a kernel asks of a device and of a problem.

use crate::{DType, DeviceInfo, Error, OpTable, Problem, Result, Shape};

/// A condition on the shape, with its source text.
#[derive(Debug)]
pub struct Constraint(pub &'static str, pub fn(&Shape) -> bool);

/// The attribute's options that limit where a kernel runs.
#[derive(Debug)]
pub struct Needs {
    /// `Some(true)` for CUDA only, `Some(false)` for the CPU only.
    pub cuda: Option<bool>,
    /// The lowest compute capability, as major·10 + minor.
    pub min_arch: Option<u32>,
    /// The highest.
    pub max_arch: Option<u32>,
    /// Says why the kernel cannot run in this process, such as a missing library.
    pub available: Option<fn() -> Result<()>>,
    /// Allowed dtypes by role. The empty role stands for the problem's dtype.
    pub dtypes: &'static [(&'static str, &'static [DType])],
    /// Conditions on the shape.
    pub constraints: &'static [Constraint],
    /// The op's options that the kernel implements.
    pub supports: &'static [&'static str],
}

impl Needs {
    pub(super) fn check_device(&self, device: &DeviceInfo) -> Result<()> {
        let arch = device.arch;
        let reason = match (self.cuda, self.min_arch, self.max_arch) {
            (Some(true), ..) if !device.id.is_cuda() => "needs a CUDA device".into(),
            (Some(false), ..) if device.id.is_cuda() => "runs on the CPU only".into(),
            (_, Some(min), _) if arch < min => {
                format!("needs sm_{min} or later, but the device is sm_{arch}")
            }
            (.., Some(max)) if arch > max => {
                format!("needs sm_{max} or earlier, but the device is sm_{arch}")
            }
            _ => match self.available.map(|available| available()) {
                Some(Err(error)) => error.to_string(),
                _ => return Ok(()),
            },
        };
        Err(Error::Unsupported(reason))
    }

    pub(super) fn check_dtypes(&self, op: &OpTable, problem: &Problem) -> Result<()> {
        for &(role, allowed) in self.dtypes {
            let actual = match role {
                "" => Some(problem.dtype),
                _ => op.dtype_of(role, problem)?,
            };
            if let Some(actual) = actual.filter(|actual| !allowed.contains(actual)) {
                let allowed = DType::alternatives(allowed);
                let subject = if role.is_empty() {
                    String::new()
                } else {
                    format!(" for {role}")
                };
                return Err(Error::unsupported(format!(
                    "needs {allowed}{subject}, not {actual}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn check_options(&self, op: &OpTable, shape: &Shape) -> Result<()> {
        for key in op.keys.iter().filter(|key| key.is_option()) {
            let name = key.name;
            if let Some(value) = shape.get(name).filter(|_| !self.supports.contains(&name)) {
                return Err(Error::unsupported(format!(
                    "does not support {name}={value}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn check_constraints(&self, shape: &Shape) -> Result<()> {
        match self
            .constraints
            .iter()
            .find(|Constraint(_, holds)| !holds(shape))
        {
            Some(Constraint(text, _)) => Err(Error::unsupported(format!("needs {text}"))),
            None => Ok(()),
        }
    }
}
