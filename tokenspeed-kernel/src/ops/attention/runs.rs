//! A length for each sequence of a batch, held as runs so that a huge even batch takes no memory.

use crate::{Error, Result};

/// Neighbouring sequences of one length.
#[derive(Clone, Copy, Debug)]
struct Run {
    count: usize,
    len: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Runs(Vec<Run>);

/// Neighbouring sequences that are alike.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sequences {
    pub count: usize,
    pub queries: usize,
    pub keys: usize,
}

impl Runs {
    /// From how many sequences in a row have each length.
    pub fn of_counts(runs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let runs = runs.into_iter().map(|(count, len)| Run { count, len });
        Self(runs.collect())
    }

    pub fn even(count: usize, len: usize) -> Self {
        Self::of_counts([(count, len)])
    }

    /// The longest sequence, and then the other tokens spread evenly. [`check_packing`] has passed.
    pub fn packed(batch: usize, tokens: usize, longest: usize) -> Self {
        let longest = longest.min(tokens);
        let others = batch - 1;
        let each = (tokens - longest) / others.max(1);
        let longer = (tokens - longest) % others.max(1);
        Self::of_counts([(1, longest), (others - longer, each), (longer, each + 1)])
    }

    /// Each sequence's length.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        let lengths = |run: &Run| std::iter::repeat_n(run.len, run.count);
        self.0.iter().flat_map(lengths)
    }

    /// The sequences that have these numbers of queries, and those of keys.
    pub fn with_keys(self, keys: Self) -> Vec<Sequences> {
        let mut key_runs = keys.0.into_iter();
        let mut key_run = Run { count: 0, len: 0 };
        let mut sequences = Vec::new();
        for mut query_run in self.0 {
            while query_run.count > 0 {
                if key_run.count == 0 {
                    let Some(next) = key_runs.find(|run| run.count > 0) else {
                        return sequences;
                    };
                    key_run = next;
                }
                let count = query_run.count.min(key_run.count);
                query_run.count -= count;
                key_run.count -= count;
                sequences.push(Sequences {
                    count,
                    queries: query_run.len,
                    keys: key_run.len,
                });
            }
        }
        sequences
    }
}

/// Each size comes with the name of its key.
pub(super) fn check_packing(
    batch: usize,
    (tokens_key, tokens): (&str, usize),
    (longest_key, longest): (&str, usize),
) -> Result<()> {
    if tokens > batch * longest {
        return Err(Error::invalid(format!(
            "{batch} sequences with {longest_key}={longest} cannot have {tokens_key}={tokens}"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_queries_and_keys_are_cut_where_either_ends() {
        let queries = Runs::packed(4, 12, 5);
        assert_eq!(Vec::from_iter(queries.iter()), [5, 2, 2, 3]);
        let sequences = queries.with_keys(Runs::packed(4, 30, 9));
        let rows = sequences.iter().map(|it| [it.count, it.queries, it.keys]);
        assert_eq!(Vec::from_iter(rows), [[1, 5, 9], [2, 2, 7], [1, 3, 7]]);
    }
}
