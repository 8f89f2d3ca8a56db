//! A model as the tasks of a decode step.

use tokenspeed_kernel::{
    Result, Tensor, View, ViewMut,
    ops::step::{Attention, Experts, Tasks},
};

use crate::Weights;

/// What a step reads and writes besides the weights.
pub struct State<'a> {
    pub tokens: View<'a>,
    /// With the new tokens.
    pub lens: View<'a>,
    pub page_table: View<'a>,
    pub cos_sin: View<'a>,
    /// Keys and values by layer.
    pub caches: &'a mut [[Tensor; 2]],
    pub logits: ViewMut<'a>,
}

pub fn list<'a>(weights: &'a Weights, state: State<'a>) -> Result<Tasks<'a>> {
    let eps = weights.config.rms_norm_eps;
    let (mut tasks, mut x) = Tasks::embed(weights.embeddings.view(), state.tokens)?;
    for (layer, [k_cache, v_cache]) in weights.layers.iter().zip(state.caches) {
        let mut attention = Attention::new(
            k_cache.view_mut(),
            v_cache.view_mut(),
            state.page_table.clone(),
            state.lens.clone(),
            state.cos_sin.clone(),
        );
        if let Some([q_weight, k_weight]) = &layer.qk_norm {
            attention = attention.with_qk_norm(q_weight.view(), k_weight.view(), eps);
        }
        let normed = x.normalized(layer.attention_norm.view(), eps);
        let qkv = tasks.linear(normed, layer.qkv.view())?;
        let attended = tasks.attention(qkv, attention)?;
        x = tasks.add_linear(x, attended, layer.output.view())?;

        let normed = x.normalized(layer.mlp_norm.view(), eps);
        let gate_up = layer.gate_up.view();
        let down = layer.down.view();
        x = if let Some(router) = &layer.router {
            let experts = Experts::new(router.matrix.view(), gate_up, down, router.top_k);
            tasks.add_experts(x, normed, experts.with_renormalize(router.renormalizes))?
        } else {
            let activated = tasks.swiglu(normed, gate_up)?;
            tasks.add_linear(x, activated, down)?
        };
    }
    let normed = x.normalized(weights.final_norm.view(), eps);
    let logits = tasks.linear(normed, weights.head().view())?;
    tasks.store(logits, state.logits)?;
    Ok(tasks)
}
