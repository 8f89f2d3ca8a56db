//! What a list of tasks refuses.

use tokenspeed_kernel::{
    DType, Device, Error, Result, Tensor, View,
    ops::step::{Attention, Experts, Schedule, Step, Tasks},
};

fn zeros(dims: &[usize]) -> Tensor {
    Tensor::zeros(&Device::cpu(), DType::F32, dims).unwrap()
}

fn message<T>(result: Result<T>) -> String {
    result.err().unwrap().to_string()
}

#[test]
fn each_wrong_operand_is_named_and_adds_no_task() -> Result<()> {
    let embeddings = zeros(&[5, 8]);
    let tokens = View::from_slice(&[1; 9], &[9])?;
    assert_eq!(
        message(Tasks::embed(embeddings.view(), tokens.clone())),
        "a step has at most 8 sequences, not 9"
    );
    let (mut tasks, x) = Tasks::embed(embeddings.view(), tokens.rows(0..2)?)?;

    let narrow = zeros(&[3, 7]);
    let odd = zeros(&[3, 8]);
    let of_bf16 = Tensor::zeros(&Device::cpu(), DType::BF16, &[8, 8])?;
    let w13 = zeros(&[3, 4, 8]);
    let w2 = zeros(&[3, 8, 2]);
    let experts = |top_k| Experts::new(odd.view(), w13.view(), w2.view(), top_k);
    let mut wide = zeros(&[2, 16]);
    let (strided, _) = wide.view_mut().split(1, 8)?;
    for (refusal, cause) in [
        (
            message(tasks.linear(x, narrow.view())),
            "weights must be [1 or more, 8], not [3, 7]",
        ),
        (
            message(tasks.linear(x, of_bf16.view())),
            "weights must be fp32, not bf16",
        ),
        (
            message(tasks.swiglu(x, odd.view())),
            "an even number of rows, not 3",
        ),
        (
            message(tasks.add_linear(x, x, odd.view())),
            "the residual has 8 columns, but what is added to it has 3",
        ),
        (
            message(tasks.linear(x.normalized(odd.view(), 0.1), odd.view())),
            "the norm's weight must be [8]",
        ),
        (
            message(tasks.add_experts(x, x, experts(4))),
            "top_k=4 must be from 1 to the 3 experts",
        ),
        (message(tasks.store(x, strided)), "out must be contiguous"),
    ] {
        assert!(refusal.contains(cause), "{refusal}");
    }
    tasks.run_by_ops(&Device::cpu())
}

#[test]
fn an_activation_that_the_list_does_not_give_is_refused() -> Result<()> {
    let square = zeros(&[8, 8]);
    let start = || Tasks::embed(square.view(), View::from_slice(&[0], &[1])?);
    let (mut longer, x) = start()?;
    let later = longer.linear(x, square.view())?;
    let (mut shorter, _) = start()?;
    assert!(message(shorter.linear(later, square.view())).contains("another list"));
    Ok(())
}

#[test]
fn by_ops_an_index_out_of_range_is_an_error() {
    let run = |token: i32, len: i32, page: i32| {
        let embeddings = zeros(&[5, 6]);
        let cos_sin = zeros(&[4, 2]);
        let mut caches = [(); 2].map(|()| zeros(&[1, 8, 1, 2]));
        let [k_cache, v_cache] = caches.each_mut().map(Tensor::view_mut);
        let indices = [token, len, page];
        let indices = View::from_slice(&indices, &[3])?;
        let page_table = indices.rows(2..3)?.reshape(&[1, 1])?;
        let layer = Attention::new(
            k_cache,
            v_cache,
            page_table,
            indices.rows(1..2)?,
            cos_sin.view(),
        );
        let (mut tasks, qkv) = Tasks::embed(embeddings.view(), indices.rows(0..1)?)?;
        tasks.attention(qkv, layer)?;
        tasks.run_by_ops(&Device::cpu())
    };
    run(4, 4, 0).unwrap();
    assert_eq!(message(run(5, 4, 0)), "the token 5 is not from 0 to 4");
    assert_eq!(message(run(4, 0, 0)), "the length 0 is not from 1 to 4");
    assert_eq!(message(run(4, 5, 0)), "the length 5 is not from 1 to 4");
    assert_eq!(message(run(4, 4, -1)), "the page -1 is not from 0 to 0");
}

#[test]
fn the_cpu_has_no_persistent_step() -> Result<()> {
    let embeddings = zeros(&[5, 8]);
    let (tasks, _) = Tasks::embed(embeddings.view(), View::from_slice(&[0], &[1])?)?;
    let refusal = Step::new(&Device::cpu(), &tasks, Schedule::Persistent).err();
    assert!(matches!(refusal, Some(Error::Unsupported(_))));
    Ok(())
}
