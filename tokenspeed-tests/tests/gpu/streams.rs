//! One tensor on several streams. Each test keeps a stream busy, so that a missing wait shows.

use tokenspeed_kernel::{
    DType, Device, Graph, Result, Tensor, View, ViewMut,
    cuda::{Launch, Module},
    ops::sampling::{Argmax, argmax},
};

use crate::gpu;

const LEN: usize = 1024;

static MODULE: Module = Module::from_source(
    "streams.cu",
    r#"extern "C" __global__ void spin() {
           const long long start = clock64();
           while (clock64() - start < 100000000) {}
       }
       extern "C" __global__ void add_one(const int* x, int* out) { out[threadIdx.x] = x[threadIdx.x] + 1; }"#,
);

/// Two streams of one GPU, with the module loaded, since loading it synchronises.
fn two_streams() -> Result<[Device; 2]> {
    let devices = [gpu(), gpu()];
    for name in ["spin", "add_one"] {
        MODULE.function(devices[0].stream()?, name)?;
    }
    Ok(devices)
}

/// Queues about 50 ms of work.
fn keep_busy(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    // SAFETY: the kernel touches no memory.
    unsafe {
        MODULE
            .function(stream, "spin")?
            .launch(stream, Launch::new(1, 1), &[])
    }
}

fn add_one(device: &Device, x: View<'_>, out: ViewMut<'_>) -> Result<()> {
    let stream = device.stream()?;
    let addresses = [x.cuda_address(device)?, out.cuda_address(device)?];
    let launch = Launch::new(1, x.len().min(out.len()) as u32);
    // SAFETY: there is a thread per element of both.
    unsafe {
        MODULE
            .function(stream, "add_one")?
            .launch(stream, launch, &[&addresses[0], &addresses[1]])
    }
}

fn zeros(device: &Device) -> Result<Tensor> {
    let tensor = Tensor::zeros(device, DType::I32, &[LEN])?;
    device.synchronize()?;
    Ok(tensor)
}

