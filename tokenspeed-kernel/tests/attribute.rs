//! `#[kernel]` on odd but legal functions, and its compile errors.
#![forbid(unsafe_code)]
#![deny(warnings, clippy::pedantic)]
#![allow(
    clippy::unnecessary_wraps,
    clippy::needless_pass_by_value,
    clippy::unused_self
)]

use std::cell::Cell;

use tokenspeed_kernel::{
    DType, Device, Error, Problem, Result, View, ViewMut, kernel, ops::gemm::Mm, registry, shape,
};

struct Layer<T>(T);

impl<T: Copy> Layer<T> {
    #[kernel(family = "layer", mode = "a")]
    fn forward(&self, tokens: usize, (_, _): (u8, u8), _unused: i32) -> (T, usize) {
        (self.0, tokens)
    }

    #[kernel(family = "gemm", mode = "mm")]
    fn associated(_: &Device, _: Mm<'_>) {}

    #[kernel(family = "gemm", mode = "mm")]
    fn method(&self, _device: &Device, _op: Mm<'_>, _split: u32) {}
}

trait Model {
    #[kernel(family = "layer", mode = "b", dtype = DType::F16, shape(N = values.len(), causal = true))]
    fn forward<'a, const N: usize>(values: &'a [f32; N], _: &impl Fn()) -> &'a f32 {
        &values[0]
    }
}

impl Model for () {}

#[derive(Default)]
struct Settings;

#[kernel(family = "not", mode = "an_op")]
fn r#loop(_: &Device, mut settings: Settings) -> impl Sized + use<> {
    std::mem::take(&mut settings)
}

#[kernel(family = "gemm", mode = "mm", profile_only)]
fn wrapper(_: &Device, op: Mm<'_>) -> usize {
    op.m()
}

const TILE: usize = 8;

#[kernel(
    family = "gemm",
    mode = "mm",
    name = "picky",
    solution = "mine",
    priority = 19,
    tags = ["latency"],
    device = "cpu",
    dtypes(a = [fp32, fp8], out = [fp32]),
    constraints(K % self::TILE == 0, M <= 2 * N),
    supports = ["bias"],
    configs = ["small"],
)]
fn with_every_option(device: &Device, _op: Mm) -> std::io::Result<()> {
    Err(std::io::Error::other(format!(
        "ran with {:?}",
        device.config()
    )))
}

#[kernel(family = "gemm", mode = "mm", requires = ["memory:tma"])]
fn needs_hopper(_: &Device, _: Mm<'_>) {}

macro_rules! generated {
    ($name:ident, $op:ty) => {
        #[kernel(family = "gemm", mode = "mm")]
        fn $name(_: &Device, op: $op) -> Result<()> {
            op.a().as_slice::<i32>().map(drop)
        }
    };
}
generated!(from_a_macro, Mm<'_>);

#[kernel(family = "lazy", mode = "shape", shape(N = evaluations.replace(1)))]
fn lazy(evaluations: &Cell<u32>) {}

fn with_op<R>(use_it: impl FnOnce(Mm<'_>) -> R) -> R {
    let (input, mut out) = ([0f32; 8], [0f32]);
    let view = View::from_slice(&input, &[1, 8]).unwrap();
    use_it(
        Mm::new(
            view.clone(),
            view,
            ViewMut::from_slice(&mut out, &[1, 1]).unwrap(),
        )
        .unwrap(),
    )
}

#[test]
fn functions_keep_their_behaviour_and_off_evaluates_nothing() {
    assert_eq!(
        (
            Layer(7).forward(3, (0, 0), 0),
            <()>::forward(&[2.0], &|| ()).to_bits()
        ),
        ((7, 3), 2f32.to_bits())
    );
    assert_eq!(with_op(|op| wrapper(&Device::cpu(), op)), 1);
    with_op(|op| Layer(0).method(&Device::cpu(), op, 1));
    let evaluations = Cell::new(0);
    lazy(&evaluations);
    assert_eq!(evaluations.get(), 0);
}

#[test]
fn only_functions_of_a_device_and_an_op_can_be_benchmarked() {
    let ours = registry()
        .unwrap()
        .kernels()
        .iter()
        .filter(|kernel| kernel.crate_name() == "attribute");
    let (runnable, profiled): (Vec<&&tokenspeed_kernel::Kernel>, Vec<_>) =
        ours.partition(|kernel| kernel.op().is_some());
    assert_eq!(
        runnable
            .iter()
            .map(|kernel| kernel.name())
            .collect::<Vec<_>>(),
        ["associated", "from_a_macro", "needs_hopper", "picky"]
    );
    assert_eq!(
        profiled
            .iter()
            .map(|kernel| kernel.name())
            .collect::<Vec<_>>(),
        ["method", "wrapper", "forward", "forward", "lazy", "loop"]
    );
}

#[test]
fn options_decide_what_a_kernel_is_given() {
    let (cpu, find) = (Device::cpu(), |name| {
        registry().unwrap().kernel(name).unwrap()
    });
    let picky = find("picky");
    assert_eq!(
        (picky.solution(), picky.priority(), picky.tags()),
        ("mine", 19, &["latency"][..])
    );
    assert_eq!(
        (find("associated").solution(), find("associated").priority()),
        ("attribute", 10)
    );
    let fits = shape!(M = 2, N = 1, K = 8, bias = true);
    for (dtype, shape, reason) in [
        (DType::F32, fits.clone(), None),
        (
            DType::BF16,
            fits.clone(),
            Some("needs fp32 or fp8 for a, not bf16"),
        ),
        (
            DType::F8E4M3,
            fits.clone(),
            Some("needs fp32 for out, not bf16"),
        ),
        (
            DType::F32,
            fits.clone().with("M", 3),
            Some("needs M <= 2 * N"),
        ),
        (
            DType::F32,
            fits.clone().with("alpha", true),
            Some("does not support alpha=true"),
        ),
    ] {
        assert_eq!(
            picky
                .check(cpu.info(), &Problem::new(dtype, shape))
                .err()
                .map(|error| error.to_string())
                .as_deref(),
            reason
        );
    }
    assert_eq!(
        find("needs_hopper")
            .check_device(cpu.info())
            .unwrap_err()
            .to_string(),
        "needs a CUDA device"
    );
    let run = |name, config| with_op(|op| find(name).run(&cpu.with_config(config), op));
    assert_eq!(
        run("picky", Some("small")).unwrap_err().to_string(),
        "ran with Some(\"small\")"
    );
    assert!(
        run("picky", Some("large"))
            .unwrap_err()
            .to_string()
            .contains("no configuration \"large\"")
    );
    assert!(
        matches!(run("from_a_macro", None), Err(Error::Unsupported(_)))
            && run("associated", None).is_ok()
    );
}

#[test]
fn misuse_is_a_compile_error_on_the_users_token() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
