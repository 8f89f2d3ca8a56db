//! Generation, a token at a time.

use anyhow::{Result, ensure};
use tokenspeed_kernel::{
    self as kernel, Graph,
    ops::step::{Schedule, Step},
    scope,
};

use crate::{Decoder, decoder::Activations};

/// A sequence that has had its prompt.
pub struct Generator<'a> {
    graph: Option<Graph>,
    /// Without one, a step runs one op at a time.
    step: Option<(Step, Schedule)>,
    activations: Activations,
    decoder: Decoder<'a>,
}

impl<'a> Generator<'a> {
    pub(crate) fn new(decoder: Decoder<'a>, activations: Activations) -> Self {
        Self {
            graph: None,
            step: None,
            activations,
            decoder,
        }
    }

    /// Runs each further step as a list of tasks. If that is unsupported, nothing changes.
    pub fn set_schedule(&mut self, schedule: Schedule) -> kernel::Result<()> {
        let device = self.decoder.device.clone();
        let step = Step::new(&device, &self.decoder.tasks()?, schedule)?;
        self.graph = None;
        self.step = Some((step, schedule));
        Ok(())
    }

    /// The token that the last pass chose.
    pub fn chosen(&self) -> Result<i32> {
        Ok(self.decoder.progress.next.to_vec()?[0])
    }

    /// The scores that it was chosen by.
    pub fn logits(&self) -> Result<Vec<f32>> {
        Ok(self.decoder.logits.to_f32()?)
    }

    /// Takes `steps` steps, and returns the token that each chose. A GPU waits only at the end.
    pub fn generate(&mut self, steps: usize) -> Result<Vec<i32>> {
        let _scope = scope("decode");
        let first = self.decoder.len;
        ensure!(
            first + steps <= self.decoder.progress.tokens.len(),
            "the cache is full"
        );
        for len in first + 1..=first + steps {
            self.decoder.len = len;
            self.queue_step()?;
        }
        let mut tokens = self.decoder.progress.tokens.to_vec()?[first..first + steps].to_vec();
        tokens.push(self.chosen()?);
        Ok(tokens.split_off(1))
    }

    /// A GPU replays a graph, except of a persistent step, which the cycle profiler could then not trace.
    fn queue_step(&mut self) -> kernel::Result<()> {
        let device = self.decoder.device.clone();
        let len = self.decoder.len;
        let schedule = self.step.as_ref().map(|(_, schedule)| *schedule);
        let step = self.step.as_mut().map(|(step, _)| step);
        let take_step = || self.decoder.take_step(&mut self.activations, step);
        if !device.id().is_cuda() || schedule == Some(Schedule::Persistent) {
            return take_step();
        }
        let graph = match &mut self.graph {
            Some(graph) => graph,
            // SAFETY: `self` owns or borrows every tensor for as long as it has the graph.
            none => none.insert(unsafe { Graph::capture(&device, take_step) }?),
        };
        if schedule.is_none() {
            graph.set_shape_value("attention.decode", "seq_len", len)?;
        }
        graph.replay()
    }
}

#[cfg(test)]
mod tests {
    use tokenspeed_kernel::{DType, Device};

    use super::*;
    use crate::{Model, Source, Weights};

    #[test]
    fn the_listed_tasks_give_the_logits_of_the_forward_pass() -> Result<()> {
        let cpu = Device::cpu();
        for geometry in ["tiny", "tiny-moe"] {
            let model = Model::named(geometry)?;
            let weights = Weights::load_model(model, &Source::Random, &cpu, DType::F32)?;
            let mut generator =
                Decoder::new(&cpu, &weights, 99)?.prefill(&Vec::from_iter(0..70))?;
            let token = generator.chosen()?;
            generator.generate(1)?;
            let expected = generator.logits()?;

            // The same step again.
            let decoder = &mut generator.decoder;
            decoder.progress.next.write_bytes(&token.to_ne_bytes())?;
            decoder.logits.fill_bytes(0)?;
            decoder.tasks()?.run_by_ops(&cpu)?;
            for (logit, expected) in generator.logits()?.into_iter().zip(expected) {
                assert!(
                    (logit - expected).abs() < 1e-4,
                    "{geometry}: {logit} for {expected}"
                );
            }
        }
        Ok(())
    }
}
