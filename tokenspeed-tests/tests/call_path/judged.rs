//! A user's op with several right answers, and hard inputs of its own.

use std::{collections::BTreeSet, sync::Mutex};

use tokenspeed_bench::{App, DefaultPlugins, Verdict, Workbench};
use tokenspeed_kernel::{
    DType, Device, Draft, Error, Expected, Inputs, Judgement, Op, OpTable, Regime, Result, View,
    ViewMut, kernel, registry, shape,
};

/// The places of the two best scores, in any order, and those scores plus `offset`.
#[derive(Op)]
#[op(family = "test", mode = "best_two", dtypes(fp32), reference = reference)]
#[op(shapes = [shape!(n = 9)], regimes = &[TIES])]
#[size(spare, generated = 1)]
pub struct BestTwo<'a> {
    #[input(dims = [n])]
    scores: View<'a>,
    #[input(dims = [spare])]
    padding: View<'a>,
    #[output(dims = [2], dtype = int32)]
    ids: ViewMut<'a>,
    #[output(dims = [2])]
    values: ViewMut<'a>,
    #[scalar(generated = 0.0)]
    offset: f32,
}

const TIES: Regime = Regime::new("ties", |draft| {
    draft.set_size("spare", 5)?;
    draft.set_scalar("offset", 0.5f32)?;
    draft.values("scores")?[2..6].copy_from_slice(&[8.0, 9.0, 8.0, 8.0]);
    Ok(())
});

fn reference(inputs: &Inputs<'_>) -> Result<Vec<Expected>> {
    assert_eq!(inputs.size("spare")?, inputs.get("padding")?.len());
    let offset: f64 = inputs.scalar("offset")?;
    let scores = inputs.get("scores")?.to_f64()?;
    let mut ranked = Vec::from_iter(0..scores.len());
    ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let ids = ranked[..2].iter().map(|&id| id as f64).collect();
    let values = ranked[..2].iter().map(|&id| scores[id] + offset).collect();

    let [best, least] = [scores[ranked[0]], scores[ranked[1]]];
    let any_of_the_best = move |judgement: &mut Judgement<'_>| {
        let mut chosen = Vec::new();
        for place in 0..2 {
            let id = judgement.actual("ids", place)?;
            let score = scores
                .get(id as usize)
                .filter(|&&it| id >= 0.0 && it >= least);
            if let Some(&score) = score {
                judgement.accept("ids", place)?;
                judgement.expect("values", place, score + offset, 0.0)?;
                chosen.push(score);
            }
        }
        if !chosen.contains(&best) {
            judgement.reject("the best score is missing");
        }
        Ok(())
    };
    Ok(vec![
        Expected::within_roundings("ids", ids, 0).judged_by(any_of_the_best),
        Expected::within_roundings("values", values, 0),
    ])
}

/// A score, and the first element of the output, at each call of the kernel.
static SEEN: Mutex<Vec<(u32, u32)>> = Mutex::new(Vec::new());

/// It takes the last of a tie, and puts the best second.
#[kernel(family = "test", mode = "best_two")]
fn last_of_a_tie(_: &Device, op: BestTwo<'_>) -> Result<()> {
    let scores = op.scores.as_slice::<f32>()?;
    let mut ranked = Vec::from_iter(0..scores.len());
    ranked.sort_by(|&a, &b| scores[a].total_cmp(&scores[b]));
    let ids = op.ids.into_slice::<i32>()?;
    let values = op.values.into_slice::<f32>()?;
    if scores.len() > 9 {
        SEEN.lock()
            .unwrap()
            .push((scores[0].to_bits(), values[0].to_bits()));
    }
    for (place, &id) in ranked[scores.len() - 2..].iter().enumerate() {
        ids[place] = id as i32;
        values[place] = scores[id] + op.offset;
    }
    Ok(())
}

fn usual() -> Workbench {
    let op = OpTable::of::<BestTwo>();
    let problem = op.problem(DType::F32, &shape!(n = 9)).unwrap();
    Workbench::new(&Device::cpu(), &op, problem, 1).unwrap()
}

fn answer(workbench: &mut Workbench, ids: [i32; 2], values: [f32; 2]) -> Verdict {
    let write = |operands: &mut tokenspeed_kernel::Operands| {
        let mut bindings = operands.bindings();
        bindings.output("ids")?.into_slice()?.copy_from_slice(&ids);
        bindings
            .output("values")?
            .into_slice()?
            .copy_from_slice(&values);
        Ok(())
    };
    workbench.check(write).unwrap()
}

#[test]
fn every_right_answer_passes_and_no_other() {
    let mut ties = usual().in_regime(&TIES).unwrap().unwrap();
    let mut findings = |ids, values| answer(&mut ties, ids, values).findings();
    assert!(findings([3, 2], [9.5, 8.5]).is_empty());
    assert!(findings([5, 3], [8.5, 9.5]).is_empty());
    assert_eq!(findings([2, 4], [8.5, 8.5]), ["the best score is missing"]);
    assert_eq!(findings([5, 3], [9.5, 8.5])[0], "2 of 4 elements are wrong");
    // What was accepted for an earlier call is forgotten.
    assert_eq!(findings([3, 0], [9.5, 8.5])[1], "ids[1] is 0, expected 2");

    let kernel = registry().unwrap().kernel("last_of_a_tie").unwrap();
    ties.refill(2).unwrap();
    let verdict = ties.check(|operands| kernel.run_on(&Device::cpu(), operands));
    assert!(verdict.unwrap().passed());
}

#[test]
fn a_regime_that_misuses_its_draft_is_an_error_that_names_it() {
    type Make = fn(&mut Draft<'_>) -> Result<()>;
    let mistakes: [(Make, &str); 5] = [
        (
            |draft| draft.values("ids").map(drop),
            "ids is only an output",
        ),
        (|draft| draft.values("nothing").map(drop), "nothing"),
        (|draft| draft.set_size("n", 3), "generates no size \"n\""),
        (|draft| draft.set_scalar("bias", 1.0), "no scalar \"bias\""),
        (
            |draft| {
                draft
                    .values("scores")
                    .map(drop)
                    .and(draft.set_size("spare", 2))
            },
            "before any values",
        ),
    ];
    for (make, cause) in mistakes {
        let error = usual().in_regime(&Regime::new("odd", make)).err().unwrap();
        let error = error.to_string();
        assert!(
            error.starts_with("the regime odd of test.best_two failed"),
            "{error}"
        );
        assert!(error.contains(cause), "{error}");
    }
    let absent = Regime::new("absent", |_| Err(Error::unsupported("not here")));
    assert!(usual().in_regime(&absent).unwrap().is_none());
}

#[test]
fn each_timed_call_has_new_values_and_poisoned_outputs() {
    const UNTIMED_CHECKS: usize = 3;
    // The larger is filled from a table.
    for n in [10, 20_000] {
        let line = format!(
            "bench last_of_a_tie --device cpu --shapes n={n} --cache warm --warmup-iters 5 --bench-iters 20"
        );
        let status = App::new()
            .add_plugins(DefaultPlugins)
            .run_from(line.split(' '));
        assert_eq!(status, 0);
        let seen = std::mem::take(&mut *SEEN.lock().unwrap());
        let later = &seen[UNTIMED_CHECKS - 1..];
        assert_eq!(
            BTreeSet::from_iter(later.iter().map(|(score, _)| score)).len(),
            1 + 25 + 1
        );
        assert!(later[1..].iter().all(|&(_, output)| output == u32::MAX));
    }
}
