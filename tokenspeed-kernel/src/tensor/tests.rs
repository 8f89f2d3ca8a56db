use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};

use super::*;
use crate::Device;

#[test]
fn a_view_of_the_wrong_type_or_place_is_unsupported() {
    let tensor = Tensor::zeros(&Device::cpu(), DType::BF16, &[2]).unwrap();
    assert!(
        matches!(tensor.view().as_slice::<f32>(), Err(Error::Unsupported(why)) if why == "needs fp32, but the tensor is bf16")
    );
    assert!(matches!(
        tensor.cuda_address(&Device::cpu()),
        Err(Error::Unsupported(_))
    ));
}

#[test]
fn parts_of_a_view_are_those_elements_or_an_error() {
    let mut tensor = Tensor::from_slice(&Device::cpu(), &[0, 1, 2, 3, 4, 5], &[6]).unwrap();
    let view = tensor.view().reshape(&[3, 2]).unwrap();
    assert_eq!(view.rows(1..2).unwrap().as_slice::<i32>().unwrap(), [2, 3]);
    assert_eq!(
        view.rows(2..4).unwrap_err().to_string(),
        "a tensor of [3, 2] has no rows 2..4"
    );
    assert!(view.reshape(&[4]).is_err() && tensor.read_bytes(21, &mut [0; 4]).is_err());
    let (before, after) = tensor.view_mut().split_at(4).unwrap();
    assert_eq!(
        (before.dims(), &*after.into_slice::<i32>().unwrap()),
        (&[4][..], &[4, 5][..])
    );
    assert!(tensor.view_mut().split_at(7).is_err());
}

#[test]
fn impossible_sizes_are_errors() {
    let cpu = Device::cpu();
    assert!(matches!(
        Tensor::zeros(&cpu, DType::F32, &[usize::MAX, 2]),
        Err(Error::Invalid(_))
    ));
    assert!(matches!(
        Tensor::zeros(&cpu, DType::F32, &[1 << 60]),
        Err(Error::OutOfMemory { .. })
    ));
    assert!(matches!(
        View::from_slice(&[0f32; 5], &[2, 3]),
        Err(Error::Invalid(_))
    ));
}

#[test]
fn a_stray_write_is_found_at_its_offset() {
    let mut tensor = Tensor::guarded(&Device::cpu(), DType::F32, &[3], 64).unwrap();
    assert_eq!(tensor.damaged_guard().unwrap(), None);
    tensor.buffer.write(1024 + 12, &[0]).unwrap();
    assert_eq!(tensor.damaged_guard().unwrap(), Some(12));
    tensor.buffer.write(1023, &[0]).unwrap();
    assert_eq!(tensor.damaged_guard().unwrap(), Some(-1));
    tensor.restore_guards().unwrap();
    assert_eq!(tensor.damaged_guard().unwrap(), None);
}

/// The elements of a view in row-major order, found through its strides one by one.
fn elements(view: &View<'_>) -> Vec<i32> {
    if view.len() <= 1 {
        return view.as_slice().unwrap().to_vec();
    }
    let dim = view.dims().iter().position(|&size| size > 1).unwrap();
    let entry = |index| elements(&view.narrow(dim, index, 1).unwrap());
    (0..view.dims()[dim]).flat_map(entry).collect()
}

#[test]
fn narrow_and_transpose_pick_the_elements_worked_by_hand() {
    let values = Vec::from_iter(0..24);
    let cube = View::from_slice(&values, &[2, 3, 4]).unwrap();
    let part = cube.narrow(1, 1, 2).unwrap().narrow(2, 2, 2).unwrap();
    assert_eq!(elements(&part), [6, 7, 10, 11, 18, 19, 22, 23]);
    let swapped = part.transpose(0, 2).unwrap();
    assert_eq!(elements(&swapped), [6, 18, 10, 22, 7, 19, 11, 23]);
    assert!(matches!(part.as_slice::<i32>(), Err(Error::Unsupported(_))));
    assert!(matches!(
        swapped.as_rows::<i32>(),
        Err(Error::Unsupported(_))
    ));
    assert!(
        cube.narrow(0, 1, 1)
            .unwrap()
            .narrow(1, 1, 2)
            .unwrap()
            .is_contiguous()
    );
    assert!(cube.narrow(1, 3, 0).unwrap().is_empty());
    assert!(cube.narrow(1, 2, 2).is_err() && cube.narrow(1, 1, usize::MAX).is_err());
    assert!(cube.narrow(3, 0, 0).is_err() && cube.transpose(0, 3).is_err());
}

