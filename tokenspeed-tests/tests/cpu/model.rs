//! The Llama example, on a tiny random model.

use llama::{Config, Decoder, Source, Weights};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::json;
use tokenspeed_kernel::{DType, Device};

use crate::support::Sandbox;

/// The last token's logits by the textbook, in f64, sharing no code with the kernels.
fn textbook_logits(config: &Config, tokens: &[i32]) -> Vec<f64> {
    let (hidden, dim, group) = (
        config.hidden_size,
        config.head_dim,
        config.num_attention_heads / config.num_key_value_heads,
    );
    let weight = |name: &str, dims: &[usize]| -> Vec<f64> {
        let bytes = Source::Random
            .bytes(&format!("{name}.weight"), dims, DType::F32)
            .unwrap();
        bytes
            .chunks(4)
            .map(|element| DType::F32.decode(element))
            .collect()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let linear = |name: &str, rows: usize, xs: &[Vec<f64>]| -> Vec<Vec<f64>> {
        let matrix = weight(name, &[rows, xs[0].len()]);
        xs.iter()
            .map(|x| matrix.chunks(x.len()).map(|row| dot(row, x)).collect())
            .collect()
    };
    let norm = |name: &str, xs: &[Vec<f64>]| -> Vec<Vec<f64>> {
        let (factors, root) = (weight(name, &[hidden]), |x: &[f64]| {
            (dot(x, x) / hidden as f64 + 1e-5).sqrt()
        });
        xs.iter()
            .map(|x| {
                x.iter()
                    .zip(&factors)
                    .map(|(value, factor)| value * factor / root(x))
                    .collect()
            })
            .collect()
    };
    let turned = |head: &[f64], position: usize| -> Vec<f64> {
        let angle =
            |i: usize| position as f64 * 5e5f64.powf(-2.0 * (i % (dim / 2)) as f64 / dim as f64);
        let partner = |i: usize| {
            if i < dim / 2 {
                -head[i + dim / 2]
            } else {
                head[i - dim / 2]
            }
        };
        (0..dim)
            .map(|i| head[i] * angle(i).cos() + partner(i) * angle(i).sin())
            .collect()
    };
    let add = |xs: &mut [Vec<f64>], deltas: Vec<Vec<f64>>| {
        xs.iter_mut()
            .flatten()
            .zip(deltas.concat())
            .for_each(|(x, delta)| *x += delta)
    };

    let embeddings = weight("model.embed_tokens", &[config.vocab_size, hidden]);
    let mut xs: Vec<_> = tokens
        .iter()
        .map(|&token| embeddings[token as usize * hidden..][..hidden].to_vec())
        .collect();
    for layer in 0..config.num_hidden_layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let normed = norm(&name("input_layernorm"), &xs);
        let q = linear(&name("self_attn.q_proj"), hidden, &normed);
        let [k, v] = ["self_attn.k_proj", "self_attn.v_proj"]
            .map(|part| linear(&name(part), hidden / group, &normed));
        let attend = |token: usize, at: usize| {
            let (query, start) = (
                turned(&q[token][at / dim * dim..], token),
                at / dim / group * dim,
            );
            let weights: Vec<_> = (0..=token)
                .map(|key| {
                    (dot(&query, &turned(&k[key][start..], key)) / (dim as f64).sqrt()).exp()
                })
                .collect();
            weights
                .iter()
                .zip(&v)
                .map(|(weight, v)| weight * v[start + at % dim])
                .sum::<f64>()
                / weights.iter().sum::<f64>()
        };
        let attended: Vec<_> = (0..xs.len())
            .map(|token| (0..hidden).map(|at| attend(token, at)).collect())
            .collect();
        add(
            &mut xs,
            linear(&name("self_attn.o_proj"), hidden, &attended),
        );
        let normed = norm(&name("post_attention_layernorm"), &xs);
        let [mut gates, ups] = ["mlp.gate_proj", "mlp.up_proj"]
            .map(|part| linear(&name(part), config.intermediate_size, &normed));
        gates
            .iter_mut()
            .flatten()
            .zip(ups.concat())
            .for_each(|(gate, up)| *gate *= up / (1.0 + (-*gate).exp()));
        add(&mut xs, linear(&name("mlp.down_proj"), hidden, &gates));
    }
    linear(
        "lm_head",
        config.vocab_size,
        &norm("model.norm", &xs[xs.len() - 1..]),
    )
    .concat()
}