fn is_idle(device: &Device) -> Result<bool> {
    let marker = device.stream()?.record_event(None)?;
    std::thread::sleep(std::time::Duration::from_millis(5));
    Ok(marker.is_complete())
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_follows_the_fill_and_a_read_follows_the_kernel() -> Result<()> {
    let [owner, user] = two_streams()?;
    let mut x = zeros(&owner)?;
    let mut out = zeros(&owner)?;
    keep_busy(&owner)?;
    x.fill_bytes(1)?;
    add_one(&user, x.view(), out.view_mut())?;
    assert_eq!(out.to_vec::<i32>()?, [0x0101_0102; LEN]);

    keep_busy(&user)?;
    add_one(&user, out.view(), x.view_mut())?;
    assert_eq!(x.to_vec::<i32>()?, [0x0101_0103; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_fill_and_a_free_follow_another_streams_read() -> Result<()> {
    let [owner, user] = two_streams()?;
    let mut x = zeros(&owner)?;
    let mut out = zeros(&user)?;
    keep_busy(&user)?;
    add_one(&user, x.view(), out.view_mut())?;
    x.fill_bytes(1)?;
    assert_eq!(out.to_vec::<i32>()?, [1; LEN]);

    keep_busy(&user)?;
    add_one(&user, x.view(), out.view_mut())?;
    drop(x);
    let _reuser = zeros(&owner)?;
    assert_eq!(out.to_vec::<i32>()?, [0x0101_0102; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn streams_that_share_weights_do_not_wait_for_each_other() -> Result<()> {
    let [owner, user] = two_streams()?;
    let weights = zeros(&owner)?;
    let mut owners_out = zeros(&owner)?;
    let mut users_out = zeros(&user)?;
    add_one(&user, weights.view(), users_out.view_mut())?;
    for _ in 0..10 {
        keep_busy(&owner)?;
    }
    add_one(&owner, weights.view(), owners_out.view_mut())?;
    add_one(&user, weights.view(), users_out.view_mut())?;
    assert_eq!(users_out.to_vec::<i32>()?, [1; LEN]);
    assert!(!is_idle(&owner)?, "the second stream waited for the first");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn halves_that_two_streams_write_are_both_waited_for() -> Result<()> {
    let [owner, user] = two_streams()?;
    let third = gpu();
    let x = zeros(&owner)?;
    let mut halves = zeros(&owner)?;
    let mut out = zeros(&third)?;
    let (first, second) = halves.view_mut().split_at(LEN / 2)?;
    keep_busy(&user)?;
    add_one(&owner, x.view(), second)?;
    add_one(&user, x.view(), first)?;
    add_one(&third, halves.view(), out.view_mut())?;
    assert_eq!(out.to_vec::<i32>()?, [2; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn each_replay_is_ordered_with_the_tensors_of_another_stream() -> Result<()> {
    let [owner, user] = two_streams()?;
    let mut x = zeros(&owner)?;
    let mut out = zeros(&owner)?;
    // SAFETY: both tensors outlive the graph.
    let graph = unsafe { Graph::capture(&user, || add_one(&user, x.view(), out.view_mut())) }?;
    for byte in 1..3 {
        keep_busy(&owner)?;
        x.fill_bytes(byte)?;
        graph.replay()?;
        assert_eq!(
            out.to_vec::<i32>()?,
            [i32::from_ne_bytes([byte; 4]) + 1; LEN]
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn weights_can_be_used_while_their_own_stream_captures() -> Result<()> {
    let [owner, user] = two_streams()?;
    let mut weights = zeros(&owner)?;
    let mut owners_out = zeros(&owner)?;
    let mut users_out = zeros(&user)?;
    keep_busy(&owner)?;
    weights.fill_bytes(1)?;
    let work = || {
        add_one(&owner, weights.view(), owners_out.view_mut())?;
        add_one(&user, weights.view(), users_out.view_mut())
    };
    // SAFETY: the tensors outlive the graph.
    unsafe { Graph::capture(&owner, work) }?.replay()?;
    assert_eq!(users_out.to_vec::<i32>()?, [0x0101_0102; LEN]);
    assert_eq!(owners_out.to_vec::<i32>()?, [0x0101_0102; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_cudarc_slice_is_ordered_with_its_own_stream() -> Result<()> {
    let [owner, user] = two_streams()?;
    let x = zeros(&user)?;
    let mut slice = owner.stream()?.alloc_zeros::<i32>(LEN)?;
    keep_busy(&user)?;
    add_one(
        &user,
        x.view(),
        ViewMut::from_cuda(&owner, &mut slice, &[LEN])?,
    )?;
    assert_eq!(owner.stream()?.clone_dtoh(&slice)?, [1; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_tensor_outlives_the_streams_that_used_it() -> Result<()> {
    let [owner, _] = two_streams()?;
    let mut x = zeros(&owner)?;
    let mut out = zeros(&owner)?;
    for _ in 0..50 {
        add_one(&gpu(), x.view(), out.view_mut())?;
        std::mem::swap(&mut x, &mut out);
    }
    assert_eq!(x.to_vec::<i32>()?, [50; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_op_can_be_called_while_scratch_is_held() -> Result<()> {
    let device = gpu();
    let mut logits = vec![0f32; 100_000];
    logits[77_777] = 1.0;
    let logits = Tensor::from_slice(&device, &logits, &[1, 100_000])?;
    let zero = zeros(&device)?;
    let mut out = zeros(&device)?;
    let mut work = || {
        let mut held = device.scratch_tensor(DType::I32, &[LEN])?;
        add_one(&device, zero.view(), held.view_mut())?;
        // This op borrows scratch of its own.
        argmax(
            &device,
            Argmax::new(logits.view(), held.view_mut().rows(LEN - 1..LEN)?)?,
        )?;
        add_one(&device, held.view(), out.view_mut())
    };
    // SAFETY: the tensors and the device outlive the graph.
    unsafe { Graph::capture(&device, &mut work) }?.replay()?;
    assert_eq!(
        out.to_vec::<i32>()?,
        [&[2; LEN - 1][..], &[77_778]].concat()
    );
    Ok(())
}
