//! Which of a thread's spans lie in which, by their times.

use std::cmp::Reverse;

use crate::files::profile::events::{Point, Site, Span};

/// How many enclosing spans are looked at. Only a damaged trace has more that do not fit.
const MAX_SEARCH: usize = 256;

pub struct Nesting {
    /// By thread and start, each after those around it.
    pub spans: Vec<Span>,
    /// For each span, the one that was open when it started.
    enclosing: Vec<Option<u32>>,
}

impl Nesting {
    pub fn of(mut spans: Vec<Span>, sites: &[Site]) -> Self {
        let depth = |span: &Span| sites[span.site as usize].stack.as_ref().map_or(0, Vec::len);
        spans.sort_by_key(|span| (span.point(), Reverse(span.end), depth(span)));
        let mut enclosing = Vec::with_capacity(spans.len());
        let mut open = Vec::<u32>::new();
        for (index, span) in (0..).zip(&spans) {
            let has_ended = |outer: &mut u32| {
                let outer = &spans[*outer as usize];
                outer.lane != span.lane || (outer.end <= span.start && outer.end < span.end)
            };
            while open.pop_if(has_ended).is_some() {}
            enclosing.push(open.last().copied());
            open.push(index);
        }
        Self { spans, enclosing }
    }

    /// The span and those around it, innermost first.
    pub fn outwards(&self, index: Option<usize>) -> impl Iterator<Item = usize> {
        let enclosing = |&index: &usize| self.enclosing[index].map(|outer| outer as usize);
        std::iter::successors(index, enclosing).take(MAX_SEARCH)
    }

    /// The spans around this one, innermost first.
    pub fn ancestors(&self, index: usize) -> impl Iterator<Item = usize> {
        self.outwards(Some(index)).skip(1)
    }

    pub fn next_sibling(&self, index: usize) -> Option<usize> {
        // What lies in a span follows it directly, and has it or a later span around it.
        let is_inside = |&later: &usize| self.enclosing[later] >= Some(index as u32);
        let next = (index + 1..self.spans.len()).find(|later| !is_inside(later))?;
        let is_on_thread = self.spans[next].lane == self.spans[index].lane;
        (is_on_thread && self.enclosing[next] == self.enclosing[index]).then_some(next)
    }

    pub fn has_thread(&self, lane: u32) -> bool {
        let found = self.spans.binary_search_by_key(&lane, |span| span.lane);
        found.is_ok()
    }

    /// The spans that are open at `point`, innermost first.
    pub fn at(&self, point: Point) -> impl Iterator<Item = usize> {
        let started = self.spans.partition_point(|span| span.point() <= point);
        self.outwards(started.checked_sub(1)).filter(move |&index| {
            let span = &self.spans[index];
            span.lane == point.lane && span.end >= point.time
        })
    }
}
