//! The configuration that a caller asks of a kernel.

use std::{borrow::Cow, fmt::Display, str::FromStr};

use super::Device;
use crate::{Error, Result};

#[derive(Clone, Copy, Default)]
pub(super) struct Config {
    label: Option<&'static str>,
    /// Once a kernel has it, it is not passed on to the kernels which that one calls.
    is_delivered: bool,
}

impl Device {
    /// The same device, asking the next kernel for one of the configurations that it declares.
    /// The ops which that kernel calls make their own choice.
    #[must_use]
    pub fn with_config(&self, config: Option<&'static str>) -> Self {
        let config = Config {
            label: config,
            is_delivered: false,
        };
        Self {
            config,
            ..self.clone()
        }
    }

    /// The configuration that the caller asked for. With `None`, the kernel chooses.
    pub fn config(&self) -> Option<&'static str> {
        self.config.label
    }

    /// The configuration as a value of a type that parses it.
    pub fn config_as<T: FromStr<Err: Display>>(&self) -> Result<Option<T>> {
        let parse = |label: &str| {
            let refuse = |cause| Error::invalid(format!("the configuration {label:?}: {cause}"));
            label.parse().map_err(refuse)
        };
        self.config().map(parse).transpose()
    }

    /// One value of a configuration that comes from a grid, such as `configs(BLOCK_M = [64, 128])`.
    ///
    /// ```
    /// let device = tokenspeed_kernel::Device::cpu().with_config(Some("BLOCK_M=64,SPLIT=true"));
    /// assert_eq!(device.config_value::<usize>("BLOCK_M")?, Some(64));
    /// assert_eq!(device.config_value::<bool>("SPLIT")?, Some(true));
    /// assert!(device.config_value::<usize>("BLOCK_N").is_err());
    /// # Ok::<(), tokenspeed_kernel::Error>(())
    /// ```
    pub fn config_value<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let Some(label) = self.config() else {
            return Ok(None);
        };
        let Some((_, value)) = self.config_values().find(|(known, _)| *known == name) else {
            return Err(Error::invalid(format!(
                "the configuration {label:?} has no {name}"
            )));
        };
        let refuse = |cause| Error::invalid(format!("the configuration's {name}={value}: {cause}"));
        value.parse().map(Some).map_err(refuse)
    }

    /// Each name and value of a configuration that comes from a grid.
    pub fn config_values(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        let settings = self.config().unwrap_or_default().split(',');
        settings.filter_map(|setting| setting.split_once('='))
    }

    /// The device as a kernel gets it: without the configuration of a kernel further out.
    #[inline]
    pub(crate) fn for_kernel(&self) -> Cow<'_, Self> {
        if self.config.label.is_none() {
            return Cow::Borrowed(self);
        }
        let config = Config {
            label: self.config.label.filter(|_| !self.config.is_delivered),
            is_delivered: true,
        };
        Cow::Owned(Self {
            config,
            ..self.clone()
        })
    }
}
