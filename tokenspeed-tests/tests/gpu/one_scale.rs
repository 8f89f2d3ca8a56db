//! Quantization with one scale per tensor, whose blocks wait for each other.

use tokenspeed_kernel::{
    DType, Device, Error, Graph, Result, Tensor,
    cuda::{Launch, Module},
    ops::quantization::{Fp8WithScale, Granularity},
    registry,
};

use crate::gpu;

/// Ones, their fp8 and their scale.
struct Ones([Tensor; 3]);

impl Ones {
    fn new(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        let zeros = |dtype, dims: &[usize]| Tensor::zeros(device, dtype, dims);
        Ok(Self([
            zeros(dtype, &[1, len])?,
            zeros(DType::F8E4M3, &[1, len])?,
            zeros(DType::F32, &[1])?,
        ]))
    }

    /// Puts `peak` at `at` and NaN beside it.
    fn plant(&mut self, at: usize, peak: f64) -> Result<()> {
        let x = &mut self.0[0];
        let encoded = |value| {
            let mut element = [0; 2];
            x.dtype().encode(value, &mut element);
            element
        };
        let mut elements = vec![encoded(1.0); x.len()];
        (elements[at], elements[at ^ 1], elements[at ^ 2]) =
            (encoded(peak), encoded(f64::NAN), encoded(f64::NAN));
        x.write_bytes(elements.as_flattened())
    }

    fn quantize(&mut self, device: &Device) -> Result<()> {
        let [x, out, scale] = &mut self.0;
        let op = Fp8WithScale::new(
            x.view(),
            out.view_mut(),
            scale.view_mut(),
            Granularity::Tensor,
        )?;
        registry()?.kernel("cuda_fp8_with_scale")?.run(device, op)
    }

    fn check(&self, at: usize, peak: f32) -> Result<()> {
        let (out, scale) = (self.0[1].to_f32()?, self.0[2].to_f32()?[0]);
        assert!(
            (scale * 448.0 / peak.abs() - 1.0).abs() < 1e-6,
            "the peak at {at} gives the scale {scale}"
        );
        assert!(
            out[at] == 448f32.copysign(peak) && out[at ^ 1].is_nan() && out[at ^ 2].is_nan(),
            "at {at}"
        );
        assert_eq!(
            out.iter()
                .filter(|&&value| value == 448.0 / peak.abs())
                .count(),
            out.len() - 3,
            "at {at}"
        );
        Ok(())
    }
}

/// Two blocks take 8,192 elements a round. They hold 54 rounds, and read the others twice.
#[test]
#[ignore = "needs a GPU"]
fn exact_the_peak_is_found_in_every_round() -> Result<()> {
    const LEN: usize = 90 * 8192 + 40;
    for (dtype, config) in [
        (DType::BF16, "blocks2"),
        (DType::F16, "blocks2"),
        (DType::BF16, "two_launches"),
    ] {
        let device = gpu().with_config(Some(config));
        let mut ones = Ones::new(&device, dtype, LEN)?;
        for at in (0..LEN).step_by(8101).chain([LEN - 1]) {
            let peak = [-4.0, 2.0, 8.0][at % 3];
            ones.plant(at, peak.into())
                .and_then(|()| ones.quantize(&device))?;
            ones.check(at, peak)?;
        }
    }
    Ok(())
}

/// Each launch wants every multiprocessor, so two that each got some would wait for ever.
#[test]
#[ignore = "needs a GPU"]
fn two_streams_and_their_graphs_do_not_deadlock() {
    let work = || -> Result<()> {
        let device = gpu().with_overlap(true);
        let mut ones = Ones::new(&device, DType::BF16, 1 << 22)?;
        let twice = || {
            ones.quantize(&device)
                .and_then(|()| ones.quantize(&device.with_config(Some("two_launches"))))
        };
        // SAFETY: the tensors outlive the graph.
        let graph = unsafe { Graph::capture(&device, twice) }?;
        ones.plant(12345, -4.0)?;
        (0..2000).try_for_each(|_| graph.replay().and_then(|()| ones.quantize(&device)))?;
        ones.check(12345, -4.0)
    };
    std::thread::scope(|threads| {
        [threads.spawn(work), threads.spawn(work)]
            .into_iter()
            .for_each(|thread| thread.join().unwrap().unwrap())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_cooperative_launch_that_does_not_fit_is_unsupported() -> Result<()> {
    static EMPTY: Module =
        Module::from_source("empty.cu", r#"extern "C" __global__ void empty() {}"#);
    let device = gpu();
    let (stream, function) = (device.stream()?, EMPTY.function(device.stream()?, "empty")?);
    // SAFETY: the kernel is empty.
    let launch =
        |blocks| unsafe { function.launch(stream, Launch::new(blocks, 1024).cooperative(), &[]) };
    assert!(matches!(
        launch(3 * device.info().processors),
        Err(Error::Unsupported(_))
    ));
    launch(device.info().processors).and_then(|()| device.synchronize())
}
