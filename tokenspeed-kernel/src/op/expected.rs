//! What a reference says about one output.

use std::{fmt, panic::RefUnwindSafe, sync::Arc};

use super::Judgement;
use crate::Result;

/// How far from the reference a kernel may be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tolerance {
    /// Arithmetic in fp32, and one rounding to the output's dtype.
    #[default]
    Strict,
    /// Also the rounding of an intermediate to the input's dtype, where the op's reference
    /// [bounds it](Expected::with_intermediate_errors).
    Common,
}

type JudgeFn = dyn Fn(&mut Judgement<'_>) -> Result<()> + Send + Sync + RefUnwindSafe;

#[derive(Clone)]
pub(super) struct Judge(pub Arc<JudgeFn>);

impl fmt::Debug for Judge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Judge")
    }
}

/// The right values of one output, and how far a right kernel may be from each.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Expected {
    /// The output's role.
    pub role: &'static str,
    /// Its exact values, in row-major order.
    pub values: Vec<f64>,
    /// Per value, the most that the kernel's arithmetic may err before it rounds to the output's
    /// dtype. The verifier adds that rounding itself.
    pub arithmetic_errors: Vec<f32>,
    /// Per value, what [`Tolerance::Common`] allows besides. Empty if that is nothing.
    pub intermediate_errors: Vec<f32>,
    pub(super) judge: Option<Judge>,
}

impl Expected {
    /// Values with a bound on each one's arithmetic error.
    pub fn new(role: &'static str, values: Vec<f64>, arithmetic_errors: Vec<f32>) -> Self {
        Self {
            role,
            values,
            arithmetic_errors,
            intermediate_errors: Vec::new(),
            judge: None,
        }
    }

    /// Values that take `roundings` fp32 operations each, with no cancellation.
    pub fn within_roundings(role: &'static str, values: Vec<f64>, roundings: u32) -> Self {
        let errors = values
            .iter()
            .map(|value| value.abs() as f32 * roundings as f32 * f32::EPSILON / 2.0)
            .collect();
        Self::new(role, values, errors)
    }

    /// Per value, the most that it moves if a kernel rounds an intermediate to the input's dtype.
    #[must_use]
    pub fn with_intermediate_errors(self, intermediate_errors: Vec<f32>) -> Self {
        Self {
            intermediate_errors,
            ..self
        }
    }

    /// For an op with several right answers. `judge` sees a call's outputs before they are compared,
    /// and says which choices of the kernel are right. What it leaves alone is compared as usual.
    ///
    /// ```
    /// # use tokenspeed_kernel::Expected;
    /// // Either index of a tie is right.
    /// let scores = [3.0, 7.0, 7.0];
    /// Expected::within_roundings("best", vec![1.0], 0).judged_by(move |judgement| {
    ///     let chosen = judgement.actual("best", 0)?;
    ///     if chosen >= 0.0 && scores.get(chosen as usize) == Some(&7.0) {
    ///         judgement.accept("best", 0)?;
    ///     }
    ///     Ok(())
    /// });
    /// ```
    #[must_use]
    pub fn judged_by(
        self,
        judge: impl Fn(&mut Judgement<'_>) -> Result<()> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        Self {
            judge: Some(Judge(Arc::new(judge))),
            ..self
        }
    }
}
