//! What the host can tell about a call's work. Only the device sees the routing.

use super::super::{Apply, WeightFormat, generated::mean_active_experts};

#[derive(Clone, Copy)]
pub struct Sizes {
    pub tokens: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    pub top_k: usize,
    pub format: WeightFormat,
}

impl Sizes {
    pub fn of(op: &Apply<'_>) -> Self {
        let w2 = op.w2().dims();
        Self {
            tokens: op.x().dims()[0],
            hidden: w2[1],
            intermediate: w2[2],
            experts: w2[0],
            top_k: op.topk_ids().dims()[1],
            format: op.weight_format(),
        }
    }

    pub fn routes(self) -> usize {
        self.tokens * self.top_k
    }

    /// The stated `active_experts` is not used: a plan sets the order of the sums.
    pub fn active_experts(self) -> f64 {
        mean_active_experts(self.tokens, self.experts, self.top_k)
    }

    /// The routes of an active expert, if the routing is even.
    pub fn mean_load(self) -> f64 {
        self.routes() as f64 / self.active_experts()
    }

    /// For any routing: each expert's last tile has at least one slot.
    pub fn most_tiles(self, width: usize) -> usize {
        let experts = self.experts.min(self.routes());
        experts + (self.routes() - experts) / width
    }

    /// If the routing is even, and so last tiles are half full.
    pub fn likely_tiles(self, width: usize) -> usize {
        let active = self.active_experts();
        let tiles = active.max(self.routes() as f64 / width as f64 + active / 2.0);
        (tiles.ceil() as usize).min(self.most_tiles(width))
    }
}

#[cfg(test)]
impl Sizes {
    pub fn of_qwen3(tokens: usize) -> Self {
        Self {
            tokens,
            hidden: 2048,
            intermediate: 768,
            experts: 128,
            top_k: 8,
            format: WeightFormat::Unquantized,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_holds_the_tiles_of_the_worst_routing() {
        // Each expert has one route, but the last, which has the other 673.
        let sizes = Sizes::of_qwen3(100);
        assert_eq!(sizes.most_tiles(8), 127 + 673usize.div_ceil(8));
        assert_eq!(sizes.likely_tiles(64), 128);
        assert_eq!(Sizes::of_qwen3(1).most_tiles(8), 8);
    }
}