#[test]
fn prefill_and_decode_give_the_textbooks_logits() {
    let (config, cpu) = (Config::named("tiny").unwrap(), Device::cpu());
    let weights = Weights::load(config.clone(), &Source::Random, &cpu, DType::F32).unwrap();
    for (mut tokens, steps) in [(vec![7], 0), (vec![7, 499, 0, 7], 5)] {
        let mut generator = Decoder::new(&cpu, &weights, 9)
            .unwrap()
            .prefill(&tokens)
            .unwrap();
        tokens.push(generator.chosen().unwrap());
        tokens.extend(generator.generate(steps).unwrap());
        let (chosen, expected) = (tokens.pop().unwrap(), textbook_logits(&config, &tokens));
        assert!(
            generator
                .logits()
                .unwrap()
                .iter()
                .zip(&expected)
                .all(|(&ours, theirs)| (f64::from(ours) - theirs).abs() < 1e-4)
        );
        assert!(
            expected
                .iter()
                .all(|&logit| logit <= expected[chosen as usize])
                && expected[chosen as usize] > 1.0
        );
        assert_eq!(
            generator.generate(9).unwrap_err().to_string(),
            "the cache is full"
        );
    }
    assert!(
        Decoder::new(&cpu, &weights, 9)
            .unwrap()
            .prefill(&[500])
            .is_err()
    );
}

#[test]
fn a_models_files_are_read_or_refused_by_cause() {
    let sandbox = Sandbox::new();
    let read = |changes: serde_json::Value| {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2,
            "vocab_size": 3, "max_position_embeddings": 9, "rms_norm_eps": 0.1, "rope_theta": 1e4, "eos_token_id": [1, 2],
        });
        config
            .as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        sandbox.write("config.json", config.to_string());
        Config::read(&sandbox.path("config.json")).map_err(|error| format!("{error:#}"))
    };
    let llama3 = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64});
    let config = read(json!({"rope_scaling": llama3})).unwrap();
    assert_eq!(
        (
            config.num_key_value_heads,
            &config.eos_tokens[..],
            &config.frequencies[..]
        ),
        (2, &[1, 2][..], &[1.0, 0.01 / 8.0][..])
    );
    assert!(
        read(json!({"model_type": "gpt2"}))
            .unwrap_err()
            .contains("config.json: model_type is \"gpt2\"")
    );
    assert!(
        read(json!({"num_attention_heads": 0}))
            .unwrap_err()
            .contains("num_attention_heads is 0")
    );

    let tensor = TensorView::new(Dtype::BF16, vec![2], &[0x80, 0x3f, 0, 0xc0]).unwrap();
    sandbox.write(
        "model.safetensors",
        safetensors::serialize([("w", tensor)], None).unwrap(),
    );
    let source = Source::read(vec![sandbox.path("model.safetensors")]).unwrap();
    assert_eq!(
        source.bytes("w", &[2], DType::F32).unwrap(),
        [1f32, -2.0].map(f32::to_ne_bytes).concat()
    );
    assert_eq!(
        source.bytes("w", &[3], DType::F32).unwrap_err().to_string(),
        "w is [2], but the configuration needs [3]"
    );
    assert!(
        source
            .bytes("v", &[2], DType::F32)
            .unwrap_err()
            .to_string()
            .contains("no tensor v")
    );
}

#[test]
fn the_whole_loop_runs_on_the_model() {
    let sandbox = Sandbox::new();
    let run = sandbox
        .run("@PROFILE=1 @CAPTURE_SHAPES=1 llama --random-weights tiny --device cpu --max-tokens 3")
        .expect(0);
    assert!(
        run.out
            .split_whitespace()
            .flat_map(str::parse::<u32>)
            .count()
            == 3
            && run.err.contains("tokens/s")
    );
    sandbox
        .run("plain-bench summary profile.hatchet")
        .expect(0)
        .says("attention.decode[cpu_decode]");
    sandbox
        .run("plain-bench replay shapes.json --device cpu --cache warm --bench-iters 3 --save s.json")
        .expect(0)
        .says("embedding.lookup");
    sandbox
        .run("plain-bench report s.json profile.hatchet -o r.html")
        .expect(0);
}

#[test]
fn a_layer_has_four_products_for_a_prompt_as_for_one_token() {
    let sandbox = Sandbox::new();
    sandbox
        .run("@CAPTURE_SHAPES=1 llama --random-weights tiny --device cpu --max-tokens 2")
        .expect(0);
    let records = sandbox.json("shapes.json");
    let products = crate::support::list(&records)
        .iter()
        .filter(|record| record["mode"] == "mm");
    let widths =
        Vec::from_iter(products.map(|record| record["shape_params"]["N"].as_u64().unwrap()));
    // q, k and v; the output; gate and up; down. After two layers comes the head.
    let layer = [512, 256, 640, 256];
    let pass = [&layer[..], &layer, &[500]].concat();
    assert_eq!(widths, pass.repeat(2));
    assert!(records[1]["shape_params"]["M"].as_u64() > Some(1));
}
