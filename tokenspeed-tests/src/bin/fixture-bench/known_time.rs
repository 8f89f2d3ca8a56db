//! Kernels whose time is known, to test the timers with. `FIXTURE_SLOWDOWN=0.05` plants 5%.

use std::time::{Duration, Instant};

use tokenspeed_kernel::{
    Bindings, DType, Device, DeviceInfo, Expected, Key, Op, OperandSpec, Operands, Problem,
    Purpose, Result, Shape, View, ViewMut, cuda::Launch, kernel, ops::gemm::Mm, registry, shape,
};

fn slowdown() -> f64 {
    std::env::var("FIXTURE_SLOWDOWN")
        .ok()
        .and_then(|share| share.parse().ok())
        .unwrap_or(0.0)
}

fn spin_on_host(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// `out[0] = x[0]`, after `ns` nanoseconds or a read of all of `x`.
struct First<'a> {
    x: View<'a>,
    out: ViewMut<'a>,
    ns: usize,
}

impl<'a> Op<'a> for First<'a> {
    const FAMILY: &'static str = "test";
    const MODE: &'static str = "first";
    const KEYS: &'static [Key] = &[Key::size("len").bounds(&["max_len"]), Key::size("ns")];
    const DTYPES: &'static [DType] = &[DType::F32];

    fn describe(&self) -> Problem {
        Problem::new(DType::F32, shape!(len = self.x.len(), ns = self.ns))
    }

    fn operands(problem: &Problem) -> Result<Vec<OperandSpec>> {
        Ok(vec![
            OperandSpec::input("x", DType::F32, &[problem.shape.size("len")?]),
            OperandSpec::output("out", DType::F32, &[1]),
        ])
    }

    fn bind(mut bindings: Bindings<'a>) -> Result<Self> {
        Ok(Self {
            x: bindings.input("x")?,
            out: bindings.output("out")?,
            ns: bindings.problem().shape.size("ns")?,
        })
    }

    fn reference(_: &Device, operands: &Operands) -> Result<Vec<Expected>> {
        Ok(vec![Expected::within_roundings(
            "out",
            vec![operands.get("x")?.to_f32()?[0].into()],
            0,
        )])
    }

    fn flops(_: &Problem) -> Result<f64> {
        Ok(0.0)
    }

    fn shapes(_: Purpose, _: DType, _: &DeviceInfo) -> Vec<Shape> {
        [1000, 5000, 50_000]
            .map(|ns| shape!(len = 1, ns = ns))
            .into()
    }
}

/// On a GPU it counts cycles of the highest clock.
fn spin_on(device: &Device, op: &mut First<'_>, ns: usize) -> Result<()> {
    let ns = ns as f64 * (1.0 + slowdown());
    let Ok(stream) = device.stream() else {
        spin_on_host(Duration::from_nanos(ns as u64));
        op.out.reborrow().into_slice::<f32>()?[0] = op.x.as_slice::<f32>()?[0];
        return Ok(());
    };
    let (x, out, cycles) = (
        op.x.cuda_address(device)?,
        op.out.cuda_address(device)?,
        (ns * device.info().clock_khz as f64 / 1e6) as i64,
    );
    // SAFETY: the kernel touches one element of each.
    unsafe {
        crate::MODULE.function(stream, "spin")?.launch(
            stream,
            Launch::new(1, 1),
            &[&x, &out, &cycles],
        )
    }
}

#[kernel(family = "test", mode = "first")]
fn spin(device: &Device, mut op: First<'_>) -> Result<()> {
    let ns = op.ns;
    spin_on(device, &mut op, ns)
}

#[kernel(family = "test", mode = "first", device = "cuda")]
fn spin_after_host_delay(device: &Device, op: First<'_>) -> Result<()> {
    spin_on_host(Duration::from_micros(200));
    spin(device, op)
}

#[kernel(family = "test", mode = "first", device = "cuda")]
fn spin_in_halves_with_host_gap(device: &Device, mut op: First<'_>) -> Result<()> {
    let half = op.ns / 2;
    spin_on(device, &mut op, half)?;
    spin_on_host(Duration::from_micros(200));
    spin_on(device, &mut op, half)
}

/// The stream that it was given never hears of the work.
#[kernel(family = "test", mode = "first", device = "cuda")]
fn spin_on_side_stream(device: &Device, op: First<'_>) -> Result<()> {
    spin(&*device.attachment(|| Device::open(device.id()))?, op)
}

#[kernel(family = "test", mode = "first", device = "cuda")]
fn spin_and_synchronize(device: &Device, op: First<'_>) -> Result<()> {
    spin(device, op).and(device.synchronize())
}

#[kernel(family = "test", mode = "first", device = "cuda", constraints(len % 1024 == 0))]
fn read(device: &Device, op: First<'_>) -> Result<()> {
    let (stream, x, out) = (
        device.stream()?,
        op.x.cuda_address(device)?,
        op.out.cuda_address(device)?,
    );
    // SAFETY: each block reads 1024 elements.
    unsafe {
        crate::MODULE.function(stream, "read")?.launch(
            stream,
            Launch::new(op.x.len() / 1024, 256),
            &[&x, &out],
        )
    }
}

/// A real kernel with the machine's real noise, and then the planted share of its time again.
#[kernel(family = "gemm", mode = "mm", device = "cpu")]
fn slowed_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    let start = Instant::now();
    registry()?.kernel("cpu_packed_mm")?.run(device, op)?;
    spin_on_host(start.elapsed().mul_f64(slowdown()));
    Ok(())
}
