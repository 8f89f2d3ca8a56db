//! `--export`: exactly the fields of Python tokenspeed's results, whose importer refuses any other.

use serde::{Deserialize, Serialize};
use tokenspeed_kernel::{Cost, Shape};

use super::{Input, save::MAX_MIB};
use crate::{CaseResult, Environment, Outcome, Result, results::Latency};

/// In the order of its sorted keys.
#[derive(Serialize, Deserialize)]
pub struct Exported {
    bandwidth_gb_s: Option<f64>,
    dtype: String,
    kernel_name: String,
    max_abs_diff: Option<f64>,
    max_latency_us: f64,
    max_rel_diff: Option<f64>,
    median_latency_us: f64,
    min_latency_us: f64,
    num_iters: usize,
    numerics_passed: Option<bool>,
    op_family: String,
    op_mode: String,
    p90_latency_us: f64,
    p99_latency_us: f64,
    platform_arch: String,
    shape_params: Shape,
    solution: String,
    tflops: Option<f64>,
    timestamp: String,
}

/// The format cannot hold a case that has no times, so those are left out.
pub fn of(results: &[CaseResult]) -> Vec<Exported> {
    let export = |result: &CaseResult| {
        let (latency, verdict) = (result.latency?, result.verdict.as_ref());
        Some(Exported {
            bandwidth_gb_s: result.gb_per_s(),
            dtype: result.dtype.clone(),
            kernel_name: result.kernel.clone(),
            max_abs_diff: verdict.map(|verdict| verdict.max_abs_diff),
            max_latency_us: latency.max,
            max_rel_diff: verdict.map(|verdict| verdict.max_rel_diff),
            median_latency_us: latency.p50,
            min_latency_us: latency.min,
            num_iters: latency.count,
            numerics_passed: (result.outcome != Outcome::Unverified)
                .then_some(result.outcome == Outcome::Passed),
            op_family: result.family.clone(),
            op_mode: result.mode.clone(),
            p90_latency_us: latency.p90,
            p99_latency_us: latency.p99,
            platform_arch: result.environment.platform.clone(),
            shape_params: result.shape.clone(),
            solution: result.solution.clone(),
            tflops: result.tflops(),
            timestamp: result.timestamp.clone(),
        })
    };
    results.iter().filter_map(export).collect()
}

pub fn read(input: &Input) -> Result<Vec<CaseResult>> {
    let text = without_non_finite(&input.bytes(MAX_MIB)?);
    let exported: Vec<Exported> =
        serde_json::from_slice(&text).map_err(|error| input.error(error))?;
    Ok(exported.into_iter().map(import).collect())
}

fn import(row: Exported) -> CaseResult {
    let p50 = row.median_latency_us;
    CaseResult {
        kernel: row.kernel_name,
        solution: row.solution,
        family: row.op_family,
        mode: row.op_mode,
        dtype: row.dtype,
        shape: row.shape_params,
        outcome: row.numerics_passed.map_or(Outcome::Unverified, |passed| {
            if passed {
                Outcome::Passed
            } else {
                Outcome::Wrong
            }
        }),
        reason: None,
        is_baseline: false,
        environment: Environment {
            platform: row.platform_arch,
            ..Environment::default()
        },
        timestamp: row.timestamp,
        cost: row
            .tflops
            .zip(row.bandwidth_gb_s)
            .map(|(tflops, gb_s)| Cost::new(tflops * p50 * 1e6, gb_s * p50 * 1e3)),
        roofline: None,
        verdict: None,
        latency: Some(Latency {
            p50,
            p90: row.p90_latency_us,
            p99: row.p99_latency_us,
            min: row.min_latency_us,
            max: row.max_latency_us,
            count: row.num_iters,
        }),
        timing: None,
    }
}

/// Python writes bare `NaN` and `Infinity`, which are not JSON. They become `null`.
fn without_non_finite(mut rest: &[u8]) -> Vec<u8> {
    let (mut clean, mut in_string) = (Vec::with_capacity(rest.len()), false);
    while let Some(&byte) = rest.first() {
        let word = ["NaN", "Infinity", "-Infinity"]
            .into_iter()
            .find(|word| !in_string && rest.starts_with(word.as_bytes()));
        let len = word.map_or(if byte == b'\\' { rest.len().min(2) } else { 1 }, str::len);
        clean.extend_from_slice(if word.is_some() {
            b"null"
        } else {
            &rest[..len]
        });
        in_string ^= byte == b'"';
        rest = &rest[len..];
    }
    clean
}
