//! Splits a chunked body at known byte ranges.

use std::ops::Range;

/// A part of a body, relative to the spans of a [`SpanSplitter`].
pub enum SpanSegment<'a> {
    /// Bytes outside every span.
    Outside(&'a [u8]),
    /// The start of a span. Its bytes follow as `Inside` segments.
    SpanStart,
    /// Bytes inside a span.
    Inside(&'a [u8]),
}

/// Tracks the offset in a body, to separate the bytes inside a set of spans from the rest.
pub struct SpanSplitter {
    /// The spans that have not ended, in descending order. They do not overlap.
    spans: Vec<Range<u64>>,
    offset: u64,
}

impl SpanSplitter {
    /// Creates a splitter. A span that starts inside another is ignored.
    pub fn new(spans: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut spans: Vec<_> = spans.into_iter().filter(|span| !span.is_empty()).collect();
        spans.sort_by_key(|span| (span.start, std::cmp::Reverse(span.end)));
        spans.dedup_by(|later, earlier| later.start < earlier.end);
        spans.reverse();
        Self { spans, offset: 0 }
    }

    /// Passes `visit` the segments of the next chunk.
    pub fn split(&mut self, mut chunk: &[u8], mut visit: impl FnMut(SpanSegment)) {
        while !chunk.is_empty() {
            let span = self.spans.last().cloned().unwrap_or(u64::MAX..u64::MAX);
            let is_inside = self.offset >= span.start;
            let boundary = if is_inside { span.end } else { span.start };
            let (segment, rest) = chunk.split_at((boundary - self.offset).min(chunk.len() as u64) as usize);
            if self.offset == span.start {
                visit(SpanSegment::SpanStart);
            }
            visit(if is_inside { SpanSegment::Inside(segment) } else { SpanSegment::Outside(segment) });
            self.offset += segment.len() as u64;
            self.spans.pop_if(|span| span.end == self.offset);
            chunk = rest;
        }
    }
}