#[test]
fn rows_and_reshapes_of_random_views_keep_the_order_of_the_elements() {
    let values = Vec::from_iter(0..4 * 6 * 4 * 6);
    let mut random = SmallRng::seed_from_u64(0);
    let mut strided_reshapes = 0;
    for _ in 0..2000 {
        let mut view = View::from_slice(&values, &[4, 6, 4, 6]).unwrap();
        for _ in 0..2 {
            let dim = random.random_range(0..4);
            let len = random.random_range(1..=view.dims()[dim]);
            let start = random.random_range(0..=view.dims()[dim] - len);
            view = view.narrow(dim, start, len).unwrap();
        }
        view = view
            .transpose(random.random_range(0..3), random.random_range(0..3))
            .unwrap();
        let expected = elements(&view);
        if let Ok(rows) = view.as_rows::<i32>() {
            assert_eq!(Vec::from_iter(rows.iter()).concat(), expected);
        }

        let &[a, b, c, d] = view.dims() else {
            unreachable!()
        };
        let mut dims = [vec![a * b, c, d], vec![a, b * c, 1, d], vec![a, b, c * d]];
        dims.shuffle(&mut random);
        if let Ok(reshaped) = view.reshape(&dims[0]) {
            assert_eq!(elements(&reshaped), expected);
            assert_eq!(
                reshaped.reshape(view.dims()).unwrap().strides(),
                view.strides()
            );
            strided_reshapes += usize::from(!view.is_contiguous());
        }
    }
    assert!(strided_reshapes > 200);
}

#[test]
fn strides_stay_inside_the_memory_and_writable_ones_do_not_overlap() {
    let mut values = [1, 2, 3, 4, 5];
    let view = View::from_slice(&values, &[5]).unwrap();
    assert_eq!(
        elements(&view.as_strided(&[2, 2], &[3, 1]).unwrap()),
        [1, 2, 4, 5]
    );
    assert_eq!(
        elements(&view.as_strided(&[2, 2], &[0, 1]).unwrap()),
        [1, 2, 1, 2]
    );
    assert!(view.as_strided(&[2, 2], &[4, 1]).is_err());
    assert!(view.as_strided(&[3, 2], &[usize::MAX / 2, 1]).is_err());
    assert!(view.as_strided(&[2, 2], &[1]).is_err());
    assert!(
        view.as_strided(&[2], &[2])
            .unwrap()
            .as_strided(&[2], &[1])
            .is_err()
    );
    for strides in [[0, 1], [1, 1]] {
        let view = ViewMut::from_slice(&mut values, &[5]).unwrap();
        let error = view.into_strided(&[2, 2], &strides).unwrap_err();
        assert!(error.to_string().contains("overlaps itself"));
    }
}

#[test]
fn packed_views_keep_to_whole_bytes() {
    let cpu = Device::cpu();
    let tensor = Tensor::from_bytes(&cpu, DType::I4, &[0x21, 0x43, 0xf5, 0x87], &[2, 4]).unwrap();
    assert_eq!(
        tensor.to_f32().unwrap(),
        [1.0, 2.0, 3.0, 4.0, 5.0, -1.0, 7.0, -8.0]
    );
    let right = tensor.view().narrow(1, 2, 2).unwrap();
    let bytes = right
        .reinterpret(DType::U8)
        .unwrap()
        .as_rows::<u8>()
        .unwrap();
    assert_eq!(Vec::from_iter(bytes.iter()), [[0x43], [0x87]]);
    assert!(tensor.view().narrow(1, 1, 2).is_err() && tensor.view().narrow(1, 0, 3).is_err());
    assert!(Tensor::zeros(&cpu, DType::F4E2M1, &[2, 3]).is_err());
    assert!(right.reinterpret(DType::I32).is_err());
    let words = tensor
        .view()
        .reshape(&[8])
        .unwrap()
        .reinterpret(DType::U32)
        .unwrap();
    assert_eq!(words.as_slice::<u32>().unwrap(), [0x87f5_4321]);
}

#[test]
fn a_strided_tensor_copies_its_elements_and_guards_its_gaps() {
    for (strides, span) in [([3, 1], [1, 2, 255, 3, 4]), ([1, 3], [1, 3, 255, 2, 4])] {
        let mut tensor = Tensor::strided(&Device::cpu(), DType::U8, &[2, 2], &strides, 0).unwrap();
        assert_eq!(tensor.to_bytes().unwrap(), [0; 4]);
        tensor.write_bytes(&[1, 2, 3, 4]).unwrap();
        let mut stored = [0; 5];
        tensor.buffer.read(0, &mut stored).unwrap();
        assert_eq!(stored, span);
        assert_eq!(tensor.to_vec::<u8>().unwrap(), [1, 2, 3, 4]);
        assert_eq!(tensor.damaged_gap().unwrap(), None);
        tensor.buffer.write(2, &[0]).unwrap();
        assert_eq!(tensor.damaged_gap().unwrap(), Some(2));
    }
}

#[test]
fn an_empty_tensor_may_have_a_null_address() {
    // SAFETY: there are no elements, or the view is refused.
    let view = |dims| unsafe { View::from_raw(&Device::cpu(), 0, DType::F32, dims) };
    assert!(view(&[0, 8]).unwrap().as_slice::<f32>().unwrap().is_empty());
    assert!(view(&[1, 8]).is_err());
}

#[test]
fn scratch_tensors_that_are_out_at_once_are_apart() {
    let cpu = Device::cpu();
    let mut outer = cpu.scratch_tensor(DType::I32, &[4]).unwrap();
    outer.view_mut().into_slice().unwrap().fill(1);
    let mut inner = cpu.scratch_tensor(DType::I32, &[4]).unwrap();
    inner.view_mut().into_slice().unwrap().fill(2);
    assert_eq!(outer.view().as_slice::<i32>().unwrap(), [1; 4]);
}
